package rabbitmq

import (
	"context"
	"errors"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/orderedmq/orderedmq/backend"
	"github.com/orderedmq/orderedmq/internal/wait"
)

// riskyDeliveries is half of a quorum queue's default delivery limit.
const riskyDeliveries = 10

var errCancelled = errors.New("RabbitMQ cancelled the subscription")

// serve offers claims on a partition, one after the other, until ctx ends.
func (m *member) serve(ctx context.Context, partition int) {
	for {
		pause := pollInterval
		switch err := m.claim(ctx, partition); {
		case backend.Fatal(err):
			m.fail(err)
		case err != nil && ctx.Err() == nil && !m.link.IsClosed() && !errors.Is(err, errOvertaken):
			m.log.Warn("rabbitmq: subscribing again", "queue", m.group.queue(partition), "error", err)
			pause = time.Second
		}
		if !wait.Sleep(ctx, pause) {
			return
		}
	}
}

// claim subscribes to the partition's queue, and lends it to the owner.
func (m *member) claim(ctx context.Context, partition int) error {
	s := m.newSubscription(partition)
	if err := s.open(ctx); err != nil {
		s.release()
		if missing(err) {
			return topicGone(m.group.Name, err)
		}
		return explain(err)
	}
	c := newCursor(m, s.queue, s.channel)
	reason := closeReason(s.channel)
	receiving, stop := context.WithCancel(m.link.life)
	subscribed, unsubscribed := context.WithCancel(context.Background())
	diagnosis := make(chan error, 1)
	go func() {
		defer close(diagnosis)
		c.receive(receiving, s.deliveries, func(err error) { m.overflowed(s.queue, err) })
		unsubscribed()
		if receiving.Err() == nil {
			diagnosis <- s.diagnose(c, reason)
		}
	}()

	err := s.confirm(ctx, c)
	if err == nil {
		if lease, done := m.grant(ctx); lease != nil {
			c.lease = lease
			context.AfterFunc(subscribed, lease.Lose)
			m.own(backend.Claim{Partition: partition, Capacity: m.conn.prefetch, Lease: lease, Cursor: c})
			done()
		}
	}
	if subscribed.Err() != nil { // The diagnosis needs the channel as the broker left it.
		err = errors.Join(<-diagnosis, err)
	}
	stop()
	s.release() // First, so that whoever sees the queue vacant finds no mark to wait for.
	c.close(subscribed.Err() != nil)
	<-diagnosis
	c.inbox.discard()
	return err
}

// overflowed reports that prefetched messages fit neither memory nor disk. They
// come again with the next claim, which somebody else's queue may count towards
// dropping them.
func (m *member) overflowed(queue string, cause error) {
	const advice = "point TMPDIR at a writable folder with room, or lower prefetch"
	if m.group.foreign() {
		m.fail(m.group.invalid("cannot keep what queue %q has prefetched (%v); %s", queue, cause, advice))
		return
	}
	m.log.Warn("rabbitmq: cannot keep prefetched messages, and will have them sent again; "+advice, "queue", queue, "error", cause)
}

// diagnose returns why the broker ended a subscription.
func (s *subscription) diagnose(c *cursor, reason func() *amqp.Error) error {
	g := s.group
	if c.channel.IsClosed() {
		err := reason()
		if g.foreign() && replied(err, amqp.PreconditionFailed, "timed out") && c.mostDeliveries >= riskyDeliveries {
			return g.invalid("queue %q has taken a stuck message back %d times, and will drop it at its delivery limit; "+
				"raise the queue's consumer-timeout by policy, or park stuck keys in a store", c.queue, c.mostDeliveries)
		}
		return err
	}
	q, err := inspect(s.link.life, s.link, c.queue)
	switch {
	case missing(err):
		return topicGone(g.Name, err)
	case err == nil && !g.Existing && s.conn.queueType == amqp.QueueTypeQuorum && s.replaced(q):
		return topicGone(g.Name, errCancelled)
	default:
		return errCancelled
	}
}

// replaced reports whether q, a quorum queue that has cancelled the subscription,
// is being deleted or is a new one of that name. Its only other reason, from 4.3
// on, is a consumer timeout. That leaves the messages in the queue or with a
// consumer, and the member's mark in place.
func (s *subscription) replaced(q amqp.Queue) bool {
	marked, err := s.owner.exists()
	return q.Messages+q.Consumers == 0 || err == nil && !marked
}

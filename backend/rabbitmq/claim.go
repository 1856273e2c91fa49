package rabbitmq

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	mathrand "math/rand/v2"
	"sync"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/orderedmq/orderedmq/backend"
)

const (
	// standbyJitter spreads the attempts of members that have no lock to take.
	standbyJitter = 500 * time.Millisecond
	// longWait is when a member says that it is waiting for another consumer.
	longWait = 15 * time.Second
	// riskyDeliveries is half of a quorum queue's default delivery limit.
	riskyDeliveries = 10
)

var (
	errCancelled = errors.New("RabbitMQ cancelled the subscription")
	errCollision = errors.New("another consumer subscribed at the same moment; " +
		"a plain quorum queue splits its messages between both, so give it x-single-active-consumer")
)

// serve offers claims on a partition, one after the other, until ctx ends.
func (m *member) serve(ctx context.Context, partition int) {
	if !m.group.Existing {
		release, err := m.lock(ctx, partition)
		defer release()
		if err != nil {
			if ctx.Err() == nil {
				m.fail(fmt.Errorf("locking partition %d: %w", partition, err))
			}
			return
		}
	}
	for {
		pause := pollInterval
		switch err := m.claim(ctx, partition); {
		case backend.Fatal(err):
			m.fail(err)
		case err != nil && ctx.Err() == nil && !m.link.IsClosed():
			m.log.Warn("rabbitmq: subscribing again", "queue", m.group.queue(partition), "error", err)
			pause = time.Second
		}
		if sleep(ctx, pause) != nil {
			return
		}
	}
}

// lock waits until no other member can have a valid claim on the partition.
// The caller calls release whatever the error.
//
// The broker frees a lock the moment it closes the holder's link, which the
// holder may not know yet. So an owner also leaves a durable mark, and removes
// it when it is done. Whoever finds another's mark waits out that lease.
func (m *member) lock(ctx context.Context, partition int) (release func(), err error) {
	lock, mark := m.group.lock(partition), m.group.ownerMark(partition)
	for {
		taken, err := m.link.tryLock(lock)
		if taken {
			break
		}
		if err == nil {
			err = sleep(ctx, pollInterval)
		}
		if err != nil {
			return func() {}, err
		}
	}
	held := context.WithoutCancel(ctx) // No request may outlast the lock.
	unmark := func() error {
		return m.link.tell(held, func(ch *amqp.Channel) error { return ch.ExchangeDelete(mark, false, false) })
	}
	token := m.conn.takeToken(mark)
	err = pin(held, m.link, mark, token)
	if replied(err, amqp.PreconditionFailed, "") {
		if err = sleep(ctx, m.term); err == nil {
			err = unmark()
		}
		if err == nil {
			err = pin(held, m.link, mark, token)
		}
	}
	return func() {
		if err != nil || unmark() != nil {
			m.conn.abandonToken(mark, token)
		}
		if m.link.unlock(lock) != nil {
			m.link.abort()
		}
	}, err
}

// takeToken returns what to write into an owner mark. A member that rejoins
// recognises the mark of its last stay, and need not wait for itself.
func (c *conn) takeToken(mark string) string {
	c.mu.Lock()
	defer c.mu.Unlock()
	token, ok := c.abandoned[mark]
	if !ok {
		return mark + "." + rand.Text()
	}
	delete(c.abandoned, mark)
	return token
}

func (c *conn) abandonToken(mark, token string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.abandoned[mark] = token
}

// claim subscribes to the partition's queue, and lends it to the owner.
func (m *member) claim(ctx context.Context, partition int) error {
	queue := m.group.queue(partition)
	ch, deliveries, err := m.subscribe(ctx, queue)
	if missing(err) {
		return topicGone(m.group.Name, err)
	}
	if err != nil {
		return explain(err)
	}
	c := newCursor(m, queue, ch)
	reason := closeReason(ch)
	receiving, stop := context.WithCancel(m.link.life)
	var receiver sync.WaitGroup
	var diagnosis error
	ended, end := context.WithCancel(context.Background())
	receiver.Go(func() {
		c.receive(receiving, deliveries)
		end()
		if receiving.Err() == nil {
			diagnosis = m.diagnose(c, reason)
		}
	})

	if err = m.checkAlone(ctx, c); err == nil {
		if lease, done := m.grant(ctx); lease != nil {
			context.AfterFunc(ended, lease.Lose)
			m.own(backend.Claim{Partition: partition, Capacity: m.conn.prefetch, Lease: lease, Cursor: c})
			done()
		}
	}
	if ended.Err() != nil {
		receiver.Wait()
	}
	stop()
	c.close()
	receiver.Wait()
	c.inbox.discard()
	return errors.Join(diagnosis, err)
}

// subscribe waits until the queue has no consumer, and becomes it. Only
// deliveries would show that a subscription behind another has become active.
func (m *member) subscribe(ctx context.Context, queue string) (*amqp.Channel, <-chan amqp.Delivery, error) {
	// Only a classic queue without a single active consumer grants this. Quorum
	// queues ignore it, and the others refuse it.
	exclusive := m.group.foreign()
	for {
		ch, err := m.link.Channel()
		if err != nil {
			return nil, nil, err
		}
		var deliveries <-chan amqp.Delivery
		if err = ch.Qos(m.conn.prefetch, 0, false); err == nil {
			err = m.awaitVacancy(ctx, ch, queue)
		}
		if err == nil {
			// From 4.3 on, this argument overrides any policy.
			args := amqp.Table{amqp.ConsumerTimeoutArg: consumerTimeout.Milliseconds()}
			if deliveries, err = ch.Consume(queue, "", false, exclusive, false, false, args); err == nil {
				return ch, deliveries, nil
			}
		}
		_ = ch.Close()
		if !replied(err, amqp.AccessRefused, "exclusive use") {
			return nil, nil, err
		}
		q, err := inspect(ctx, m.link, queue)
		if err != nil {
			return nil, nil, err
		}
		exclusive = m.group.foreign() && q.Consumers > 0
	}
}

func (m *member) awaitVacancy(ctx context.Context, ch *amqp.Channel, queue string) error {
	notice := time.AfterFunc(longWait, func() {
		m.log.Info("rabbitmq: standing by while the queue has another consumer", "queue", queue)
	})
	defer notice.Stop()
	for pause := time.Duration(0); ; pause = min(pause+10*time.Millisecond, pollInterval) {
		if m.group.Existing {
			pause = mathrand.N(standbyJitter)
		}
		if err := sleep(ctx, pause); err != nil {
			return err
		}
		if q, err := inspectOn(ch, queue); err != nil || q.Consumers == 0 {
			return err
		}
	}
}

// checkAlone verifies that a subscription that no lock protects is the only one.
func (m *member) checkAlone(ctx context.Context, c *cursor) error {
	for m.group.Existing {
		q, err := c.inspect(ctx)
		switch {
		case err != nil || q.Consumers == 1:
			return err
		case q.Consumers > 1:
			return errCollision
		}
		if err := sleep(ctx, pollInterval); err != nil { // The queue's leader did not answer.
			return err
		}
	}
	return nil
}

// diagnose returns why the broker ended a subscription.
func (m *member) diagnose(c *cursor, reason func() *amqp.Error) error {
	g := m.group
	if c.channel.IsClosed() {
		err := reason()
		if g.foreign() && replied(err, amqp.PreconditionFailed, "timed out") && c.mostDeliveries >= riskyDeliveries {
			return g.invalid("queue %q has taken a stuck message back %d times, and will drop it at its delivery limit; "+
				"raise the queue's consumer-timeout by policy, or park stuck keys in a store", c.queue, c.mostDeliveries)
		}
		return err
	}
	_, err := inspect(m.link.life, m.link, c.queue)
	switch {
	case missing(err):
		return topicGone(g.Name, err)
	case err == nil && !g.Existing && m.conn.queueType == amqp.QueueTypeQuorum: // It has no other reason to cancel.
		return topicGone(g.Name, errCancelled)
	default:
		return errCancelled
	}
}

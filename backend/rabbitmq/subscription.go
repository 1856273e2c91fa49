package rabbitmq

import (
	"context"
	"errors"
	"math/rand/v2"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/orderedmq/orderedmq/internal/wait"
)

const (
	// standbyJitter spreads the attempts of members that have no mark to take.
	standbyJitter = 500 * time.Millisecond
	// longWait is when a member says that it is waiting for another consumer.
	longWait = 15 * time.Second
)

var (
	errOvertaken = errors.New("another member took the partition")
	errCollision = errors.New("another consumer subscribed at the same moment; " +
		"a plain quorum queue splits its messages between both, so give it x-single-active-consumer")
)

// subscription makes a member the only consumer of a partition's queue.
//
// The broker does not tell a single active consumer from its standbys, except
// by deliveries. So a member takes the partition's mark, sees that the queue has
// no consumer, subscribes, and confirms that it still has the mark. Of two that
// get through, the later would have seen the earlier as a consumer.
//
// The mark stays until the claim is over. A mark on a vacant queue means that
// the broker has dropped an owner who may not know it, and whose lease must run
// out first.
type subscription struct {
	*member
	partition int
	queue     string
	owner     *mark // nil for an Existing topic, where nothing may be created

	channel    *amqp.Channel
	deliveries <-chan amqp.Delivery
}

func (m *member) newSubscription(partition int) *subscription {
	s := &subscription{member: m, partition: partition, queue: m.group.queue(partition)}
	if !m.group.Existing {
		s.owner = m.mark(m.group.owner(partition))
	}
	return s
}

// open waits for the member's turn, and subscribes.
func (s *subscription) open(ctx context.Context) error {
	// Only a classic queue without a single active consumer grants this. Quorum
	// queues ignore it, and the others refuse it.
	exclusive := s.group.foreign()
	for {
		err := s.try(ctx, exclusive)
		if !replied(err, amqp.AccessRefused, "exclusive use") {
			return err
		}
		q, err := inspect(ctx, s.link, s.queue)
		if err != nil {
			return err
		}
		exclusive = s.group.foreign() && q.Consumers > 0
	}
}

func (s *subscription) try(ctx context.Context, exclusive bool) (err error) {
	if s.channel, err = s.link.Channel(); err != nil {
		return err
	}
	if err = s.channel.Qos(s.conn.prefetch, 0, false); err == nil {
		err = s.awaitVacancy(ctx)
	}
	if err == nil && s.owner != nil {
		err = s.takeMark(ctx)
	}
	if err == nil {
		// From 4.3 on, this argument overrides any policy.
		args := amqp.Table{amqp.ConsumerTimeoutArg: consumerTimeout.Milliseconds()}
		s.deliveries, err = s.channel.Consume(s.queue, "", false, exclusive, false, false, args)
	}
	if err != nil {
		_ = s.channel.Close()
	}
	return err
}

func (s *subscription) awaitVacancy(ctx context.Context) error {
	notice := time.AfterFunc(longWait, func() {
		s.log.Info("rabbitmq: standing by while the queue has another consumer", "queue", s.queue)
	})
	defer notice.Stop()
	for pause := time.Duration(0); ; pause = min(pause+10*time.Millisecond, pollInterval) {
		if s.owner == nil {
			pause = rand.N(standbyJitter)
		}
		if !wait.Sleep(ctx, pause) {
			return context.Cause(ctx)
		}
		if err := s.checkVacant(); !errors.Is(err, errOvertaken) {
			return err
		}
	}
}

func (s *subscription) checkVacant() error { return vacant(inspectOn(s.channel, s.queue)) }

func vacant(q amqp.Queue, err error) error {
	if err == nil && q.Consumers > 0 {
		return errOvertaken
	}
	return err
}

// takeMark returns nil if the queue was vacant while the member had the mark.
func (s *subscription) takeMark(ctx context.Context) error {
	for {
		taken, err := s.owner.take()
		if taken {
			return s.checkVacant()
		}
		if err == nil {
			err = s.outwaitOwner(ctx)
		}
		if err != nil {
			return err
		}
	}
}

// outwaitOwner waits until another's mark is gone, and erases it once the queue
// has been vacant for as long as a lease lasts.
func (s *subscription) outwaitOwner(ctx context.Context) error {
	for expired := time.Now().Add(s.term); time.Now().Before(expired); {
		if !wait.Sleep(ctx, min(pollInterval, time.Until(expired))) {
			return context.Cause(ctx)
		}
		if err := s.checkVacant(); err != nil {
			return err
		}
		if held, err := s.owner.exists(); !held {
			return err
		}
	}
	if err := vacant(s.conn.count(ctx, s.link, s.group, s.partition)); err != nil {
		return err
	}
	return erase(s.link, s.owner.name)
}

// confirm returns nil if no other member can count the partition as its own.
func (s *subscription) confirm(ctx context.Context, c *cursor) error {
	if s.owner == nil {
		return s.confirmAlone(ctx, c)
	}
	held, err := s.owner.exists() // take would set a mark that was erased meanwhile.
	if held {
		held, err = s.owner.take()
	}
	if err == nil && !held {
		return errOvertaken
	}
	return err
}

func (s *subscription) confirmAlone(ctx context.Context, c *cursor) error {
	for {
		q, err := c.inspect(ctx)
		switch {
		case err != nil || q.Consumers == 1:
			return err
		case q.Consumers > 1:
			return errCollision
		case s.isStream(ctx): // It never counts its consumers.
			return s.group.invalid("%q is a stream, which keeps no record of what is settled; "+
				"bind a quorum or classic queue to its exchange, and name that in Queues", s.queue)
		}
		if !wait.Sleep(ctx, pollInterval) { // The queue's leader did not answer.
			return context.Cause(ctx)
		}
	}
}

// isStream subscribes with an argument that every other type of queue refuses.
func (s *subscription) isStream(ctx context.Context) bool {
	return s.link.tell(ctx, func(ch *amqp.Channel) error {
		err := ch.Qos(s.conn.prefetch, 0, false)
		if err == nil {
			_, err = ch.Consume(s.queue, "", false, false, false, false, amqp.Table{"x-stream-offset": "next"})
		}
		return err
	}) == nil
}

// release tells successors that they need not wait for this member's lease.
func (s *subscription) release() {
	if s.owner != nil {
		s.owner.release()
	}
}

package rabbitmq

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"golang.org/x/sync/errgroup"

	"github.com/orderedmq/orderedmq/backend"
)

const (
	// consumerTimeout replaces the broker's 30 minutes, after which it would
	// take a whole partition back because one key is stuck.
	consumerTimeout = 365 * 24 * time.Hour
	// quorumInfancy is the time after its creation in which a quorum queue does
	// not survive a crash of its only node, confirmed messages included.
	quorumInfancy = 1500 * time.Millisecond
	// parallelCalls bounds the requests that one administrative call has out.
	parallelCalls = 8
	// usualPartitions is the first guess at a count that nobody has stated.
	usualPartitions = 8
)

// Declare implements [backend.Conn].
func (c *conn) Declare(ctx context.Context, bt backend.Topic) (int, error) {
	t := topic{bt}
	if err := t.validate(); err != nil {
		return 0, err
	}
	return administer(ctx, c, func(l *link) (int, error) {
		if t.Existing {
			return adopt(ctx, l, t)
		}
		return c.create(ctx, l, t)
	})
}

func (c *conn) create(ctx context.Context, l *link, t topic) (int, error) {
	mark := t.countMark(t.Partitions)
	switch refusal := pin(ctx, l, t.Name, mark); {
	case replied(refusal, amqp.PreconditionFailed, ""):
		if !replied(refusal, amqp.PreconditionFailed, "current is none") {
			// The short search also gives a racing creator time to mark its count.
			for _, most := range []int{32, maxPartitions} {
				if n, err := storedCount(ctx, l, t, most); n > 0 || err != nil {
					return n, err
				}
			}
		}
		return 0, t.invalid("another program's exchange has that name (%v); "+
			"choose another name, or set Existing with Queues or RoutingKeys", refusal)
	case refusal != nil:
		return 0, refusal
	}
	err := l.tell(ctx, func(ch *amqp.Channel) error {
		return ch.ExchangeDeclare(mark, amqp.ExchangeFanout, true, false, true, false, nil)
	})
	for _, name := range t.Groups {
		if err == nil {
			err = c.createGroup(ctx, l, t.group(name))
		}
	}
	return t.Partitions, err
}

// pin creates a direct exchange that remembers value, or fails with
// PreconditionFailed if it remembers another. Of racing calls, one wins. The
// alternate exchange is the only argument that the broker compares.
func pin(ctx context.Context, l *link, exchange, value string) error {
	return l.tell(ctx, func(ch *amqp.Channel) error {
		return ch.ExchangeDeclare(exchange, amqp.ExchangeDirect, true, false, false, false, amqp.Table{"alternate-exchange": value})
	})
}

func (c *conn) createGroup(ctx context.Context, l *link, g group) error {
	args := amqp.Table{
		amqp.QueueTypeArg:            c.queueType,
		amqp.SingleActiveConsumerArg: true,
		amqp.ConsumerTimeoutArg:      consumerTimeout.Milliseconds(),
		// A length limit set by policy must refuse new messages, not drop old ones.
		amqp.QueueOverflowArg: amqp.QueueOverflowRejectPublish,
	}
	if c.queueType == amqp.QueueTypeQuorum {
		// Every hand-over counts as a failed delivery. "No limit" is -1 from 4.0
		// on, but 3.13 takes that to mean "drop at once".
		args["x-delivery-limit"] = int32(math.MaxInt32)
		switch _, err := inspect(ctx, l, g.queue(g.Partitions-1)); {
		case missing(err):
			defer func() {
				c.mu.Lock()
				defer c.mu.Unlock()
				c.durableAt[g.Name] = time.Now().Add(quorumInfancy)
			}()
		case err != nil:
			return err
		}
	}
	err := eachPartition(g.Partitions, func(p int) error {
		return l.tell(ctx, func(ch *amqp.Channel) error {
			if _, err := ch.QueueDeclare(g.queue(p), true, false, false, false, args); err != nil {
				return err
			}
			return ch.QueueBind(g.queue(p), g.routingKey(p), g.Name, false, nil)
		})
	})
	if replied(err, amqp.PreconditionFailed, "") {
		return g.invalid("cannot create the %s queues of group %q (%v); all URLs for a topic need the same queue parameter",
			c.queueType, g.name, err)
	}
	return err
}

// adopt checks that an Existing topic is there, and returns its partition count.
func adopt(ctx context.Context, l *link, t topic) (int, error) {
	var err error
	if t.exchange() != "" && (len(t.Queues) == 0 || t.Exchange != "") {
		err = findExchange(ctx, l, t.exchange())
	}
	n, groups := max(len(t.Queues), len(t.RoutingKeys)), []string{""}
	if err == nil && !t.foreign() {
		groups = t.Groups
		if n, err = storedCount(ctx, l, t, maxPartitions); err == nil && n == 0 {
			return 0, t.invalid("its exchange is another program's; name its Queues to read it, or its RoutingKeys to send to it")
		}
	}
	for _, name := range groups {
		if g := t.group(name); err == nil && g.readable() == nil {
			err = eachPartition(n, func(p int) error {
				_, err := inspect(ctx, l, g.queue(p))
				return err
			})
		}
	}
	if missing(err) {
		return 0, t.invalid("part of it does not exist (%v); check the names, or declare it first", err)
	}
	return n, err
}

// storedCount returns the partition count of a topic that this driver created,
// or 0. AMQP cannot list or read anything, so it tries each count up to most.
func storedCount(ctx context.Context, l *link, t topic, most int) (int, error) {
	for i := range most + 1 {
		n := cmp.Or(i, t.Partitions, usualPartitions) // The likeliest comes first.
		if err := findExchange(ctx, l, t.countMark(n)); !missing(err) {
			return n, err
		}
	}
	return 0, nil
}

func findExchange(ctx context.Context, l *link, name string) error {
	return l.tell(ctx, func(ch *amqp.Channel) error {
		return ch.ExchangeDeclarePassive(name, amqp.ExchangeDirect, false, false, false, false, nil)
	})
}

func inspect(ctx context.Context, l *link, queue string) (amqp.Queue, error) {
	return ask(ctx, l, func(ch *amqp.Channel) (amqp.Queue, error) { return inspectOn(ch, queue) })
}

func inspectOn(ch *amqp.Channel, queue string) (amqp.Queue, error) {
	return ch.QueueDeclarePassive(queue, false, false, false, false, nil)
}

func eachPartition(n int, f func(partition int) error) error {
	var calls errgroup.Group
	calls.SetLimit(parallelCalls)
	for p := range n {
		calls.Go(func() error { return f(p) })
	}
	return calls.Wait()
}

// Delete implements [backend.Conn].
func (c *conn) Delete(ctx context.Context, bt backend.Topic) error {
	t := topic{bt}
	if t.Existing {
		return t.invalid("an Existing topic cannot be deleted")
	}
	if err := t.validate(); err != nil {
		return err
	}
	_, err := administer(ctx, c, func(l *link) (struct{}, error) { return struct{}{}, remove(ctx, l, t) })
	return err
}

// remove deletes the exchange last, so that a second attempt finds what is left.
func remove(ctx context.Context, l *link, t topic) error {
	if err := findExchange(ctx, l, t.Name); err != nil {
		if missing(err) {
			return nil
		}
		return err
	}
	n, err := storedCount(ctx, l, t, maxPartitions)
	if err != nil {
		return err
	}
	if n == 0 {
		return t.invalid("its exchange is another program's, and was left alone")
	}
	var exchanges []string
	for _, name := range t.Groups {
		g := t.group(name)
		exchanges = append(exchanges, g.prefetchMark())
		err := eachPartition(n, func(p int) error {
			return l.tell(ctx, func(ch *amqp.Channel) error {
				_, err := ch.QueueDelete(g.queue(p), false, false, false)
				return cmp.Or(err, ch.ExchangeDelete(g.owner(p), false, false), ch.ExchangeDelete(g.slot(p), false, false))
			})
		})
		if err != nil {
			return fmt.Errorf("deleting group %q: %w", name, err)
		}
	}
	return l.tell(ctx, func(ch *amqp.Channel) error {
		for _, name := range append(exchanges, t.Name, t.countMark(n)) {
			if err := ch.ExchangeDelete(name, false, false); err != nil {
				return err
			}
		}
		return nil
	})
}

package rabbitmq

import (
	"context"
	"errors"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/orderedmq/orderedmq/backend"
	"github.com/orderedmq/orderedmq/internal/wait"
)

const (
	// censusTimeout is how long a members queue may stay silent before the next
	// one takes its place.
	censusTimeout    = 2 * time.Second
	maxMembersQueues = 8
)

var errNoCensus = errors.New("no members queue answers")

// census counts a group's members, as the consumers of an empty queue.
//
// That queue is classic, since a quorum queue goes on counting the consumers of
// a dead node. So it lives on one node, and calls on it hang while that node is
// down. The members queues are therefore numbered: members count in the first
// one that answers, and keep trying those before it.
type census struct {
	link    *link
	group   group
	tallies chan tally
	stops   []context.CancelFunc // of the goroutine that attends each queue
}

type tally struct {
	queue, members int
	err            error
}

// next waits for the next count. The member is counted until ctx ends.
func (c *census) next(ctx context.Context) (int, error) {
	if len(c.stops) == 0 {
		c.attendNext(ctx)
	}
	silence := time.NewTicker(censusTimeout)
	defer silence.Stop()
	for cause := errNoCensus; ; {
		select {
		case t := <-c.tallies:
			switch {
			case backend.Fatal(t.err):
				return 0, t.err
			case t.err != nil: // The queue is down, or gone with a last consumer that has just left.
				cause = t.err
			case t.queue < len(c.stops):
				for _, stop := range c.stops[t.queue+1:] {
					stop()
				}
				c.stops = c.stops[:t.queue+1]
				return t.members, nil
			}
		case <-silence.C:
			if len(c.stops) == maxMembersQueues {
				return 0, cause
			}
			c.attendNext(ctx)
		case <-ctx.Done():
			return 0, context.Cause(ctx)
		}
	}
}

func (c *census) attendNext(ctx context.Context) {
	ctx, stop := context.WithCancel(ctx) //nolint:gosec // next calls stop, or ctx ends.
	queue := len(c.stops)
	c.stops = append(c.stops, stop)
	c.link.spawn(func() {
		for {
			if err := c.attend(ctx, queue); err != nil {
				c.report(ctx, tally{queue: queue, err: explain(err)})
			}
			if !wait.Sleep(ctx, censusTimeout/4) {
				return
			}
		}
	})
}

// attend consumes from a members queue, and reports its count until either fails.
func (c *census) attend(ctx context.Context, queue int) error {
	ch, err := c.link.Channel()
	if err != nil {
		return err
	}
	defer ch.Close()
	name := c.group.members(queue)
	// Durable only because RabbitMQ is phasing out shared transient queues.
	args := amqp.Table{amqp.QueueTypeArg: amqp.QueueTypeClassic, amqp.QueueTTLArg: time.Minute.Milliseconds()}
	if _, err := ch.QueueDeclare(name, true, true, false, false, args); err != nil {
		return err
	}
	cancelled, err := ch.Consume(name, "", true, false, false, false, nil)
	if err != nil {
		return err
	}
	for {
		q, err := inspectOn(ch, name)
		if err != nil {
			return err
		}
		c.report(ctx, tally{queue: queue, members: max(q.Consumers, 1)})
		select {
		case <-time.After(pollInterval):
		case <-cancelled:
			return errCancelled
		case <-ctx.Done():
			return nil
		}
	}
}

func (c *census) report(ctx context.Context, t tally) {
	select {
	case c.tallies <- t:
	case <-ctx.Done():
	}
}

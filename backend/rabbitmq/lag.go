package rabbitmq

import (
	"context"
	"errors"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/orderedmq/orderedmq/backend"
)

// statTimeout is how long the broker waits for a quorum queue's leader before
// it answers that the queue has no messages and no consumers.
const statTimeout = 250 * time.Millisecond

var errNoCount = errors.New("the queue's leader did not answer in time")

// Lag implements [backend.Conn].
func (c *conn) Lag(ctx context.Context, t backend.Topic, name string) ([]backend.Lag, error) {
	g := topic{t}.group(name)
	if err := g.readable(); err != nil {
		return nil, err
	}
	lags := make([]backend.Lag, t.Partitions)
	err := eachPartition(t.Partitions, func(p int) error {
		q, err := administer(ctx, c, func(l *link) (amqp.Queue, error) {
			q, err := c.count(ctx, l, g, p)
			if missing(err) {
				err = g.invalid("group %q does not exist (%v); list it in Groups, or start its consumer", name, err)
			}
			return q, err
		})
		lags[p] = backend.Lag{Messages: int64(q.Messages), AtLeast: q.Consumers > 0}
		return err
	})
	if err != nil {
		return nil, err
	}
	return lags, nil
}

// count is inspect for callers who act on an empty queue. A quorum queue whose
// leader is slow or gone also looks empty.
func (c *conn) count(ctx context.Context, l *link, g group, partition int) (amqp.Queue, error) {
	queue := g.queue(partition)
	inspectPromptly := func(ch *amqp.Channel) (amqp.Queue, error) {
		start := time.Now()
		if err := ping(ch); err != nil {
			return amqp.Queue{}, err
		}
		roundTrip := time.Since(start)
		q, err := inspectOn(ch, queue)
		if waited := time.Since(start) - 2*roundTrip; err == nil && q.Messages+q.Consumers == 0 && waited > statTimeout/2 {
			err = errNoCount
		}
		return q, err
	}
	q, err := ask(ctx, l, inspectPromptly)
	if err != nil || q.Messages+q.Consumers > 0 || g.foreign() || c.queueType != amqp.QueueTypeQuorum {
		return q, err
	}
	// Only a working leader refuses a get from a single-active-consumer queue,
	// and the refusal changes nothing.
	err = l.tell(ctx, func(ch *amqp.Channel) error {
		_, _, err := ch.Get(queue, false)
		return err
	})
	if err != nil && !replied(err, amqp.ResourceLocked, "") {
		return q, err
	}
	return ask(ctx, l, inspectPromptly)
}

package rabbitmq

import (
	"cmp"
	"context"
	"fmt"
	"sync"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
)

// confirmChannel is a channel in confirm mode that remembers returned messages.
type confirmChannel struct {
	*amqp.Channel
	link *link
	// reason waits for the channel to close, and returns why it did.
	reason func() *amqp.Error
	// returned hands over what has been returned so far. It is closed, with the
	// rest left in it, when the channel is.
	returned chan map[returnID]bool
	asked    chan struct{}
}

// returnID tells the publications of one call apart: a batch has one message
// of each key, or is a pack, which has no key.
type returnID struct{ routingKey, key string }

func openConfirmChannel(ctx context.Context, l *link) (*confirmChannel, error) {
	ch, err := await(ctx, l, func() (*amqp.Channel, error) {
		ch, err := l.Channel()
		if err != nil {
			return nil, err
		}
		return ch, ch.Confirm(false)
	})
	if err != nil {
		return nil, err
	}
	c := &confirmChannel{
		Channel: ch, link: l, reason: closeReason(ch),
		returned: make(chan map[returnID]bool, 1), asked: make(chan struct{}, 1),
	}
	// Unbuffered, so that a return has been taken before its confirm is seen.
	returns := ch.NotifyReturn(make(chan amqp.Return))
	l.spawn(func() { c.collect(returns) })
	return c, nil
}

// closeReason returns a function that waits for ch to close and says why it did.
func closeReason(ch *amqp.Channel) func() *amqp.Error {
	closed := ch.NotifyClose(make(chan *amqp.Error, 1))
	return sync.OnceValue(func() *amqp.Error { return cmp.Or(<-closed, amqp.ErrClosed) })
}

// collect has a goroutine of its own because the client drops a return that is
// not taken in time, and the message would then count as stored.
func (c *confirmChannel) collect(returns <-chan amqp.Return) {
	defer close(c.returned)
	var ids map[returnID]bool
	for {
		select {
		case r, open := <-returns:
			if !open {
				if ids != nil {
					c.returned <- ids
				}
				return
			}
			if ids == nil {
				ids = map[returnID]bool{}
			}
			ids[returnID{r.RoutingKey, text(r.Headers[headerKey])}] = true
		case <-c.asked:
			c.returned <- ids
			ids = nil
		}
	}
}

// takeReturned returns the messages that were returned since the last call.
func (c *confirmChannel) takeReturned() map[returnID]bool {
	select {
	case c.asked <- struct{}{}:
	default: // collect has ended.
	}
	return <-c.returned
}

func (l *link) checkAlarm() error {
	if alarm := l.alarm.Load(); alarm != nil {
		return fmt.Errorf("RabbitMQ takes no messages while it is %s", *alarm)
	}
	return nil
}

// withPublishTimeout bounds the wait for confirms, except during an alarm. The
// broker stores what it was sent once the alarm is over, even from a closed
// connection, so each further attempt would only add a late duplicate.
func (l *link) withPublishTimeout(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	var expire func()
	expire = func() {
		if l.alarm.Load() == nil {
			cancel(errNoConfirm)
		} else if ctx.Err() == nil {
			time.AfterFunc(appendTimeout, expire)
		}
	}
	timer := time.AfterFunc(appendTimeout, expire)
	return ctx, func() {
		timer.Stop()
		cancel(nil)
	}
}

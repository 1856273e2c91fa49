package rocketmq

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/orderedmq/orderedmq/backend/rocketmq/internal/remoting"
)

const (
	// pullSize is more than brokers hand out by default, which is 32.
	pullSize = 1024
	// pullHold is how long the broker keeps a pull waiting for a message.
	pullHold = 10 * time.Second
	// pullTimeout allows for a broker that looks at held pulls every 5 s.
	pullTimeout = pullHold + 5*time.Second + requestTimeout

	// A cursor keeps this many pulls in flight, if their replies will fit readAhead.
	pullDepth = 4
	readAhead = 512 << 10
)

// The intervals at which a cursor that gets no records looks at the queue's end.
const (
	firstIdleCheck = 100 * time.Millisecond
	idleCheckEvery = 2 * time.Second
)

var errNothingYet = errors.New("no record yet")

// pull is a request for the records from offset on.
type pull struct {
	offset int64
	remoting.Call
}

func (c *cursor) pullRequest(offset int64, records int, hold time.Duration) remoting.Command {
	const mayHold, hasSubscription = 1 << 1, 1 << 2
	flags := hasSubscription
	if hold > 0 {
		flags |= mayHold
	}
	return remoting.Command{Code: remoting.Pull, Fields: remoting.Fields{
		"consumerGroup": c.session.group, "topic": c.queue.Topic, "queueId": strconv.Itoa(c.queue.QueueId),
		"queueOffset": strconv.FormatInt(offset, 10), "maxMsgNums": strconv.Itoa(records),
		"sysFlag": strconv.Itoa(flags), "suspendTimeoutMillis": strconv.FormatInt(hold.Milliseconds(), 10),
		"subscription": "*", "expressionType": "TAG", "subVersion": "0", "commitOffset": "0",
	}}
}

func (c *cursor) startPull(offset int64) {
	c.pulls = append(c.pulls, pull{offset, c.session.link.Load().Start(c.pullRequest(offset, pullSize, pullHold))})
}

func (c *cursor) discardPulls() {
	for _, p := range c.pulls {
		p.Abandon()
	}
	c.pulls = nil
}

// receive returns the encoded records from offset on.
func (c *cursor) receive(ctx context.Context, offset int64, block bool) ([]byte, error) {
	if len(c.pulls) == 0 {
		c.startPull(offset)
	}
	head := c.pulls[0]
	var reply *remoting.Command
	select {
	case reply = <-head.Reply:
	default:
		if !block {
			return nil, errNothingYet
		}
		var err error
		if reply, err = c.await(ctx, head); err != nil {
			return nil, err
		}
	}
	c.pulls = c.pulls[1:]
	if reply == nil {
		c.discardPulls()
		return nil, head.Err()
	}
	if err := c.judge(ctx, offset, reply); err != nil {
		c.discardPulls()
		return nil, err
	}
	following, err := reply.Int("nextBeginOffset")
	end, endErr := reply.Int("maxOffset")
	if err := cmp.Or(err, endErr); err != nil {
		c.discardPulls()
		return nil, err
	}
	c.end = end
	c.pullAhead(following, following-offset, len(reply.Body))
	return reply.Body, nil
}

// pullAhead asks for what follows a reply. In a backlog, replies all have the
// broker's greatest number of records, so the offsets of the next few can be
// guessed, and their round trips overlap.
func (c *cursor) pullAhead(following, records int64, bytes int) {
	if len(c.pulls) > 0 && c.pulls[0].offset != following {
		c.discardPulls()
	}
	depth := min(readAhead/bytes, pullDepth)
	if records != c.stride {
		depth = min(depth, 1)
	}
	c.stride = records
	for len(c.pulls) < depth {
		offset := following
		if len(c.pulls) > 0 {
			if offset = c.pulls[len(c.pulls)-1].offset + records; offset >= c.end {
				return
			}
		}
		c.startPull(offset)
	}
}

// await waits for the reply to p, which is nil if the connection has failed.
//
// The broker misses a message that arrives just as it puts a pull on hold, and
// the deletion of a topic, until its next sweep. So a pull at the end of the
// queue is given up once that end has moved.
func (c *cursor) await(ctx context.Context, p pull) (*remoting.Command, error) {
	began := time.Now()
	check := time.NewTimer(firstIdleCheck)
	defer check.Stop()
	for {
		select {
		case reply := <-p.Reply:
			return reply, nil
		case <-ctx.Done():
			return nil, ctx.Err()
		case <-check.C:
			check.Reset(idleCheckEvery)
		}
		if time.Since(began) > pullTimeout {
			c.discardPulls()
			return nil, fmt.Errorf("%v: no reply to a pull within %v", c, pullTimeout)
		}
		if p.offset < c.end {
			continue
		}
		end, err := bound(ctx, c.session.peer, c.queue, remoting.MaxOffset)
		if err != nil {
			return nil, err
		}
		if c.end = end; end != p.offset && len(p.Reply) == 0 {
			c.discardPulls()
			return nil, errNothingYet
		}
	}
}

// judge returns nil if the reply to a pull at offset holds records.
func (c *cursor) judge(ctx context.Context, offset int64, reply *remoting.Command) error {
	const wasReset = "OFFSET_RESET" // told once, to the next pull
	switch reply.Code {
	case remoting.OK:
		if len(reply.Body) > 0 {
			return nil
		}
		return errBadRecord
	case remoting.NoNewMessage, remoting.PullAgain, remoting.OffsetMoved:
		offered, err := reply.Int("nextBeginOffset")
		switch {
		case err != nil:
			return err
		case offered != offset && reply.Remark == wasReset:
			return c.reset(ctx, offered)
		case offered != offset:
			return c.errMoved(offset, offered)
		case reply.Code == remoting.NoNewMessage, reply.Remark == wasReset:
			return errNothingYet
		}
		return fmt.Errorf("%v: no records at offset %d: %q", c, offset, reply.Remark)
	default:
		return classify(reply.Code, reply.Remark)
	}
}

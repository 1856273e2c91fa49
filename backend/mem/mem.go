// Package mem is a broker inside the process, for tests and examples. It has
// partitions, groups, rebalances and commits, and needs no server.
//
// Importing it registers the URL scheme
//
//	mem://[NAME][?parameter=value&...]
//
// Clients on the same name share a broker, which keeps every message until its
// topic is deleted or the process ends. It works inside testing/synctest. The
// parameters apply to the client that gives them:
//
//	commit             exact (default), or offset to store only the progress
//	                   before the first unsettled message, as RocketMQ does
//	max_message_bytes  the size of the largest message, 1 MiB by default
package mem

import (
	"context"
	"fmt"
	"math"
	"strings"
	"sync"

	"github.com/orderedmq/orderedmq/backend"
)

func init() { backend.Register("mem", open) }

// address names a topic within the process.
type address struct{ broker, topic string }

var (
	topicsMu sync.Mutex
	topics   = map[address]*topic{}
)

// conn holds a client's settings. All state is in the topics.
type conn struct {
	broker     string
	offsetOnly bool
	maxMessage int
}

func open(_ context.Context, t backend.Target) (backend.Conn, error) {
	c := &conn{
		broker:     strings.Join(t.Hosts, ",") + "/" + t.Path,
		offsetOnly: t.Params.Choice("commit", "exact", "offset") == "offset",
		maxMessage: t.Params.Int("max_message_bytes", 1<<20, 1, math.MaxInt32),
	}
	if err := t.Params.Err(); err != nil {
		return nil, err
	}
	return c, nil
}

func (c *conn) Declare(_ context.Context, t backend.Topic) (int, error) {
	topicsMu.Lock()
	defer topicsMu.Unlock()
	at := address{c.broker, t.Name}
	switch found := topics[at]; {
	case found != nil:
		return len(found.partitions), nil
	case t.Existing:
		return 0, fmt.Errorf("%w: topic %q does not exist", backend.ErrConfig, t.Name)
	case t.Partitions < 1:
		return 0, fmt.Errorf("%w: topic %q needs at least one partition", backend.ErrConfig, t.Name)
	}
	topics[at] = newTopic(t.Name, t.Partitions)
	return t.Partitions, nil
}

// declared finds a topic that Declare has reported, unless it was deleted since.
func (c *conn) declared(t backend.Topic) (*topic, error) {
	topicsMu.Lock()
	defer topicsMu.Unlock()
	found := topics[address{c.broker, t.Name}]
	if found == nil || len(found.partitions) != t.Partitions {
		return nil, errDeleted(t.Name)
	}
	return found, nil
}

func (c *conn) Writer(_ context.Context, t backend.Topic) (backend.Writer, error) {
	found, err := c.declared(t)
	if err != nil {
		return nil, err
	}
	return &writer{topic: found, maxMessage: c.maxMessage}, nil
}

func (c *conn) Join(ctx context.Context, m backend.Member) error {
	found, err := c.declared(m.Topic)
	if err != nil {
		return err
	}
	return found.group(m.Group).join(ctx, m, c.offsetOnly)
}

func (c *conn) Lag(_ context.Context, t backend.Topic, group string) ([]backend.Lag, error) {
	found, err := c.declared(t)
	if err != nil {
		return nil, err
	}
	return found.group(group).lag(), nil
}

func (c *conn) Delete(_ context.Context, t backend.Topic) error {
	topicsMu.Lock()
	defer topicsMu.Unlock()
	at := address{c.broker, t.Name}
	if found := topics[at]; found != nil {
		delete(topics, at)
		found.delete()
	}
	return nil
}

func (*conn) Close(context.Context) error { return nil }

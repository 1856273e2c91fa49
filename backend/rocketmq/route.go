package rocketmq

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"github.com/orderedmq/orderedmq/backend"
	"github.com/orderedmq/orderedmq/internal/wait"
)

const (
	routeRefresh      = 3 * time.Second
	routeRefreshFloor = 250 * time.Millisecond
)

// route pins each partition of a topic to its queue for good, and follows the
// addresses of their brokers.
type route struct {
	conn   *conn
	topic  string
	layout layout
	queues []queue // by partition
	// stale asks for an early refresh.
	stale wait.Signal

	latest  atomic.Pointer[view]
	resized atomic.Pointer[error]
}

// route returns the route of a declared topic.
func (c *conn) route(ctx context.Context, t backend.Topic) (*route, error) {
	topic, err := c.topicName(t.Name)
	if err != nil {
		return nil, err
	}
	v, l, err := c.locate(ctx, topic)
	switch {
	case errors.Is(err, errNoTopic):
		return nil, fmt.Errorf("%w: %w; create it and restart its clients", backend.ErrTopicRecreated, err)
	case err != nil:
		return nil, err
	case l.partitions() != t.Partitions:
		return nil, errResized(topic, t.Partitions, l)
	}
	r := &route{conn: c, topic: topic, layout: l, queues: l.queues(topic), stale: wait.NewSignal()}
	r.latest.Store(v)
	return r, nil
}

func errResized(topic string, was int, now layout) error {
	return fmt.Errorf("%w: topic %s had %d queues and now has %d (%v), which would move keys; "+
		"restore its queues, or move to a new topic", backend.ErrPartitionCount, topic, was, now.partitions(), now)
}

// address returns where a broker's master is. Its error is fatal if the
// topic's queues have changed.
func (r *route) address(broker string) (string, error) {
	if err := r.resized.Load(); err != nil {
		return "", *err
	}
	if address := r.latest.Load().masters[broker]; address != "" {
		return address, nil
	}
	return "", errBrokerDown(broker)
}

// follow refreshes r until ctx ends. While no name server answers, the last
// addresses stay in use.
func (r *route) follow(ctx context.Context) {
	for wait.Sleep(ctx, routeRefreshFloor) {
		select {
		case <-time.After(routeRefresh):
		case <-r.stale:
		case <-ctx.Done():
			return
		}
		err := r.refresh(ctx)
		if errors.Is(err, backend.ErrPartitionCount) {
			r.resized.Store(&err)
		} else if err != nil && ctx.Err() == nil {
			r.conn.log.Debug("rocketmq: route not refreshed", "topic", r.topic, "error", err)
		}
	}
}

func (r *route) refresh(ctx context.Context) error {
	v, err := r.conn.survey(ctx, r.topic)
	if err != nil {
		return err
	}
	// A name server that has just started does not know every broker yet.
	masters := maps.Clone(r.latest.Load().masters)
	maps.Copy(masters, v.masters)
	v.masters = masters
	r.latest.Store(v)
	if now := r.layout.with(v.running); !slices.Equal(now, r.layout) {
		return errResized(r.topic, len(r.queues), now)
	}
	r.resized.Store(nil)
	return nil
}

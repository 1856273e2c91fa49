package ordered

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"sync"

	"github.com/orderedmq/orderedmq/backend"
)

// OrderedConsumer hands messages to a handler: those of one key one after
// another, and different keys in parallel.
type OrderedConsumer interface { //nolint:revive // The name is how applications know it.
	Consume(ctx context.Context, h Handler) error
}

var _ OrderedConsumer = (*Consumer)(nil)

// Consumer is one member of a group. It is safe for concurrent use.
type Consumer struct {
	client     *Client
	cfg        ConsumerConfig
	topic      Topic
	deadLetter Topic // unnamed if there is none
	feeds      []*feed
	intake     intake
	log        *slog.Logger
	failureLog throttle

	mu      sync.Mutex // guards the rest, and what feeds and claims say it does
	sched   scheduler
	pool    pool
	session *session // nil unless Consume runs
	claims  map[*claim]struct{}
	counts  Counts
	parked  parkedView
}

// feed is a topic that a consumer reads.
type feed struct {
	client *Client
	topic  Topic
	spec   backend.Topic
	joined bool // guarded by Consumer.mu
}

// Consumer returns a member of a group, and creates the topic and the group if
// they are missing. It joins when [Consumer.Consume] is called. The context
// bounds only this call.
func (c *Client) Consumer(ctx context.Context, t Topic, cfg ConsumerConfig) (*Consumer, error) {
	if err := cfg.Validate(); err != nil {
		return nil, err
	}
	cfg = cfg.withDefaults()
	consumer := &Consumer{
		client: c, cfg: cfg, topic: t, intake: newIntake(t, cfg),
		log: c.log.With("topic", t.Name, "group", cfg.Group), claims: map[*claim]struct{}{},
	}
	partitions := 0
	for _, f := range append([]Feed{{Topic: t}}, cfg.Also...) {
		client := cmp.Or(f.Client, c)
		spec, err := client.declare(ctx, f.Topic, cfg.Group)
		if err != nil {
			return nil, err
		}
		consumer.feeds = append(consumer.feeds, &feed{client: client, topic: f.Topic, spec: spec})
		partitions += spec.Partitions
	}
	if cfg.MaxAttempts > 0 || cfg.DeadLetter.Name != "" {
		if err := consumer.declareDeadLetter(ctx); err != nil {
			return nil, err
		}
	}
	consumer.sched = newScheduler(newWindow(cfg.Window, cfg.WindowBytes, partitions), cfg.Order == OrderPartition)
	consumer.pool.init(&consumer.mu)
	return consumer, nil
}

// Consume joins the group and calls h for each message. It blocks, and rides out
// outages of the broker and the store.
//
// When ctx ends or the client closes, it drains: running calls keep a live
// context until DrainTimeout, and progress is committed. It then returns nil, or
// [ErrDrainIncomplete]. It returns early for what cannot heal, such as
// [ErrAuth] or [ErrMessagesLost]. It may be called again after it has returned.
func (c *Consumer) Consume(ctx context.Context, h Handler) error {
	s, err := c.newSession(ctx, h)
	if err != nil {
		return err
	}
	defer s.end()
	c.mu.Lock()
	busy := c.session != nil
	if !busy {
		c.session, c.sched.batch = s, s.binding.batch
	}
	c.mu.Unlock()
	if busy {
		return errors.New("ordered: Consume is already running; make another Consumer for another member of the group")
	}
	defer c.dismiss()
	return s.run()
}

// Pause starts no more handler calls until [Consumer.Resume]. Running ones
// finish, and the consumer keeps its partitions.
func (c *Consumer) Pause() { c.setPaused(true) }

// Resume undoes [Consumer.Pause].
func (c *Consumer) Resume() { c.setPaused(false) }

func (c *Consumer) setPaused(paused bool) {
	c.update(func() {
		c.sched.paused = paused
		for cl := range c.claims {
			cl.share.checkQuiet()
		}
	})
}

// Ready reports whether Consume is running and in touch with its group, even as
// a standby without a partition. It suits a readiness probe.
func (c *Consumer) Ready() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.readyLocked()
}

func (c *Consumer) readyLocked() bool {
	for _, f := range c.feeds {
		if !f.joined {
			return false
		}
	}
	return c.session != nil && c.session.ctx.Err() == nil
}

// Lag is [Client.Lag] for the consumer's topic and group.
func (c *Consumer) Lag(ctx context.Context) ([]Lag, error) {
	return c.client.lag(ctx, c.feeds[0].spec, c.cfg.Group)
}

// update changes the consumer's state, and sets a worker to any work that
// comes of it.
func (c *Consumer) update(change func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	change()
	c.rouseLocked()
}

package ordered

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"
)

// ErrNotStuck means that a key to retry or skip is not stuck here, or not on
// the named message.
var ErrNotStuck = errors.New("ordered: the key is not stuck")

var errNoLongerOwned = fmt.Errorf("%w here: its partition has moved", ErrNotStuck)

// StuckKey is a key that cannot go on.
type StuckKey struct {
	// Key is "ordmq-partition-N" for messages without one.
	Key       string `json:"key"`
	Partition int    `json:"partition"`
	// ID is that of the message that holds the key up, if it is known.
	ID       string    `json:"id,omitempty"`
	Error    string    `json:"error,omitempty"`
	Since    time.Time `json:"since"`
	Attempts int       `json:"attempts"`
	// Backlog counts the key's messages in the window and the store, with that
	// one. More may wait at the broker.
	Backlog int64 `json:"backlog"`
	// Held says that the key is not being retried, and waits for an operator.
	Held   bool `json:"held"`
	Parked bool `json:"parked"`
	// Missing is the sequence number that the key waits for, or 0.
	Missing uint64 `json:"missing,omitempty"`
}

// gapGrace is how long a gap in a sequence lasts before it counts as stuck.
const gapGrace = 2 * time.Second

// Stuck returns the keys in this consumer's partitions whose first message is
// failing, has been running for 30 s, or is missing from their sequence. The
// one that has waited longest comes first.
func (c *Consumer) Stuck() []StuckKey {
	var keys []StuckKey
	c.mu.Lock()
	for l := range c.sched.aside {
		if l.trouble.failing() && (l.head != nil || l.home != nil) {
			keys = append(keys, c.stuckKeyLocked(l))
		}
	}
	for w := range c.pool.workers {
		if w.hung() && !w.turn.lane.trouble.failing() {
			keys = append(keys, w.stuckKey())
		}
	}
	keys = append(keys, c.lastingGapsLocked()...)
	c.mu.Unlock()
	sortStuck(keys)
	return keys
}

func sortStuck(keys []StuckKey) {
	slices.SortFunc(keys, func(a, b StuckKey) int { return cmp.Or(a.Since.Compare(b.Since), cmp.Compare(a.Key, b.Key)) })
}

func (c *Consumer) lastingGapsLocked() []StuckKey {
	return slices.DeleteFunc(slices.Clone(c.parked.gaps), func(k StuckKey) bool { return time.Since(k.Since) < gapGrace })
}

func (c *Consumer) stuckKeyLocked(l *lane) StuckKey {
	t, sh := l.trouble, l.home
	backlog := int64(l.held)
	if sh == nil {
		sh = l.head.share
	} else {
		backlog += c.parked.backlog[l.name]
	}
	return StuckKey{
		Key: cmp.Or(t.key, l.name), Partition: sh.partition, ID: t.id, Error: t.err.Error(), Since: t.since,
		Attempts: t.attempts, Backlog: backlog, Held: t.held, Parked: l.home != nil,
	}
}

func (w *worker) stuckKey() StuckKey {
	l := w.turn.lane
	k := StuckKey{
		Key: l.name, Partition: w.turn.share.partition, Error: "the handler has not returned",
		Since: w.since, Backlog: int64(l.held), Parked: l.home != nil,
	}
	if d := w.current; d != nil {
		k.Key, k.ID, k.Attempts = cmp.Or(d.Key, k.Key), d.ID, d.Attempt
	}
	return k
}

// failingLaneLocked returns the lane that a StuckKey.Key stands for, or nil.
func (c *Consumer) failingLaneLocked(key string) *lane {
	for l := range c.sched.aside {
		if l.trouble.failing() && cmp.Or(l.trouble.key, l.name) == key {
			return l
		}
	}
	return nil
}

// Retry ends a failing key's backoff, or its hold after a [Permanent] error. It
// does not wait for the attempt.
func (c *Consumer) Retry(key string) error {
	err := ErrNotStuck
	c.update(func() {
		if l := c.failingLaneLocked(key); l != nil {
			c.sched.wake(l)
			err = nil
		}
	})
	return err
}

// skipRequest asks a lane's next turn to give up the message with an id.
type skipRequest struct {
	id     string
	result chan error
}

// answer reports the first result. It accepts a nil request.
func (r *skipRequest) answer(err error) {
	if r != nil {
		select {
		case r.result <- err:
		default:
		}
	}
}

// Skip gives up the message that a failing key is stuck on, or the one number
// that its sequence is missing, and waits until that is done. It is logged and
// counted, noted in the store, and sent to the dead-letter topic if there is one.
//
// Unless id is empty, it must be the key's [StuckKey.ID], so that a request
// that is repeated cannot skip a second message.
func (c *Consumer) Skip(ctx context.Context, key, id string) error {
	var request *skipRequest
	var s *session
	c.update(func() {
		s = c.session
		if l := c.failingLaneLocked(key); l != nil && l.skip == nil && (id == "" || id == l.trouble.id) {
			request = &skipRequest{id: l.trouble.id, result: make(chan error, 1)}
			l.skip = request
			c.sched.wake(l)
		}
	})
	switch {
	case request != nil:
		select {
		case err := <-request.result:
			return err
		case <-ctx.Done():
			return fmt.Errorf("ordered: the skip is still pending: %w", ctx.Err())
		}
	case s != nil && c.cfg.Sequenced:
		defer s.scans.wanted.Poke()
		if err := (Parked{Ledger: s.binding.ledger, Group: c.cfg.Group, Topic: c.topic.scope()}).Skip(ctx, key, id); err != nil {
			return err
		}
		c.update(func() { c.counts.Skipped++ })
		c.log.Warn("missing message skipped by an operator", "key", key, "id", id)
		return nil
	default:
		return ErrNotStuck
	}
}

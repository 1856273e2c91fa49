package ordered

import (
	"context"
	"errors"
	"fmt"
	"math"
	"sync"
	"time"

	"github.com/orderedmq/orderedmq/backend"
	"github.com/orderedmq/orderedmq/internal/wait"
	"github.com/orderedmq/orderedmq/ordered/ledger"
)

// commitInterval is how long progress may wait for a commit, and so how much a
// crash repeats.
const commitInterval = 100 * time.Millisecond

// claim is the consumer's side of a partition that it owns.
type claim struct {
	backend.Claim
	*session
	feed  *feed
	share *share
	scope ledger.Scope

	// calls is the context of the partition's handlers. It ends with the
	// lease, or when a drain takes too long.
	calls  context.Context // It is the claim's life span.
	cancel context.CancelCauseFunc

	records []backend.Record // the fetcher's buffer
	except  []int64          // the committer's buffer

	// Consumer.mu guards these.
	fetched   int64  // the last position, or -1
	committed int64  // the position up to which all is, or -1
	recorded  uint64 // share.settled as of the last exact commit
}

var errLeaseLost = errors.New("ordered: the consumer no longer owns the partition")

// own consumes a partition until the claim ends.
func (s *session) own(f *feed, owned backend.Claim) {
	c := &claim{Claim: owned, session: s, feed: f, scope: s.scope(owned.Partition), fetched: -1, committed: -1}
	c.share = newShare(c, c.Partition, c.Capacity, fmt.Sprintf("%spartition-%d", backend.HeaderPrefix, c.Partition))
	c.calls, c.cancel = context.WithCancelCause(s.work)
	s.update(func() { s.claims[c] = struct{}{} })
	s.scans.wanted.Poke()
	s.log.Debug("partition claimed", "partition", c.Partition)

	// The lease lives on through the drain, which the loops do not.
	owning, release := context.WithCancel(c.calls)
	var loops, guard sync.WaitGroup
	guard.Go(func() {
		select {
		case <-c.Lease.Lost():
			c.cancel(errLeaseLost)
		case <-c.calls.Done():
		}
	})
	loops.Go(func() { c.fetchLoop(owning) })
	loops.Go(func() { c.commitLoop(owning) })
	if s.binding.ledger != nil {
		loops.Go(func() { c.expireLoop(owning) })
	}

	select {
	case <-c.Lease.Revoked():
	case <-s.ctx.Done():
	case <-c.calls.Done():
	}
	deadline := time.AfterFunc(s.cfg.DrainTimeout, func() {
		c.cancel(fmt.Errorf("DrainTimeout (%v) has passed", s.cfg.DrainTimeout))
	})
	s.update(func() { s.sched.setLimit(c.share, halted) })
	release()
	loops.Wait()
	err := c.drain()

	deadline.Stop()
	c.cancel(errLeaseLost)
	guard.Wait()
	s.update(func() {
		s.sched.drop(c.share)
		delete(s.claims, c)
	})
	c.report(err)
}

func (c *claim) report(drainErr error) {
	if drainErr == nil {
		c.log.Debug("partition released", "partition", c.Partition)
	} else {
		c.log.Warn("partition released without a full drain; some messages will be delivered again",
			"partition", c.Partition, "reason", drainErr)
	}
	if c.ctx.Err() == nil {
		return
	}
	if drainErr != nil {
		c.record(&c.incomplete, fmt.Errorf("%w: partition %d: %w", ErrDrainIncomplete, c.Partition, drainErr))
	}
	// Until the driver has seen the stop too, it would only offer a new claim.
	select {
	case <-c.Lease.Revoked():
	case <-c.Lease.Lost():
	}
}

func (c *claim) fetchLoop(ctx context.Context) {
	for ctx.Err() == nil {
		c.mu.Lock()
		room := c.sched.mayFetch(c.share)
		c.mu.Unlock()
		if !room {
			c.share.room.Wait(ctx)
		} else if !c.fetch(ctx) {
			return
		}
	}
}

// fetch brings one chunk into the window, and reports whether to go on.
func (c *claim) fetch(ctx context.Context) bool {
	if c.records == nil {
		c.records = make([]backend.Record, c.sched.chunk)
	}
	var records []backend.Record
	if !c.persist(ctx, "fetching", func() error {
		n, err := c.Cursor.Fetch(ctx, c.records, c.sched.chunkBytes)
		if err == nil {
			records = c.records[:n]
		}
		return err
	}) {
		return false
	}
	if len(records) == 0 {
		return true
	}
	defer clear(records)
	c.mu.Lock()
	first := c.fetched < 0
	c.fetched = records[len(records)-1].Pos
	c.mu.Unlock()

	// A former owner may have parked a key up to the moment at which these were
	// handed out, and its parked messages come first.
	if first && c.binding.ledger != nil && !c.awaitScan(ctx) {
		return false
	}

	ds := make([]Delivery, len(records))
	for i := range ds {
		d := &ds[i]
		c.address(d)
		c.intake.read(d, &records[i], c.Log)
		if d.ID == "" && c.binding.ledger != nil && !d.ignored && !d.sequenced && d.flaw == nil {
			c.abort(invalid("topic %q has a message without an id, and the broker has none to offer, so a duplicate "+
				"cannot be recognised; set ConsumerConfig.ID to a header, a JSON field, a function or ContentHash", d.Topic))
			return false
		}
	}
	now := time.Now()
	c.update(func() { c.sched.add(c.share, records, ds, now) })
	return true
}

// address fills in where d comes from.
func (c *claim) address(d *Delivery) {
	d.Topic, d.Partition, d.scope = c.feed.spec.Name, c.Partition, &c.scope
}

// commitLoop commits until ctx ends. It lets a request in flight finish, since
// an abandoned one could land after the drain's final commit.
func (c *claim) commitLoop(ctx context.Context) {
	for c.share.dirty.Wait(ctx) && c.share.hurry.WaitFor(ctx, commitInterval) {
		if !c.persist(ctx, "committing", func() error {
			_, err := c.commit(c.calls)
			return err
		}) {
			return
		}
	}
}

func (c *claim) commit(ctx context.Context) (exact bool, err error) {
	c.mu.Lock()
	var through int64
	through, c.except = c.share.progress(c.except)
	settled, upToDate := c.share.settled, c.upToDateLocked()
	c.mu.Unlock()
	switch {
	case upToDate:
		return true, nil
	case !c.Lease.Valid(): // No broker fences commits, and a late one would undo the next owner's.
		return false, errLeaseLost
	}
	if exact, err = c.Cursor.Commit(ctx, through, c.except); err != nil {
		return false, err
	}
	if len(c.except) > 0 {
		through = c.except[0] - 1
	}
	c.update(func() {
		if c.committed = through; exact {
			c.recorded = settled
		}
	})
	return exact, nil
}

// upToDateLocked reports whether the broker knows of every settled message.
func (c *claim) upToDateLocked() bool { return c.recorded == c.share.settled }

// expireLoop lets the store delete old markers. A marker is safe to delete only
// when no copy of its message is left to deliver, so each round notes the end
// of the partition and waits until that is committed, however long it takes.
func (c *claim) expireLoop(ctx context.Context) {
	round := min(max(c.binding.ledger.Traits().Retention/4, 50*time.Millisecond), time.Minute)
	for wait.Sleep(ctx, round) {
		start := time.Now()
		// One more round, because a broker that crashes forgets its last commits.
		if !c.awaitCaughtUp(ctx, round) || !wait.Sleep(ctx, round) {
			return
		}
		if err := c.binding.ledger.Expire(ctx, c.scope, time.Since(start)); err != nil && ctx.Err() == nil {
			c.log.Warn("deleting expired markers failed; will try again", "partition", c.Partition, "error", err)
		}
	}
}

// awaitCaughtUp waits until all that the partition holds now is committed.
func (c *claim) awaitCaughtUp(ctx context.Context, poll time.Duration) bool {
	for goal := int64(math.MaxInt64); ; {
		newest, err := c.Cursor.Newest(ctx)
		if !wait.Sleep(ctx, poll) {
			return false
		}
		c.mu.Lock()
		fetched, committed := c.fetched, c.committed
		c.mu.Unlock()
		if err == nil {
			goal = min(goal, max(newest, fetched))
		}
		if committed >= goal {
			return true
		}
	}
}

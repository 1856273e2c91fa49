package sqlstore

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/orderedmq/orderedmq/internal/sqldb"
)

const (
	maxLanes = 4   // groups at once
	maxGroup = 128 // keys in a group
	// groupTries bounds how often failing neighbours make a handler run again.
	groupTries = 3
	// patience is how long a group waits for one handler. It is longer than
	// PostgreSQL takes to report a deadlock.
	patience = 2 * time.Second
	// caution is how long a deadlock is remembered.
	caution = time.Minute
)

var (
	errAlone    = errors.New("sqlstore: to be run in a transaction of its own")
	errOverdue  = errors.New("sqlstore: the handler keeps its group waiting")
	errPanicked = errors.New("sqlstore: the handler panicked")
)

// grouper commits the jobs of concurrent callers together. It has no timer: what
// arrives while the lanes are busy forms the next group. Each effect runs on its
// caller's goroutine when its turn comes, so a panic goes where it belongs.
type grouper struct {
	store *Store
	width int // the most lanes

	mu      sync.Mutex // guards the rest
	waiting []*member
	lanes   int // goroutines running lane; at least one if any member waits
	// Groups whose handlers update the same rows deadlock all the time. After one
	// deadlock there is a single lane; if that deadlocks too, with another
	// process, there are no groups.
	singleUntil, noneUntil time.Time
}

type member struct {
	*job
	ctx   context.Context //nolint:containedctx // The caller's, for as long as it waits.
	turns chan turn
	done  chan error // buffered; gets one value, after which the job is the caller's
}

// turn lends a member the transaction.
type turn struct {
	ctx    context.Context //nolint:containedctx // The effect's.
	tx     Tx
	fresh  []int
	result chan<- error // buffered
}

func (t turn) take(effect effectFunc) (err error) {
	err = errPanicked
	defer func() { t.result <- err }()
	return cmp.Or(effect(t.ctx, t.tx, t.fresh), t.ctx.Err())
}

// apply settles j in a group, or returns errAlone.
func (g *grouper) apply(ctx context.Context, j *job, effect effectFunc) error {
	m := &member{job: j, ctx: ctx, turns: make(chan turn), done: make(chan error, 1)}
	if !g.enqueue(m) {
		return errAlone
	}
	for {
		select {
		case t := <-m.turns:
			if t.take(effect) != nil && ctx.Err() != nil {
				return ctx.Err()
			}
		case err := <-m.done:
			return err
		case <-ctx.Done(): // Not in its own turn, so its message is not to blame.
			return failure("apply", ctx.Err())
		}
	}
}

func (g *grouper) enqueue(m *member) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	now := time.Now()
	if now.Before(g.noneUntil) {
		return false
	}
	g.waiting = append(g.waiting, m)
	if g.lanes < g.limitLocked(now) {
		g.lanes++
		go g.lane()
	}
	return true
}

func (g *grouper) limitLocked(now time.Time) int {
	if now.Before(g.singleUntil) {
		return 1
	}
	return g.width
}

func (g *grouper) lane() {
	for {
		members, single := g.next()
		if len(members) == 0 {
			return
		}
		g.run(members, single)
	}
}

// next returns a group in which no key occurs twice, and whether it is the only
// one because of a deadlock. If it returns none, the lane has ended.
func (g *grouper) next() (members []*member, single bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	now := time.Now()
	if g.lanes <= g.limitLocked(now) {
		keys := make(map[sqldb.ID]bool, min(len(g.waiting), maxGroup))
		g.waiting = slices.DeleteFunc(g.waiting, func(m *member) bool {
			if len(members) == maxGroup || keys[m.key] {
				return false
			}
			if m.ctx.Err() == nil {
				keys[m.key], members = true, append(members, m)
			}
			return true
		})
	}
	if len(members) == 0 {
		g.lanes--
	}
	return members, g.lanes == 1 && now.Before(g.singleUntil)
}

func (g *grouper) deadlocked(single bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.singleUntil = time.Now().Add(caution)
	if single {
		g.noneUntil = g.singleUntil
	}
}

// run gives each member a result. If one fails, the others are run without it.
func (g *grouper) run(members []*member, single bool) {
	pipelined := g.store.config.Pipeline != nil
	for try := 0; try < groupTries && len(members) > 0; try++ {
		last, calls, failed, err := g.attempt(members, pipelined)
		misled := errors.Is(err, errQueued)
		pipelined = pipelined && !misled
		switch {
		case sqldb.IsConflict(err):
			if calls > 0 {
				g.deadlocked(single)
			}
			finish(members, errAlone)
			return
		case failed:
			// An error may come from a neighbour's writes, which are now undone.
			// Only that of the first handler is known to be its own.
			verdict := errAlone
			if calls == 1 && !misled && !errors.Is(err, errOverdue) {
				verdict = blame(members[last].ctx, err, true)
			}
			members[last].done <- verdict
			members = slices.Concat(members[:last], members[last+1:])
		case misled: // The next try shows each handler its own errors.
		case err == nil:
			finish(members, nil)
			return
		case len(members) == 1:
			finish(members, blame(members[0].ctx, err, calls > 0))
			return
		case sqldb.IsUnavailable(err):
			finish(members, failure("apply", err))
			return
		default: // such as a deferred constraint, which any of them may have broken
			finish(members, errAlone)
			return
		}
	}
	finish(members, errAlone)
}

func finish(members []*member, err error) {
	for _, m := range members {
		m.done <- err
	}
}

// attempt is one transaction. It reports how many members had a turn, which was
// the last, and whether that one failed.
func (g *grouper) attempt(members []*member, pipelined bool) (last, calls int, failed bool, err error) {
	// The transaction lasts while anybody waits for it.
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	go func() {
		defer cancel()
		for _, m := range members {
			select {
			case <-m.ctx.Done():
			case <-ctx.Done():
				return
			}
		}
	}()

	jobs := make([]*job, len(members))
	for i, m := range members {
		jobs[i] = m.job
	}
	result := make(chan error, 1)
	overdue := time.NewTimer(patience)
	defer overdue.Stop()
	err = g.store.settle(ctx, jobs, pipelined, func(tx *transaction, i int) error {
		last, calls = i, calls+1
		m := members[i]
		effectCtx, interrupt := context.WithCancel(m.ctx)
		defer interrupt()
		overdue.Reset(patience)
		var err error
		select {
		case m.turns <- turn{effectCtx, tx, slices.Clone(m.plan.Fresh), result}:
			select {
			case err = <-result:
			case <-overdue.C:
				err = errOverdue
			}
		case <-m.ctx.Done():
			err = failure("apply", m.ctx.Err())
		}
		failed = err != nil
		return err
	})
	return last, calls, failed, err
}

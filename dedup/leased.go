package dedup

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/orderedmq/orderedmq/internal/wait"
	"github.com/orderedmq/orderedmq/ordered"
	"github.com/orderedmq/orderedmq/ordered/ledger"
)

// ErrLeaseLost is the [context.Cause] of a [Leased] handler's context once its
// lease could not be renewed in time.
var ErrLeaseLost = errors.New("dedup: lease lost")

var errFresh = errors.New("dedup: the message is fresh")

const defaultLeaseTTL = 15 * time.Second

// LeaseConfig configures [Leased]. Its zero value works.
type LeaseConfig struct {
	// TTL is how long a lease outlasts its last renewal, and so how long a key
	// waits for a holder that crashed. It does not limit how long a handler
	// runs. The default is 15 s.
	TTL time.Duration `yaml:"ttl"`
}

// Leased returns a handler for effects outside the store. It takes a lease on
// the message's key, calls f unless the message is settled, and then marks it.
// Calls for one key do not overlap while the lease holds, and none starts for a
// message that is marked. The lease is renewed while f runs; if that fails, f's
// context is cancelled with [ErrLeaseLost].
//
// This is at-least-once: a crash between f and the marker repeats f. Give
// [ordered.Delivery.IdempotencyKey] to the receiver to make it exactly-once.
func Leased[T any](store Store[T], config LeaseConfig, f func(ctx context.Context, d *ordered.Delivery) error) ordered.Handler {
	if config.TTL <= 0 {
		config.TTL = defaultLeaseTTL
	}
	return ordered.Bind(store, 1, func(ctx context.Context, s ledger.Scope, ds []*ordered.Delivery) ([]ledger.Outcome, error) {
		// Keyless messages of different partitions need not wait for each other.
		l := lease[T]{store: store, scope: s, key: cmp.Or(ds[0].Key, ds[0].ID), token: rand.Text(), ttl: config.TTL}
		held, release, err := l.acquire(ctx)
		if err != nil {
			return nil, err
		}
		defer release()

		// A transaction that is rolled back at once tells whether the message
		// is fresh, and leaves nothing open while f runs.
		refs := refsOf(ds)
		outcomes, err := store.Apply(ctx, s, refs, func(context.Context, T, []int) error { return errFresh })
		if !errors.Is(err, errFresh) {
			return outcomes, err
		}
		l.check()
		if err = held.Err(); err == nil {
			err = f(held, ds[0])
		}
		switch {
		case err == nil:
			return l.mark(ctx, refs)
		case errors.Is(context.Cause(held), ErrLeaseLost):
			return nil, fmt.Errorf("%w: %w: %s", ordered.ErrPostponed, ErrLeaseLost, err.Error())
		default:
			return nil, err
		}
	})
}

// lease is one call's hold on a key.
type lease[T any] struct {
	store      Store[T]
	scope      ledger.Scope
	key, token string
	ttl        time.Duration

	granted atomic.Pointer[time.Time] // when the last request that succeeded was made
	lose    func()                    // cancels the holder's context
}

// acquire takes the lease, and renews it until release is called. Held ends with
// ctx, or shortly before the store could give the lease to another.
func (l *lease[T]) acquire(ctx context.Context) (held context.Context, release func(), err error) {
	asked := time.Now()
	switch ok, err := l.store.Lease(ctx, l.scope, l.key, l.token, l.ttl); {
	case err != nil:
		return nil, nil, fmt.Errorf("%w: dedup: take the lease: %w", ordered.ErrPostponed, err)
	case !ok:
		return nil, nil, fmt.Errorf("%w: dedup: another consumer has the key's lease", ordered.ErrPostponed)
	}
	held, cancel := context.WithCancelCause(ctx)
	l.granted.Store(&asked)
	l.lose = func() { cancel(ErrLeaseLost) }

	// Renewal outlives ctx: a cancelled handler runs until it returns.
	detached := context.WithoutCancel(ctx)
	renewing, stop := context.WithCancel(detached)
	var renewer sync.WaitGroup
	renewer.Go(func() { l.renew(renewing) })
	return held, func() {
		stop()
		renewer.Wait()
		cancel(nil)
		ctx, done := context.WithTimeout(detached, l.ttl)
		defer done()
		_, _ = l.store.Lease(ctx, l.scope, l.key, l.token, 0) // If this fails, the lease runs out.
	}, nil
}

// left returns how much longer the lease can be trusted.
// A tenth is kept back for the handler to stop in, and for clocks that drift.
func (l *lease[T]) left() time.Duration {
	return l.ttl - l.ttl/10 - time.Since(*l.granted.Load())
}

// check gives up a lease that has lapsed. It asks the clock, because a process
// that wakes from a freeze may get here before its timers fire.
func (l *lease[T]) check() {
	if l.left() <= 0 {
		l.lose()
	}
}

func (l *lease[T]) renew(ctx context.Context) {
	// A timer, because the call that should renew the lease may hang.
	expiry := time.AfterFunc(l.left(), l.lose)
	defer expiry.Stop()
	for wait.Sleep(ctx, l.ttl/5) {
		asked := time.Now()
		attempt, done := context.WithTimeout(ctx, l.ttl/2)
		ok, err := l.store.Lease(attempt, l.scope, l.key, l.token, l.ttl)
		done()
		switch {
		case err != nil:
		case ok:
			l.check() // A lease that lapsed may have been another's meanwhile.
			l.granted.Store(&asked)
			expiry.Reset(l.left())
		default:
			l.lose()
			return
		}
	}
}

// mark records an effect that has happened. Giving up would repeat it, so mark
// waits out a store's outage, and tries once even if ctx has ended.
func (l *lease[T]) mark(ctx context.Context, refs []ledger.Ref) ([]ledger.Outcome, error) {
	for {
		attempt, done := context.WithTimeout(context.WithoutCancel(ctx), l.ttl)
		outcomes, err := l.store.Apply(attempt, l.scope, refs, func(context.Context, T, []int) error { return nil })
		done()
		if err == nil {
			return outcomes, nil
		}
		if !wait.Sleep(ctx, min(l.ttl/5, time.Second)) {
			return nil, fmt.Errorf("%w: dedup: mark the handled message: %w", ordered.ErrPostponed, err)
		}
	}
}

package dedup_test

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/orderedmq/orderedmq/dedup"
	"github.com/orderedmq/orderedmq/dedup/memstore"
	"github.com/orderedmq/orderedmq/ordered"
	"github.com/orderedmq/orderedmq/ordered/ledger"
)

const ttl = 15 * time.Second

// flakyStore is one process's view of a store, which can be down or hang.
type flakyStore struct {
	*memstore.Store
	down, hung atomic.Bool
}

func (s *flakyStore) fault() error {
	for s.hung.Load() {
		time.Sleep(time.Second)
	}
	if s.down.Load() {
		return fmt.Errorf("%w: store down", ordered.ErrPostponed)
	}
	return nil
}

func (s *flakyStore) Lease(ctx context.Context, scope ledger.Scope, key, token string, ttl time.Duration) (bool, error) {
	if err := s.fault(); err != nil {
		return false, err
	}
	return s.Store.Lease(ctx, scope, key, token, ttl)
}

func (s *flakyStore) Apply(ctx context.Context, scope ledger.Scope, refs []ledger.Ref,
	effect func(context.Context, *memstore.Tx, []int) error,
) ([]ledger.Outcome, error) {
	if err := s.fault(); err != nil {
		return nil, err
	}
	return s.Store.Apply(ctx, scope, refs, effect)
}

// leases has an owner whose store can fail, and a rival whose store works.
type leases struct {
	*testing.T
	store      *flakyStore
	rivalCalls int
}

func leaseTest(t *testing.T, run func(l *leases)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		run(&leases{T: t, store: &flakyStore{Store: memstore.New(memstore.Config{})}})
	})
}

func delivery(key, id string) *ordered.Delivery {
	return &ordered.Delivery{Message: ordered.Message{Key: key, ID: id}}
}

func (l *leases) own(ctx context.Context, key string, f func(ctx context.Context) error) error {
	return dedup.Leased(l.store, dedup.LeaseConfig{}, func(ctx context.Context, _ *ordered.Delivery) error { return f(ctx) }).
		Handle(ctx, delivery(key, "1"))
}

func (l *leases) rival(key, id string) error {
	return dedup.Leased(l.store.Store, dedup.LeaseConfig{}, func(context.Context, *ordered.Delivery) error {
		l.rivalCalls++
		return nil
	}).Handle(l.Context(), delivery(key, id))
}

func TestLeaseIsRenewedThroughShortOutages(t *testing.T) {
	leaseTest(t, func(l *leases) {
		require.NoError(l, l.own(l.Context(), "k", func(ctx context.Context) error {
			for i := range 20 {
				l.store.down.Store(i%2 == 0)
				time.Sleep(ttl / 2)
				assert.ErrorIs(l, l.rival("k", "1"), ordered.ErrPostponed)
				assert.ErrorIs(l, l.rival("k", "2"), ordered.ErrPostponed)
			}
			return ctx.Err()
		}))
		require.NoError(l, l.rival("k", "1"))
		assert.Zero(l, l.rivalCalls)
	})
}

func TestLostLeaseCancelsTheHandlerBeforeARivalCanStart(t *testing.T) {
	for _, hung := range []bool{false, true} {
		leaseTest(t, func(l *leases) {
			err := l.own(l.Context(), "k", func(ctx context.Context) error {
				time.Sleep(ttl)
				l.store.down.Store(true)
				l.store.hung.Store(hung)
				defer l.store.hung.Store(false)
				<-ctx.Done()
				assert.ErrorIs(l, context.Cause(ctx), dedup.ErrLeaseLost)
				assert.ErrorIs(l, l.rival("k", "1"), ordered.ErrPostponed)
				return ctx.Err()
			})
			assert.ErrorIs(l, err, ordered.ErrPostponed)
			time.Sleep(ttl)
			require.NoError(l, l.rival("k", "1"))
			assert.Equal(l, 1, l.rivalCalls)
		})
	}
}

func TestLeaseThatAnotherHasTakenCancelsTheHandler(t *testing.T) {
	leaseTest(t, func(l *leases) {
		start := time.Now()
		err := l.own(l.Context(), "k", func(ctx context.Context) error {
			require.NoError(l, l.store.Forget(ctx, ledger.Scope{}))
			taken, err := l.store.Lease(ctx, ledger.Scope{}, "k", "rival", time.Hour)
			require.True(l, taken, err)
			<-ctx.Done()
			return ctx.Err()
		})
		assert.ErrorIs(l, err, dedup.ErrLeaseLost)
		assert.Less(l, time.Since(start), ttl/2)
	})
}

func TestLeaseGrantedTooLateStartsNoHandler(t *testing.T) {
	leaseTest(t, func(l *leases) {
		l.store.hung.Store(true)
		time.AfterFunc(ttl, func() { l.store.hung.Store(false) })
		assert.ErrorIs(l, l.own(l.Context(), "k", func(context.Context) error { return nil }), dedup.ErrLeaseLost)
	})
}

// slowProbe answers whether a message is fresh just as the lease stops being trusted.
type slowProbe struct{ *flakyStore }

func (s slowProbe) Apply(ctx context.Context, scope ledger.Scope, refs []ledger.Ref,
	effect func(context.Context, *memstore.Tx, []int) error,
) ([]ledger.Outcome, error) {
	outcomes, err := s.Store.Apply(ctx, scope, refs, effect)
	s.down.Store(true)
	time.Sleep(ttl - ttl/10)
	return outcomes, err
}

// The answer and the lease's timer are due together, as when a frozen process wakes.
func TestLapsedLeaseStartsNoHandlerBeforeItsTimerFires(t *testing.T) {
	for range 100 {
		leaseTest(t, func(l *leases) {
			err := dedup.Leased(slowProbe{l.store}, dedup.LeaseConfig{}, func(context.Context, *ordered.Delivery) error {
				return nil
			}).Handle(l.Context(), delivery("k", "1"))
			require.ErrorIs(l, err, dedup.ErrLeaseLost)
		})
	}
}

func TestCancelledHandlerKeepsItsLeaseAndItsSuccess(t *testing.T) {
	leaseTest(t, func(l *leases) {
		ctx, cancel := context.WithCancel(l.Context())
		defer cancel()
		require.NoError(l, l.own(ctx, "k", func(context.Context) error {
			cancel()
			time.Sleep(3 * ttl)
			assert.ErrorIs(l, l.rival("k", "1"), ordered.ErrPostponed)
			return nil
		}))
		require.NoError(l, l.rival("k", "1"))
		assert.Zero(l, l.rivalCalls)
	})
}

func TestSuccessIsMarkedAfterAnOutage(t *testing.T) {
	leaseTest(t, func(l *leases) {
		var outage sync.WaitGroup
		defer outage.Wait()
		require.NoError(l, l.own(l.Context(), "k", func(context.Context) error {
			l.store.down.Store(true)
			outage.Go(func() {
				time.Sleep(10 * ttl)
				l.store.down.Store(false)
			})
			return nil
		}))
		require.NoError(l, l.rival("k", "1"))
		assert.Zero(l, l.rivalCalls)
	})
}

func TestFailureAndPanicReleaseTheLease(t *testing.T) {
	leaseTest(t, func(l *leases) {
		assert.Same(l, assert.AnError, l.own(l.Context(), "k", func(context.Context) error { return assert.AnError }))
		assert.Panics(l, func() { _ = l.own(l.Context(), "k", func(context.Context) error { panic("boom") }) })
		require.NoError(l, l.rival("k", "1"))
		assert.Equal(l, 1, l.rivalCalls)
	})
}

func TestKeylessMessagesDoNotShareALease(t *testing.T) {
	leaseTest(t, func(l *leases) {
		require.NoError(l, l.own(l.Context(), "", func(context.Context) error {
			assert.ErrorIs(l, l.rival("", "1"), ordered.ErrPostponed)
			return l.rival("", "2")
		}))
	})
}

package storetest

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/orderedmq/orderedmq/dedup"
	"github.com/orderedmq/orderedmq/ordered"
	"github.com/orderedmq/orderedmq/ordered/ledger"
)

func leaseTests[T any]() []test[T] {
	return []test[T]{
		{"HasOneHolder", usual, func(f *fixture[T]) {
			require.True(f, f.lease(key, "a", time.Hour))
			require.True(f, f.lease(key, "a", time.Hour), "a repeat after a lost reply")
			require.False(f, f.owner(1).partition(1).lease(key, "b", time.Hour))
			f.lease(key, "b", 0)
			require.False(f, f.lease(key, "A", time.Hour), "a stranger released the lease")
			require.True(f, f.in(ledger.Scope{Group: f.scope.Group, Topic: "refunds"}).lease(key, "b", time.Hour))
			f.applyOne(ref("a"), applied)
			f.lease(key, "a", 0)
			require.True(f, f.lease(key, "b", time.Hour))
			require.NoError(f, f.Store.Forget(f.ctx, f.scope))
			require.True(f, f.lease(key, "c", time.Hour))
		}},
		{"RunsOutUnlessRenewed", usual, func(f *fixture[T]) {
			const ttl = 100 * time.Millisecond
			require.True(f, f.lease("renewed", "a", ttl))
			require.True(f, f.lease("renewed", "a", time.Hour))
			start := time.Now()
			require.True(f, f.lease(key, "a", ttl))
			f.eventually("the lease has run out", func() bool { return f.lease(key, "b", time.Hour) })
			require.Greater(f, time.Since(start), ttl*9/10)
			require.False(f, f.lease(key, "a", ttl))
			require.False(f, f.lease("renewed", "b", ttl))
		}},
		{"OddKeys", usual, func(f *fixture[T]) {
			for i, k := range append(oddNames(), "") {
				require.True(f, f.lease(k, fmt.Sprint(i), time.Hour), "key %.20q", k)
				require.False(f, f.lease(k, "other", time.Hour), "key %.20q", k)
			}
		}},
		{"OneRacerWins", usual, func(f *fixture[T]) {
			for _, k := range upTo(20) {
				var winners atomic.Int32
				f.race(4, func(f *fixture[T], owner int) error {
					ok, err := f.Store.Lease(f.ctx, f.scope, k, fmt.Sprint(owner), time.Hour)
					if ok {
						winners.Add(1)
					}
					return err
				})
				require.EqualValues(f, 1, winners.Load())
			}
		}},
		{"LeasedRunsOnceAndHoldsNoTransaction", usual, func(f *fixture[T]) {
			// Outside a consumer, a handler's scope is the topic alone.
			f = f.in(ledger.Scope{Topic: f.scope.Group})
			d := &ordered.Delivery{Topic: f.scope.Topic, Message: ordered.Message{Key: key, ID: "a"}}
			calls := 0
			var handler ordered.Handler
			handler = dedup.Leased(f.Store, dedup.LeaseConfig{TTL: time.Hour}, func(ctx context.Context, d *ordered.Delivery) error {
				calls++
				require.ErrorIs(f, handler.Handle(ctx, d), ordered.ErrPostponed)
				require.True(f, f.owner(1).fresh(ref("a")))
				return nil
			})
			require.NoError(f, handler.Handle(f.ctx, d))
			require.NoError(f, handler.Handle(f.ctx, d))
			require.Equal(f, 1, calls)
		}},
	}
}

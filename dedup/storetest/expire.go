package storetest

import (
	"context"
	"crypto/rand"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/orderedmq/orderedmq/ordered/ledger"
)

func (f *fixture[T]) expire(age time.Duration) {
	f.Helper()
	require.NoError(f, f.Store.Expire(f.ctx, f.scope, age))
}

// expireAll returns once Expire has removed a marker newer than all others.
func (f *fixture[T]) expireAll() {
	f.Helper()
	canary := ledger.Ref{Key: "canary", ID: rand.Text()}
	f.applyOne(canary, applied)
	f.awaitExpiry(canary)
}

func (f *fixture[T]) awaitExpiry(r ledger.Ref) {
	f.Helper()
	f.eventually("the marker has expired", func() bool {
		f.expire(0)
		return f.fresh(r)
	})
}

func expireTests[T any]() []test[T] {
	return []test[T]{
		{"KeepsMarkersWithinTheRetention", usual, func(f *fixture[T]) {
			f.applyOne(ref("a"), applied)
			time.Sleep(2 * poll)
			f.expire(0)
			f.applyOne(ref("a"), duplicate)
		}},
		{"NothingElseRemovesAMarker", brief, func(f *fixture[T]) {
			f.applyOne(ref("a"), applied)
			f.bury(ref("b"), "why", false, dead("why"))
			f.bury(ref("c"), "", false, applied)
			time.Sleep(5 * brief.Retention)
			f.expire(time.Hour)
			f.partition(1).expireAll()
			f.in(ledger.Scope{Group: f.scope.Group, Topic: "refunds"}).expireAll()
			f.apply([]ledger.Ref{ref("a"), ref("b"), ref("c")}, duplicate, dead("why"), duplicate)
			for _, id := range []string{"a", "b", "c"} {
				f.awaitExpiry(ref(id))
			}
		}},
		{"OneCallRemovesAllThatAreDue", brief, func(f *fixture[T]) {
			var refs []ledger.Ref
			for _, id := range upTo(6000) {
				refs = append(refs, ref(id))
			}
			for range 2 {
				fresh := 0
				_, err := f.Store.Apply(f.ctx, f.scope, refs, func(_ context.Context, _ T, indexes []int) error {
					fresh = len(indexes)
					return nil
				})
				require.NoError(f, err)
				require.Len(f, refs, fresh)
				f.partition(1).expireAll() // waits for the store's clock
				f.expire(0)
			}
		}},
		{"AgeCountsFromTheMarkerNotFromAFailure", brief, func(f *fixture[T]) {
			require.True(f, f.fresh(ref("a")))
			const age = 300 * time.Millisecond
			time.Sleep(age + 2*brief.Retention)
			start := time.Now()
			f.applyOne(ref("a"), applied)
			f.eventually("the marker has expired", func() bool {
				f.expire(age)
				return f.fresh(ref("a"))
			})
			require.Greater(f, time.Since(start), age)
		}},
		{"KeepsCountersAndQueues", brief, func(f *fixture[T]) {
			f.applyOne(seq(1), applied)
			f.park(seq(2))
			f.expireAll()
			f.applyOne(seq(1), waiting(duplicate))
			f.wantHead(seq(2))
		}},
		{"KeepsTheMarkerOfAParkedMessage", brief, func(f *fixture[T]) {
			// An owner settled these and died before it could unpark them.
			f.park(ref("a"), ref("b"))
			f.apply([]ledger.Ref{ref("a")}, applied)
			f.bury(ref("b"), "why", false, dead("why"))
			f.expireAll()
			f.apply([]ledger.Ref{ref("a"), ref("b")}, duplicate, dead("why"))
			f.unpark(key, "a", "b")
			f.awaitExpiry(ref("a"))
			f.awaitExpiry(ref("b"))

			f.park(seq(1))
			f.bury(seq(1), "why", false, waiting(dead("why")))
			f.expireAll()
			f.applyOne(seq(1), waiting(dead("why")))
		}},
		{"KeepsPartialUntilItIsReplaced", brief, func(f *fixture[T]) {
			partial := f.breakHalfway(ref("a"))[0]
			f.expireAll()
			f.applyOne(ref("a"), partial)
			f.bury(ref("a"), "", true, applied)
			f.awaitExpiry(ref("a"))
		}},
	}
}

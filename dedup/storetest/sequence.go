package storetest

import (
	"math"

	"github.com/stretchr/testify/require"

	"github.com/orderedmq/orderedmq/ordered/ledger"
)

func sequenceTests[T any]() []test[T] {
	return []test[T]{
		{"OnlyTheNextNumberRuns", usual, func(f *fixture[T]) {
			f.applyOne(seq(2), early)
			f.applyOne(seq(1), applied)
			f.applyOne(seq(3), early)
			f.partition(1).applyOne(seq(2), applied)
			f.applyOne(seq(1), duplicate)
			f.applyOne(ledger.Ref{Key: key, ID: "resent", Seq: 2}, duplicate)
			f.applyOne(ledger.Ref{Key: "other", ID: "3", Seq: 3}, early)
			f.wantEffects("1", "2")
		}},
		{"BatchStopsAtAGap", usual, func(f *fixture[T]) {
			f.applyOne(seq(1), applied)
			f.apply([]ledger.Ref{seq(1), seq(2), {Key: key, ID: "resent", Seq: 2}, seq(3), seq(5), seq(4), seq(1)},
				duplicate, applied, duplicate, applied, early, early, early)
			f.apply([]ledger.Ref{seq(4), seq(5)}, applied, applied)
			f.wantEffects(upTo(5)...)
		}},
		{"BuryingAdvances", usual, func(f *fixture[T]) {
			f.bury(seq(2), "why", true, early)
			f.bury(seq(1), "", false, applied)
			f.bury(seq(2), "why", false, dead("why"))
			f.apply([]ledger.Ref{seq(1), seq(2), seq(3)}, duplicate, dead("why"), applied)
			f.bury(seq(3), "why", false, duplicate)
			f.wantEffects("3")
		}},
		{"AdvanceOnlyRaises", usual, func(f *fixture[T]) {
			f.advance(9)
			f.advance(3)
			f.apply([]ledger.Ref{seq(4), seq(9), seq(10)}, duplicate, duplicate, applied)
			f.advance(9)
			f.advance(0)
			f.apply([]ledger.Ref{seq(10), seq(11)}, duplicate, applied)
		}},
		{"LargeNumbersAreExact", usual, func(f *fixture[T]) {
			// Where a float64 and an int64 give out.
			for _, n := range []uint64{1 << 53, math.MaxInt64 - 1, math.MaxUint64 - 3} {
				f.advance(n)
				f.advance(5)
				f.applyOne(seq(n+2), early)
				f.park(seq(n+3), seq(n+2), seq(n))
				f.wantHead()
				f.applyOne(seq(n+1), waiting(applied))
				f.wantHead(seq(n+2), seq(n+3))
				entry := f.index()[key]
				require.Equal(f, []uint64{n + 1, n + 2}, []uint64{entry.Counter, entry.First})
				f.unpark(key, seq(n+2).ID, seq(n+3).ID)
				f.apply([]ledger.Ref{seq(n + 1), seq(n + 2), seq(n + 3)}, duplicate, applied, applied)
			}
			f.applyOne(seq(math.MaxUint64), duplicate)
			f.applyOne(seq(1), duplicate)
		}},
		{"WaitingSaysThatMessagesAreParked", usual, func(f *fixture[T]) {
			f.park(seq(4))
			f.applyOne(seq(1), waiting(applied))
			f.applyOne(seq(1), waiting(duplicate))
			f.bury(seq(2), "", false, waiting(applied))
			f.bury(seq(3), "why", false, waiting(dead("why")))
			f.unpark(key, "4")
			f.applyOne(seq(4), applied)
		}},
		{"PartialHoldsTheSequence", usual, func(f *fixture[T]) {
			partial := f.breakHalfway(seq(1), seq(2))[0]
			f.applyOne(ledger.Ref{Key: key, ID: "resent", Seq: 1}, partial)
			f.applyOne(seq(3), early)
			f.bury(seq(2), "", true, early)
			f.bury(seq(1), "", true, applied)
			f.apply([]ledger.Ref{seq(1), seq(2), seq(3)}, duplicate, partial, early)
			f.bury(seq(2), "why", true, dead("why"))
			f.applyOne(seq(3), applied)
			f.wantEffects("1", "2", "3")
		}},
	}
}

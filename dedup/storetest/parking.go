package storetest

import (
	"bytes"
	"errors"
	"fmt"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/orderedmq/orderedmq/ordered/ledger"
)

func parkingTests[T any]() []test[T] {
	return []test[T]{
		{"KeepsArrivalOrderAndOmitsRepeats", usual, func(f *fixture[T]) {
			f.wantHead()
			f.park(ref("z"), ref("b"), ref("z"))
			f.owner(1).park(ref("b"), ref("y"), ref("a"))
			f.partition(5).wantHead(ref("z"), ref("b"), ref("y"), ref("a"))
			f.unpark(key, "z", "y", "y", "unknown")
			f.park(ref("z"))
			f.wantHead(ref("b"), ref("a"), ref("z"))
			require.True(f, f.fresh(ref("b")), "parking settled a message")
		}},
		{"OmitsDuplicatesButNotTheDead", usual, func(f *fixture[T]) {
			f.applyOne(ref("a"), applied)
			f.bury(ref("b"), "", false, applied)
			f.bury(ref("c"), "why", false, dead("why"))
			f.park(ref("a"), ref("b"), ref("c"), ref("d"))
			f.wantHead(ref("c"), ref("d"))
			f.unpark(key, "c", "d")

			f.bury(seq(1), "why", false, dead("why"))
			f.applyOne(seq(2), applied)
			f.park(seq(1), seq(2), seq(3))
			f.wantHead(seq(1), seq(3))
		}},
		{"KeepsPartial", usual, func(f *fixture[T]) {
			f.breakHalfway(ref("a"))
			f.park(ref("a"))
			f.wantHead(ref("a"))
		}},
		{"PeekHasLimits", usual, func(f *fixture[T]) {
			f.park(ref("a"), ref("b"), ref("c"), ref("d"))
			require.Equal(f, parked(ref("a"), ref("b")), f.peek(key, 2, 1000))
			require.Equal(f, parked(ref("a")), f.peek(key, 10, 1))
			// The first message may or may not count against the bytes.
			require.Contains(f, []int{2, 3}, len(f.peek(key, 10, 20)))
		}},
		{"PeekSortsAndStopsAtAGap", usual, func(f *fixture[T]) {
			resent := ledger.Ref{Key: key, ID: "0", Seq: 9}
			f.park(seq(10), seq(12), seq(9), resent, seq(256))
			f.wantHead()
			f.advance(8)
			f.wantHead(seq(9), resent, seq(10))
			f.advance(11)
			f.wantHead(seq(9), resent, seq(10), seq(12))
		}},
		{"IndexDescribesTheQueue", usual, indexDescribesTheQueue[T]},
		{"IndexIsPaged", usual, func(f *fixture[T]) {
			const keys = 60
			for i := range keys {
				f.partition(i % 4).park(ledger.Ref{Key: fmt.Sprint(i), ID: "a"})
			}
			// Removing the keys of one page must not hide those of the next.
			seen := map[string]bool{}
			for cursor, more := "", true; more; more = cursor != "" {
				page, next, err := f.Store.Keys(f.ctx, f.scope, cursor, 5)
				require.NoError(f, err)
				require.Less(f, len(page), keys/2)
				for _, k := range page {
					seen[k.Key] = true
					f.unpark(k.Key, "a")
				}
				cursor = next
			}
			require.Len(f, seen, keys)
			require.Empty(f, f.index())
		}},
		{"OddKeysAndIDs", usual, func(f *fixture[T]) {
			var refs []ledger.Ref
			for _, name := range oddNames() {
				refs = append(refs, ref(name))
			}
			f.park(refs...)
			f.wantHead(refs...)
			f.unpark(key, oddNames()[0])
			f.wantHead(refs[1:]...)
			f.unpark(key, oddNames()...)

			keys := append(oddNames(), "")
			for i, k := range keys {
				f.park(ledger.Ref{Key: k, ID: fmt.Sprint(i)})
			}
			index := f.index()
			require.Len(f, index, len(keys))
			for i, k := range keys {
				require.EqualValues(f, 1, index[k].Messages, "key %.20q", k)
				require.Equal(f, parked(ref(fmt.Sprint(i))), f.peek(k, 10, 1000))
			}
		}},
		{"LargeMessagesAndLongQueues", usual, func(f *fixture[T]) {
			ids := upTo(10_000)
			var ms []ledger.Parked
			for _, id := range ids {
				ms = append(ms, parked(ref(id))...)
			}
			ms[1].Data = bytes.Repeat([]byte{0, 0xff}, 1<<20)
			require.NoError(f, f.Store.Park(f.ctx, f.scope, key, ms))
			head := f.peek(key, len(ms), 1<<30)
			require.Len(f, head, len(ms))
			for i, m := range head {
				require.True(f, m.ID == ms[i].ID && bytes.Equal(m.Data, ms[i].Data), "message %d changed", i)
			}
			f.unpark(key, ids...)
			require.Empty(f, f.index())
		}},
		{"CallerKeepsItsBuffers", usual, func(f *fixture[T]) {
			ms := parked(ref("a"))
			require.NoError(f, f.Store.Park(f.ctx, f.scope, key, ms))
			clear(ms[0].Data)
			f.wantHead(ref("a"))
		}},
		{"GroupHasACap", Config{Retention: time.Hour, ParkedBytes: 1000}, groupHasACap[T]},
	}
}

func indexDescribesTheQueue[T any](f *fixture[T]) {
	annotate := func(note string) { require.NoError(f, f.Store.Annotate(f.ctx, f.scope, key, []byte(note))) }
	annotate("too soon")
	f.unpark(key)
	require.Empty(f, f.index())

	f.advance(2)
	f.partition(3).park(seq(6), seq(5))
	got := f.index()[key]
	require.WithinDuration(f, time.Now(), got.Since, 5*time.Minute)
	require.Empty(f, got.Note)
	want := ledger.Key{Key: key, Partition: 3, Messages: 2, Bytes: 20, Since: got.Since, Counter: 2, First: 5, Note: got.Note}
	require.Equal(f, want, got)

	time.Sleep(2 * poll) // so that a Since that moves is seen to
	annotate("first")
	annotate("second\x00\xff")
	f.partition(4).park(seq(6), seq(7), seq(8))
	f.unpark(key, "5")
	f.unpark(key)
	want.Partition, want.Messages, want.Bytes, want.First, want.Note = 4, 3, 30, 6, []byte("second\x00\xff")
	require.Equal(f, want, f.owner(1).index()[key])

	f.unpark(key, "6", "7", "8")
	require.Empty(f, f.index())
	f.park(seq(9))
	got = f.index()[key]
	require.Empty(f, got.Note)
	require.True(f, got.Since.After(want.Since))
	require.EqualValues(f, 2, got.Counter)
}

func groupHasACap[T any](f *fixture[T]) {
	// Fill parks 100 bytes a key until it is refused, and counts the keys.
	fill := func(f *fixture[T]) int {
		for n := range 50 {
			ms := []ledger.Parked{{ID: "a", Data: make([]byte, 50)}, {ID: "b", Data: make([]byte, 50)}}
			err := f.owner(n).Store.Park(f.ctx, f.partition(n%3).scope, fmt.Sprint(n), ms)
			if errors.Is(err, ledger.ErrFull) {
				require.Empty(f, f.peek(fmt.Sprint(n), 10, 1000), "a refused call parked something")
				return n
			}
			require.NoError(f, err)
		}
		return -1
	}
	for range 20 {
		f.park(ref("repeats take no room"))
	}
	f.unpark(key, "repeats take no room")
	require.Equal(f, 10, fill(f))

	sibling := f.in(ledger.Scope{Group: f.scope.Group, Topic: "refunds"})
	require.Equal(f, 0, fill(sibling), "the group's topics share the cap")
	require.Equal(f, 10, fill(f.in(ledger.Scope{Group: f.scope.Group + "2", Topic: f.scope.Topic})))

	f.unpark("0", "a", "b")
	f.unpark("1", "a")
	f.unpark("2", "b")
	require.Equal(f, 2, fill(sibling), "unparking makes room")
	require.NoError(f, f.Store.Forget(f.ctx, f.scope))
	require.Equal(f, 8, fill(f), "forgetting makes room")
}

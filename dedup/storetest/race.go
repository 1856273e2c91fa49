package storetest

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/orderedmq/orderedmq/ordered/ledger"
)

// race runs owners at once, and waits for them all.
func (f *fixture[T]) race(owners int, run func(f *fixture[T], owner int) error) {
	f.Helper()
	errs := make([]error, owners)
	var running sync.WaitGroup
	for i := range owners {
		running.Go(func() { errs[i] = run(f.owner(i), i) })
	}
	running.Wait()
	require.NoError(f, errors.Join(errs...))
}

func raceTests[T any]() []test[T] {
	return []test[T]{
		{"OwnersReadThenWrite", usual, func(f *fixture[T]) { racingOwners(f, false) }},
		{"OwnersOfASequence", usual, func(f *fixture[T]) { racingOwners(f, true) }},
		{"FrozenOwner", usual, func(f *fixture[T]) { frozenOwner(f, nil) }},
		{"FrozenOwnerThatFails", usual, func(f *fixture[T]) { frozenOwner(f, errEffect) }},
		{"NeverBothAppliedAndDead", usual, buryAgainstApply[T]},
		{"ParkersKeepOrder", usual, racingParkers[T]},
		{"QueueIsAlwaysIndexed", usual, parkAgainstUnpark[T]},
		{"SuccessorIsNeverStranded", usual, parkAgainstPredecessor[T]},
	}
}

// racingOwners gives three owners the same messages, in batches of different
// sizes. Each effect depends on the last, as a wallet's balance does.
func racingOwners[T any](f *fixture[T], sequenced bool) {
	const keys, owners, messages = 4, 3, 40
	var won atomic.Int64
	f.race(keys*owners, func(f *fixture[T], i int) error {
		k, size := fmt.Sprint(i/owners), i%owners+1
		var all []ledger.Ref
		for n := range uint64(messages) {
			r := ledger.Ref{Key: k, ID: seq(n + 1).ID}
			if sequenced {
				r.Seq = n + 1
			}
			all = append(all, r)
		}
		for refs := range slices.Chunk(all, size) {
			outcomes, err := f.persist(refs, func(ctx context.Context, tx T, fresh []int) error {
				n, err := f.Len(ctx, tx, f.log(k))
				for j := 0; j < len(fresh) && err == nil; j++ {
					err = f.Append(ctx, tx, f.log(k), fmt.Sprint(refs[fresh[j]].ID, "=", n+j+1))
				}
				return err
			})
			if err != nil {
				return err
			}
			for _, o := range outcomes {
				if o == applied {
					won.Add(1)
				} else if o != duplicate {
					return fmt.Errorf("outcome %+v", o)
				}
			}
		}
		return nil
	})
	var want []string
	for _, n := range upTo(messages) {
		want = append(want, n+"="+n)
	}
	for k := range keys {
		require.Equal(f, want, f.effects(fmt.Sprint(k)))
	}
	require.EqualValues(f, keys*messages, won.Load(), "messages reported as applied")
}

// frozenOwner stops an owner inside its effect while its successor goes on. The
// successor either overtakes it or waits for it.
func frozenOwner[T any](f *fixture[T], result error) {
	frozen, overtaken := make(chan struct{}), make(chan struct{})
	freeze := sync.OnceValue(func() bool {
		close(frozen)
		select {
		case <-overtaken:
			return true
		case <-time.After(200 * time.Millisecond):
			return false
		}
	})
	f.race(2, func(f *fixture[T], owner int) error {
		if owner == 1 {
			defer close(overtaken)
			<-frozen
			refs := []ledger.Ref{ref("a"), ref("b")}
			_, err := f.persist(refs, f.write(refs...))
			return err
		}
		_, err := f.persist([]ledger.Ref{ref("a")}, func(ctx context.Context, tx T, fresh []int) error {
			freeze()
			return errors.Join(f.write(ref("a"))(ctx, tx, fresh), result)
		})
		if !freeze() && errors.Is(err, result) {
			return nil
		}
		return err // An error about a message that a rival has settled is stale.
	})
	f.wantEffects("a", "b")
}

func buryAgainstApply[T any](f *fixture[T]) {
	var want []string
	for n := range uint64(60) {
		r := seq(n + 1)
		if n >= 30 {
			r.Seq = 0
		}
		var buried ledger.Outcome
		var outcomes []ledger.Outcome
		f.race(2, func(f *fixture[T], owner int) (err error) {
			if uint64(owner) == n%2 {
				buried, err = f.Store.Bury(f.ctx, f.scope, r, "why", false)
			} else {
				outcomes, err = f.persist([]ledger.Ref{r}, f.write(r))
			}
			return err
		})
		if buried == duplicate {
			require.Equal(f, []ledger.Outcome{applied}, outcomes)
			want = append(want, r.ID)
		} else {
			require.Equal(f, []ledger.Outcome{dead("why"), dead("why")}, append(outcomes, buried))
		}
	}
	f.wantEffects(want...)
}

func racingParkers[T any](f *fixture[T]) {
	var refs []ledger.Ref
	for _, id := range upTo(60) {
		refs = append(refs, ref(id))
	}
	f.race(3, func(f *fixture[T], owner int) error {
		for ms := range slices.Chunk(parked(refs...), owner+1) {
			if err := f.Store.Park(f.ctx, f.scope, key, ms); err != nil {
				return err
			}
		}
		return nil
	})
	f.wantHead(refs...)
	require.EqualValues(f, 600, f.index()[key].Bytes)
}

// parkAgainstUnpark empties a queue just as another owner adds to it.
func parkAgainstUnpark[T any](f *fixture[T]) {
	f.park(ref("0"))
	for n := range 100 {
		next := ref(strconv.Itoa(n + 1))
		f.race(2, func(f *fixture[T], owner int) error {
			if owner == n%2 {
				return f.Store.Park(f.ctx, f.scope, key, parked(next))
			}
			time.Sleep(time.Duration(n%10) * 50 * time.Microsecond)
			return f.Store.Unpark(f.ctx, f.scope, key, []string{strconv.Itoa(n)})
		})
		require.Contains(f, f.index(), key)
		f.wantHead(next)
	}
}

// parkAgainstPredecessor parks a message just as its predecessor is settled. One
// of the two owners must notice that it can run.
func parkAgainstPredecessor[T any](f *fixture[T]) {
	for n := uint64(1); n < 120; n += 2 {
		var outcomes []ledger.Outcome
		var head []ledger.Parked
		f.race(2, func(f *fixture[T], owner int) (err error) {
			if owner == 0 {
				time.Sleep(time.Duration(n%20) * 50 * time.Microsecond)
				outcomes, err = f.persist([]ledger.Ref{seq(n)}, f.write(seq(n)))
			} else if err = f.Store.Park(f.ctx, f.scope, key, parked(seq(n+1))); err == nil {
				head, err = f.Store.Peek(f.ctx, f.scope, key, 1, 1)
			}
			return err
		})
		require.True(f, outcomes[0].Waiting || len(head) == 1, "nobody would run number %d", n+1)
		f.applyOne(seq(n+1), waiting(applied))
		f.unpark(key, seq(n+1).ID)
	}
}

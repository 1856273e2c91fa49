package storetest

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/orderedmq/orderedmq/internal/digest"
	"github.com/orderedmq/orderedmq/ordered"
	"github.com/orderedmq/orderedmq/ordered/ledger"
)

// key is the key of every test that needs only one.
const key = "order-1"

var (
	applied   = ledger.Outcome{State: ledger.Applied}
	duplicate = ledger.Outcome{State: ledger.Duplicate}
	early     = ledger.Outcome{State: ledger.Early}
)

func dead(note string) ledger.Outcome { return ledger.Outcome{State: ledger.Dead, Note: note} }

func waiting(o ledger.Outcome) ledger.Outcome {
	o.Waiting = true
	return o
}

func ref(id string) ledger.Ref { return ledger.Ref{Key: key, ID: id} }

// seq returns a sequenced message whose id is its number.
func seq(n uint64) ledger.Ref { return ledger.Ref{Key: key, ID: strconv.FormatUint(n, 10), Seq: n} }

func upTo(last int) (ids []string) {
	for n := 1; n <= last; n++ {
		ids = append(ids, strconv.Itoa(n))
	}
	return ids
}

func (f *fixture[T]) log(key string) Log {
	return Log{Name: digest.Of(f.scope.Group, f.scope.Topic, key).String(), Key: key}
}

// write returns the usual effect, which logs the ids of the fresh messages.
func (f *fixture[T]) write(refs ...ledger.Ref) func(context.Context, T, []int) error {
	return func(ctx context.Context, tx T, fresh []int) error {
		if len(fresh) == 0 {
			return errors.New("the effect was called without a fresh message")
		}
		for _, i := range fresh {
			if err := f.Append(ctx, tx, f.log(refs[i].Key), printable(refs[i].ID)); err != nil {
				return err
			}
		}
		return nil
	}
}

func printable(id string) string {
	quoted := fmt.Sprintf("%+.6q", id)
	return quoted[1 : len(quoted)-1]
}

// persist calls Apply until it is not postponed, as the engine does.
func (f *fixture[T]) persist(refs []ledger.Ref, effect func(context.Context, T, []int) error) ([]ledger.Outcome, error) {
	for {
		outcomes, err := f.Store.Apply(f.ctx, f.scope, refs, effect)
		if !errors.Is(err, ordered.ErrPostponed) || f.ctx.Err() != nil {
			return outcomes, err
		}
		time.Sleep(poll)
	}
}

// apply applies messages with the usual effect, and checks their outcomes.
func (f *fixture[T]) apply(refs []ledger.Ref, want ...ledger.Outcome) {
	f.Helper()
	got, err := f.Store.Apply(f.ctx, f.scope, refs, f.write(refs...))
	require.NoError(f, err)
	require.Equal(f, want, got, "outcomes from key %.20q, id %.20q", refs[0].Key, refs[0].ID)
}

func (f *fixture[T]) applyOne(r ledger.Ref, want ledger.Outcome) {
	f.Helper()
	f.apply([]ledger.Ref{r}, want)
}

// fresh reports whether a message would be applied, and changes nothing.
func (f *fixture[T]) fresh(r ledger.Ref) bool {
	f.Helper()
	_, err := f.Store.Apply(f.ctx, f.scope, []ledger.Ref{r}, func(context.Context, T, []int) error { return errEffect })
	if err != nil {
		require.ErrorIs(f, err, errEffect)
	}
	return err != nil
}

// breakHalfway leaves the messages Partial, or skips the test.
func (f *fixture[T]) breakHalfway(refs ...ledger.Ref) []ledger.Outcome {
	f.Helper()
	if f.Break == nil {
		f.Skip("the store rolls back, so no effect is partial")
	}
	outcomes, err := f.Store.Apply(f.ctx, f.scope, refs, func(ctx context.Context, tx T, fresh []int) error {
		defer f.Break(tx, f.log(key))
		return f.write(refs...)(ctx, tx, fresh)
	})
	require.NoError(f, err)
	require.Len(f, outcomes, len(refs))
	require.Equal(f, ledger.Partial, outcomes[0].State)
	require.NotEmpty(f, outcomes[0].Note)
	return outcomes
}

func (f *fixture[T]) effects(key string) []string {
	f.Helper()
	got, err := f.List(f.ctx, f.log(key))
	require.NoError(f, err)
	return append([]string(nil), got...)
}

func (f *fixture[T]) wantEffects(want ...string) {
	f.Helper()
	require.Equal(f, want, f.effects(key), "committed effects")
}

func (f *fixture[T]) bury(r ledger.Ref, note string, force bool, want ledger.Outcome) {
	f.Helper()
	got, err := f.Store.Bury(f.ctx, f.scope, r, note, force)
	require.NoError(f, err)
	require.Equal(f, want, got)
}

func (f *fixture[T]) advance(to uint64) {
	f.Helper()
	require.NoError(f, f.Store.Advance(f.ctx, f.scope, key, to))
}

// parked gives each message ten bytes of data.
func parked(refs ...ledger.Ref) (ms []ledger.Parked) {
	for _, r := range refs {
		sum := digest.Of(r.ID)
		ms = append(ms, ledger.Parked{ID: r.ID, Seq: r.Seq, Data: sum[:10]})
	}
	return ms
}

func (f *fixture[T]) park(refs ...ledger.Ref) {
	f.Helper()
	require.NoError(f, f.Store.Park(f.ctx, f.scope, refs[0].Key, parked(refs...)))
}

func (f *fixture[T]) unpark(key string, ids ...string) {
	f.Helper()
	require.NoError(f, f.Store.Unpark(f.ctx, f.scope, key, ids))
}

func (f *fixture[T]) peek(key string, n, bytes int) []ledger.Parked {
	f.Helper()
	ms, err := f.Store.Peek(f.ctx, f.scope, key, n, bytes)
	require.NoError(f, err)
	return append([]ledger.Parked(nil), ms...)
}

func (f *fixture[T]) wantHead(refs ...ledger.Ref) {
	f.Helper()
	require.Equal(f, parked(refs...), f.peek(key, 1000, 1<<20), "head of the queue")
}

// index reads the whole index in small pages.
func (f *fixture[T]) index() map[string]ledger.Key {
	f.Helper()
	index := map[string]ledger.Key{}
	for cursor := ""; ; {
		page, next, err := f.Store.Keys(f.ctx, f.scope, cursor, 7)
		require.NoError(f, err)
		for _, k := range page {
			index[k.Key] = k
		}
		if cursor = next; next == "" {
			return index
		}
	}
}

func (f *fixture[T]) lease(key, token string, ttl time.Duration) bool {
	f.Helper()
	ok, err := f.Store.Lease(f.ctx, f.scope, key, token, ttl)
	require.NoError(f, err)
	return ok
}

// eventually polls on the test's goroutine, so that done may use the helpers.
func (f *fixture[T]) eventually(what string, done func() bool) {
	f.Helper()
	for start := time.Now(); !done(); time.Sleep(poll) {
		require.Less(f, time.Since(start), patience, "waiting until %s", what)
	}
}

package redisstore_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/orderedmq/orderedmq/dedup/redisstore"
	"github.com/orderedmq/orderedmq/ordered"
	"github.com/orderedmq/orderedmq/ordered/ledger"
)

func longPush(key string, words int) []any {
	return append([]any{"RPUSH", key}, slices.Repeat([]any{"x"}, words-2)...)
}

type unmarshalable struct{}

func (unmarshalable) MarshalBinary() ([]byte, error) { return nil, errors.New("no binary form") }

func TestBadCommandFailsBeforeAnyWrite(t *testing.T) {
	t.Parallel()
	f := shared(t)
	k := f.name("k")
	for want, words := range map[string][]any{
		"there is no command":       {},
		`no command "INCRBYY"`:      {"INCRBYY", k, 1},
		"each argument separately":  {"SET " + k + " 1"},
		"wrong number of arguments": {"INCRBY", k},
		"arguments for set":         {"set", k},
		"use Tx.Read":               {"GET", k},
		"eval is not a write":       {"EVAL", "return 1", 0},
		"select is not a write":     {"Select", 1},
		"multi is not a write":      {"MULTI"},
		"has 8100 arguments":        longPush(k, 8100),
		"cannot send a []string":    {"RPUSH", k, []string{"a"}},
		"no binary form":            {"SET", k, unmarshalable{}},
		"nanoseconds":               {"EXPIRE", k, time.Hour},
		"queued ZUNIONSTORE":        {"ZUNIONSTORE", k, 5, k},
	} {
		_, err := f.queue("a", []any{"INCR", f.name("n")}, words)
		assert.ErrorContains(t, err, want)
		assert.NotErrorIs(t, err, ordered.ErrPostponed)
	}
	f.count("a", ledger.Applied)
	assert.Equal(t, "1", f.get("n"))
}

func TestBadArgumentSparesOtherHandlers(t *testing.T) {
	t.Parallel()
	f := shared(t)
	var handlers sync.WaitGroup
	for i := range 200 {
		handlers.Go(func() {
			_, err := f.apply(fmt.Sprint(i), func(ctx context.Context, tx *redisstore.Tx) error {
				switch i % 20 {
				case 0:
					tx.Queue("INCRBY", f.name("n"), struct{}{})
				case 1:
					tx.Read().SIsMember(ctx, f.name("set"), struct{}{})
				}
				tx.Queue("INCR", f.name("n"))
				return nil
			})
			assert.Equal(t, i%20 < 2, err != nil, "handler %d: %v", i, err)
		})
	}
	handlers.Wait()
	assert.Equal(t, "180", f.get("n"))
}

func TestQueueTakesWhatScriptsCanRun(t *testing.T) {
	t.Parallel()
	f := shared(t)
	got, err := f.apply("a", func(_ context.Context, tx *redisstore.Tx) error {
		buffer := []byte("\x00\xff")
		tx.Queue("hSet", f.name("h"), "bytes", buffer, "int", int64(1<<62+1), "float", 0.1, "bool", true)
		clear(buffer)
		tx.Queue(longPush(f.name("list"), 7900)...)
		for range 10_000 {
			tx.Queue("INCR", f.name("n"))
		}
		tx.Queue("SET", f.name("n"), 0, "NX") // a null reply is no failure
		tx.Queue("XGROUP", "CREATE", f.name("stream"), "readers", "$", "MKSTREAM")
		tx.Queue("PUBLISH", f.name("channel"), "news")
		return nil
	})
	require.NoError(t, err)
	require.Equal(t, ledger.Outcome{State: ledger.Applied}, got)
	assert.Equal(t, map[string]string{"bytes": "\x00\xff", "int": "4611686018427387905", "float": "0.1", "bool": "1"},
		f.client.HGetAll(t.Context(), f.name("h")).Val())
	assert.EqualValues(t, 7898, f.client.LLen(t.Context(), f.name("list")).Val())
	assert.Equal(t, "10000", f.get("n"))
}

func TestQueueAfterTheHandlerIsNotLostSilently(t *testing.T) {
	t.Parallel()
	f := shared(t)
	var kept *redisstore.Tx
	_, err := f.apply("a", func(_ context.Context, tx *redisstore.Tx) error {
		kept = tx
		return nil
	})
	require.NoError(t, err)
	assert.Panics(t, func() { kept.Queue("INCR", f.name("n")) })
}

func TestFailedFirstCommandLeavesNoTrace(t *testing.T) {
	t.Parallel()
	f := shared(t)
	for _, r := range []ledger.Ref{{Key: f.key, ID: "a"}, {Key: f.key, Seq: 1}, {Key: f.key, Seq: 2}} {
		apply := func() ([]ledger.Outcome, error) {
			return f.store.Apply(t.Context(), f.scope, []ledger.Ref{r}, func(_ context.Context, tx *redisstore.Tx, _ []int) error {
				tx.Queue("INCR", f.name("text"))
				tx.Queue("INCR", f.name("n"))
				return nil
			})
		}
		require.NoError(t, f.client.Set(t.Context(), f.name("text"), "words", 0).Err())
		_, err := apply()
		require.ErrorContains(t, err, "queued command 1 (INCR): ERR value is not an integer")
		require.NotErrorIs(t, err, ordered.ErrPostponed)

		require.NoError(t, f.client.Del(t.Context(), f.name("text")).Err())
		got, err := apply()
		require.NoError(t, err)
		require.Equal(t, []ledger.Outcome{{State: ledger.Applied}}, got)
	}
	assert.Equal(t, "3", f.get("n"))
}

func TestFailedLaterCommandIsPartial(t *testing.T) {
	t.Parallel()
	f := shared(t)
	for range 2 {
		got, err := f.queue("a", []any{"INCR", f.name("n")}, []any{"LPUSH", f.name("n"), 1}, []any{"INCR", f.name("n")})
		require.NoError(t, err)
		assert.Equal(t, ledger.Partial, got.State)
		assert.Contains(t, got.Note, "queued command 2 (LPUSH): WRONGTYPE")
	}
	assert.Equal(t, "1", f.get("n"))
}

func TestReadsRunAtOnceAndWritesDoNot(t *testing.T) {
	t.Parallel()
	f := shared(t)
	f.count("a", ledger.Applied)
	_, err := f.apply("b", func(ctx context.Context, tx *redisstore.Tx) error {
		tx.Queue("INCR", f.name("n"))
		assert.Equal(t, "1", tx.Read().Get(ctx, f.name("n")).Val())
		assert.Equal(t, redis.Nil, tx.Read().Get(ctx, f.name("missing")).Err())
		assert.ErrorContains(t, tx.Read().LLen(ctx, f.name("n")).Err(), "WRONGTYPE")

		pipe := tx.Read().Pipeline()
		one, many := pipe.Get(ctx, f.name("n")), pipe.MGet(ctx, f.name("n"), f.name("missing"))
		_, err := pipe.Exec(ctx)
		assert.Equal(t, "1", one.Val())
		assert.Equal(t, []any{"1", nil}, many.Val())
		return err
	})
	require.NoError(t, err)

	_, err = f.apply("c", func(ctx context.Context, tx *redisstore.Tx) error {
		tx.Read().Incr(ctx, f.name("n"))
		return nil
	})
	assert.ErrorContains(t, err, "incr is not a read; use Tx.Queue")
	assert.Equal(t, "2", f.get("n"))
}

// A withdrawal that loses a race reads the balance that the winner left.
func TestLoserOfARaceIsADuplicateNotAFailure(t *testing.T) {
	t.Parallel()
	f := shared(t)
	require.NoError(t, f.client.Set(t.Context(), f.name("balance"), 100, 0).Err())
	withdraw := func(ctx context.Context, tx *redisstore.Tx) error {
		return wallet(ctx, tx, &ordered.Delivery{Message: ordered.Message{Key: f.key, Body: []byte("-70")}})
	}
	got, err := f.apply("a", func(ctx context.Context, tx *redisstore.Tx) error {
		_, err := f.apply("a", withdraw)
		require.NoError(t, err)
		return withdraw(ctx, tx)
	})
	require.NoError(t, err)
	assert.Equal(t, ledger.Duplicate, got.State)
	assert.Equal(t, "30", f.get("balance"))
}

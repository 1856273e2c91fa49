package redisstore_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/orderedmq/orderedmq/conformance/brokers"
	"github.com/orderedmq/orderedmq/dedup/redisstore"
	"github.com/orderedmq/orderedmq/ordered"
	"github.com/orderedmq/orderedmq/ordered/ledger"
)

// lossyConn breaks in place of the reply to a request that has a word in it.
type lossyConn struct {
	net.Conn
	word   *atomic.Pointer[string] // used up by the loss
	doomed bool
}

func (c *lossyConn) Write(b []byte) (int, error) {
	if word := c.word.Load(); word != nil && bytes.Contains(b, []byte(*word)) {
		c.doomed = c.word.CompareAndSwap(word, nil)
	}
	return c.Conn.Write(b)
}

func (c *lossyConn) Read(b []byte) (int, error) {
	n, err := c.Conn.Read(b)
	if c.doomed {
		_ = c.Close()
		return 0, io.EOF
	}
	return n, err
}

func lossy(t *testing.T, retries int) (f *fixture, loseReplyTo func(word string)) {
	t.Helper()
	options, err := redis.ParseURL(brokers.URL(t, brokers.Redis))
	require.NoError(t, err)
	var word atomic.Pointer[string]
	options.MaxRetries = retries
	options.Dialer = func(ctx context.Context, network, addr string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(ctx, network, addr)
		if err != nil {
			return nil, err
		}
		return &lossyConn{Conn: conn, word: &word}, nil
	}
	client := redis.NewClient(options)
	t.Cleanup(func() {
		assert.Nil(t, word.Load(), "no reply was lost")
		assert.NoError(t, client.Close())
	})
	f = newFixture(t, client, redisstore.Config{})
	f.count("loads the script", ledger.Applied)
	return f, func(w string) { word.Store(&w) }
}

func TestResendAfterALostReplyAppliesOnce(t *testing.T) {
	t.Parallel()
	f, loseReplyTo := lossy(t, 3)
	for _, r := range []ledger.Ref{{Key: f.key, ID: "a"}, {Key: f.key, Seq: 1}} {
		loseReplyTo("INCR")
		got, err := f.store.Apply(t.Context(), f.scope, []ledger.Ref{r}, func(_ context.Context, tx *redisstore.Tx, _ []int) error {
			tx.Queue("INCR", f.name("n"))
			return nil
		})
		require.NoError(t, err)
		assert.Equal(t, []ledger.Outcome{{State: ledger.Applied}}, got)
	}
	assert.Equal(t, "3", f.get("n"))

	loseReplyTo("holder")
	held, err := f.store.Lease(t.Context(), f.scope, f.key, "holder", patience)
	require.NoError(t, err)
	assert.True(t, held, "the holder took its own lease for another's")
}

func TestLostReplyWithoutAResendIsPostponed(t *testing.T) {
	t.Parallel()
	f, loseReplyTo := lossy(t, -1)
	loseReplyTo("INCR")
	_, err := f.queue("a", []any{"INCR", f.name("n")})
	require.ErrorIs(t, err, ordered.ErrPostponed)
	require.Eventually(t, func() bool { return f.get("n") == "2" }, patience, poll)
	f.count("a", ledger.Duplicate)
}

func TestFailedReadCommitsNothingWhateverTheHandlerSays(t *testing.T) {
	t.Parallel()
	f, loseReplyTo := lossy(t, -1)
	for _, result := range []error{nil, ordered.Discard(errors.New("no such account"))} {
		loseReplyTo(f.name("n"))
		_, err := f.apply("a", func(ctx context.Context, tx *redisstore.Tx) error {
			tx.Queue("SET", f.name("n"), tx.Read().Get(ctx, f.name("n")).Val()+"0")
			return result
		})
		assert.ErrorIs(t, err, ordered.ErrPostponed)
		assert.NotContains(t, err.Error(), "discard")
	}
	assert.Equal(t, "1", f.get("n"))
}

// beforeTrip is a hook that runs before each round trip, and can fail it.
type beforeTrip func(cmds []redis.Cmder) error

func (beforeTrip) DialHook(next redis.DialHook) redis.DialHook { return next }

func (h beforeTrip) ProcessHook(next redis.ProcessHook) redis.ProcessHook {
	return func(ctx context.Context, cmd redis.Cmder) error {
		if err := h([]redis.Cmder{cmd}); err != nil {
			return err
		}
		return next(ctx, cmd)
	}
}

func (h beforeTrip) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return func(ctx context.Context, cmds []redis.Cmder) error {
		if err := h(cmds); err != nil {
			for _, cmd := range cmds {
				cmd.SetErr(err)
			}
			return err
		}
		return next(ctx, cmds)
	}
}

func TestHandlersShareRoundTrips(t *testing.T) {
	t.Parallel()
	const handlers = 500
	f := shared(t)
	var trips atomic.Int64
	var started, finished sync.WaitGroup
	started.Add(handlers)
	f.client.AddHook(beforeTrip(func([]redis.Cmder) error {
		started.Wait()
		trips.Add(1)
		return nil
	}))
	for i := range handlers {
		finished.Go(func() {
			started.Done()
			_, err := f.apply(fmt.Sprint(i), func(ctx context.Context, tx *redisstore.Tx) error {
				tx.Read().Get(ctx, f.name("n"))
				tx.Queue("INCR", f.name("n"))
				return nil
			})
			assert.NoError(t, err)
		})
	}
	finished.Wait()
	assert.Less(t, trips.Load(), int64(handlers), "alone, each takes three")
	assert.Equal(t, fmt.Sprint(handlers), f.get("n"))
}

// stepper runs a call one round trip at a time.
type stepper struct {
	turn chan error    // lets a trip go, or fails it
	idle chan struct{} // the call is before a trip; closed once it has returned
	over bool
}

func newStepper(f *fixture) (*stepper, *redisstore.Store) {
	client := connect(f, brokers.URL(f, brokers.Redis))
	s, store := &stepper{}, open(f, client, redisstore.Config{Prefix: f.prefix})
	client.AddHook(beforeTrip(func([]redis.Cmder) error {
		s.idle <- struct{}{}
		return <-s.turn
	}))
	return s, store
}

func (s *stepper) start(call func()) {
	s.turn, s.idle, s.over = make(chan error), make(chan struct{}), false
	go func() {
		defer close(s.idle)
		call()
	}()
	<-s.idle
}

func (s *stepper) step(fault error) {
	if !s.over {
		s.turn <- fault
		_, more := <-s.idle
		s.over = !more
	}
}

// The queue and the index are changed by separate commands. Checking after each
// of them, in every order, also covers a crash at any point.
func TestQueueIsIndexedInEveryInterleaving(t *testing.T) {
	t.Parallel()
	f, ctx := shared(t), t.Context()
	parker, parkerStore := newStepper(f)
	unparker, unparkerStore := newStepper(f)
	const steps = 6 // enough for every order of four trips and three
	for schedule := range 1 << steps {
		scope := ledger.Scope{Group: "billing", Topic: fmt.Sprint(schedule)}
		check := func() (queue []ledger.Parked) {
			queue, err := f.store.Peek(ctx, scope, f.key, 10, 100)
			require.NoError(t, err)
			keys, _, err := f.store.Keys(ctx, scope, "", 10)
			require.NoError(t, err)
			require.True(t, len(queue) == 0 || len(keys) == 1, "schedule %06b left a queue out of the index", schedule)
			return queue
		}
		require.NoError(t, f.store.Park(ctx, scope, f.key, []ledger.Parked{{ID: "old"}}))
		parker.start(func() { assert.NoError(t, parkerStore.Park(ctx, scope, f.key, []ledger.Parked{{ID: "new"}})) })
		unparker.start(func() { assert.NoError(t, unparkerStore.Unpark(ctx, scope, f.key, []string{"old"})) })
		for i := 0; !parker.over || !unparker.over; i++ {
			next := i % 2
			if i < steps {
				next = schedule >> i & 1
			}
			[]*stepper{parker, unparker}[next].step(nil)
			check()
		}
		require.Equal(t, []ledger.Parked{{ID: "new", Data: []byte{}}}, check())
	}
}

func TestRepeatAfterACrashCorrectsTheGroupsUsage(t *testing.T) {
	t.Parallel()
	client := connect(t, brokers.URL(t, brokers.Redis))
	f, ctx := newFixture(t, client, redisstore.Config{ParkedBytes: 10}), t.Context()
	crasher, store := newStepper(f)
	ms := []ledger.Parked{{ID: "a", Data: make([]byte, 10)}}
	crash := func(after int, call func()) {
		crasher.start(call)
		for range after {
			crasher.step(nil)
		}
		for !crasher.over {
			crasher.step(io.EOF)
		}
	}
	for after := range 4 {
		crash(after, func() { _ = store.Park(ctx, f.scope, f.key, ms) })
		require.NoError(t, f.store.Park(ctx, f.scope, f.key, ms))
		require.ErrorIs(t, f.store.Park(ctx, f.scope, "other", ms), ledger.ErrFull)
		crash(after, func() { _ = store.Unpark(ctx, f.scope, f.key, []string{"a"}) })
		require.NoError(t, f.store.Unpark(ctx, f.scope, f.key, []string{"a"}))
	}
}

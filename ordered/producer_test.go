package ordered_test

import (
	"context"
	"fmt"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/orderedmq/orderedmq/backend"
	"github.com/orderedmq/orderedmq/ordered"
)

func requireFailed(t require.TestingT, err, outcome error, wantIDs string) {
	var failure *ordered.SendError
	require.ErrorAs(t, err, &failure)
	require.ErrorIs(t, err, outcome)
	require.Equal(t, wantIDs, ids(failure.Messages))
}

func within(f *fixture, d time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(f.ctx, d)
	f.Cleanup(cancel)
	return ctx
}

// slowly stores each batch after a second, and notes its ids.
func slowly(f *fixture) func(context.Context, *backend.Batch, func()) {
	return func(_ context.Context, b *backend.Batch, store func()) {
		time.Sleep(time.Second)
		f.note("[" + ids(b.Messages) + "]")
		store()
	}
}

func refusing(id string) func(context.Context, *backend.Batch, func()) {
	return func(_ context.Context, b *backend.Batch, store func()) {
		if slices.ContainsFunc(b.Messages, func(m ordered.Message) bool { return m.ID == id }) {
			b.Err = fmt.Errorf("%w: too large", backend.ErrRefused)
		} else {
			store()
		}
	}
}

func TestMessagesArriveAsSent(t *testing.T) {
	withFaults(t, func(f *fixture, faults *faults) {
		faults.append = slowly(f)
		m := ordered.Message{Key: "k", Tag: "paid", Seq: 7, Headers: map[string]string{"h": "v"}, Body: []byte("body")}
		p := f.producer(ordered.ProducerConfig{})
		sent := time.Now()
		require.NoError(f, p.SendAsync(f.ctx, m, m))
		clear(m.Body)
		clear(m.Headers)
		require.NoError(f, p.Flush(f.ctx))

		got := f.read(f.topic)
		require.Len(f, got, 2)
		assert.Len(f, got[0].ID, 32)
		assert.NotEqual(f, got[0].ID, got[1].ID)
		assert.True(f, sent.Equal(got[0].Time))
		assert.Equal(f, ordered.Message{
			Key: "k", ID: got[0].ID, Tag: "paid", Seq: 7, Headers: map[string]string{"h": "v"}, Body: []byte("body"), Time: got[0].Time,
		}, got[0])
	})
}

func TestWhatArrivesDuringARequestFormsTheNext(t *testing.T) {
	withFaults(t, func(f *fixture, faults *faults) {
		faults.append = slowly(f)
		p, start := f.producer(ordered.ProducerConfig{}), time.Now()
		for _, m := range messages("a1 a2 b1 a3") {
			require.NoError(f, p.SendAsync(f.ctx, m))
			synctest.Wait()
		}
		require.NoError(f, p.Flush(f.ctx))
		assert.Equal(f, "[a1] [a2 b1 a3]", f.noted(""))
		assert.Equal(f, 2*time.Second, time.Since(start), "no timer")
		assert.Equal(f, ordered.ProducerStats{Sent: 4, Batches: 2}, p.Stats())
	})
}

func TestInvalidMessageSendsNothing(t *testing.T) {
	bubble(t, exactCommits, func(f *fixture) {
		p := f.producer(ordered.ProducerConfig{})
		for want, bad := range map[string]ordered.Message{
			"the key is empty": {ID: "x"},
			"reserved":         {ID: "x", Key: "k", Headers: map[string]string{"ordmq-id": "1"}},
			"1048576":          {ID: "x", Key: "k", Body: make([]byte, 1<<20)},
		} {
			err := p.Send(f.ctx, messages("a1")[0], bad)
			requireFailed(f, err, ordered.ErrNotSent, "a1 x")
			assert.ErrorContains(f, err, "message 2")
			assert.ErrorContains(f, err, want)
		}
		assert.Empty(f, f.read(f.topic))
	})
}

func TestRetriesKeepOrderAndIDs(t *testing.T) {
	withFaults(t, func(f *fixture, faults *faults) {
		attempts := 0
		faults.append = func(_ context.Context, b *backend.Batch, store func()) {
			store()
			if attempts++; attempts == 1 {
				b.Err = errBoom
			}
		}
		f.sendMessages(ordered.Message{Key: "k"}, ordered.Message{Key: "k"})
		got := f.read(f.topic)
		require.Len(f, got, 4)
		assert.Equal(f, ids(got[:2]), ids(got[2:]))
	})
}

func TestCancelWithdrawsOnlyWhatHasNotLeft(t *testing.T) {
	withFaults(t, func(f *fixture, faults *faults) {
		faults.append = slowly(f)
		p := f.producer(ordered.ProducerConfig{})
		err := p.Send(within(f, time.Millisecond), messages("a1")...)
		requireFailed(f, err, ordered.ErrUnknown, "a1")
		assert.NotErrorIs(f, err, ordered.ErrNotSent)
		assert.ErrorIs(f, err, context.DeadlineExceeded)
		requireFailed(f, p.Send(within(f, time.Millisecond), messages("a2")...), ordered.ErrNotSent, "a2")
		require.NoError(f, p.Send(f.ctx, messages("a3")...))
		assert.Equal(f, "a1 a3", ids(f.read(f.topic)))
	})
}

func TestOnceUnknownAlwaysUnknown(t *testing.T) {
	withFaults(t, func(f *fixture, faults *faults) {
		outcomes := []error{errBoom, backend.ErrNotSent, backend.ErrRefused}
		faults.append = func(_ context.Context, b *backend.Batch, _ func()) { b.Err, outcomes = outcomes[0], outcomes[1:] }
		requireFailed(f, f.producer(ordered.ProducerConfig{}).Send(f.ctx, messages("a1")...), ordered.ErrUnknown, "a1")
	})
}

func TestTimeoutNamesTheOutage(t *testing.T) {
	withFaults(t, func(f *fixture, faults *faults) {
		faults.append = func(_ context.Context, b *backend.Batch, _ func()) {
			b.Err = fmt.Errorf("%w: %w", backend.ErrNotSent, backend.ErrUnreachable)
		}
		err := f.producer(ordered.ProducerConfig{}).Send(within(f, time.Minute), messages("a1")...)
		requireFailed(f, err, ordered.ErrNotSent, "a1")
		assert.ErrorIs(f, err, ordered.ErrUnreachable)
		assert.Contains(f, f.logged(), "send failed; retrying")
	})
}

func TestRefusalFailsOnlyItsKey(t *testing.T) {
	withFaults(t, func(f *fixture, faults *faults) {
		faults.append = refusing("a2")
		p := f.producer(ordered.ProducerConfig{})
		err := p.Send(f.ctx, messages("a1 b1 a2 b2 a3 b3")...)
		requireFailed(f, err, ordered.ErrNotSent, "a2 a3")
		assert.ErrorIs(f, err, ordered.ErrRefused)
		require.NoError(f, p.Send(f.ctx, messages("a4")...), "the caller knows, so the key is not paused")
		assert.Equal(f, "a1 b1 b2 b3 a4", ids(f.read(f.topic)))
	})
}

func TestAsyncRefusalPausesTheKey(t *testing.T) {
	withFaults(t, func(f *fixture, faults *faults) {
		faults.append = refusing("a1")
		p := f.producer(ordered.ProducerConfig{})
		require.NoError(f, p.SendAsync(f.ctx, messages("a1 b1 a2")...))
		requireFailed(f, p.Flush(f.ctx), ordered.ErrNotSent, "a1 a2")
		require.NoError(f, p.Flush(f.ctx), "a failure is reported once")
		assert.ErrorContains(f, p.Send(f.ctx, messages("a3")...), "paused until Resume")
		p.Resume("a")
		require.NoError(f, p.Send(f.ctx, messages("a4")...))
		assert.Equal(f, "b1 a4", ids(f.read(f.topic)))
	})
}

func TestOnErrorGetsAsyncFailures(t *testing.T) {
	withFaults(t, func(f *fixture, faults *faults) {
		faults.append = refusing("a1")
		p := f.producer(ordered.ProducerConfig{OnError: func(e *ordered.SendError) { f.note(ids(e.Messages)) }})
		require.NoError(f, p.SendAsync(f.ctx, messages("a1 b1")...))
		synctest.Wait()
		assert.Equal(f, "a1", f.noted(""))
		assert.NoError(f, p.Flush(f.ctx))
	})
}

func TestUncollectedFailuresAreBounded(t *testing.T) {
	withFaults(t, func(f *fixture, faults *faults) {
		faults.append = func(_ context.Context, b *backend.Batch, _ func()) { b.Err = backend.ErrRefused }
		p := f.producer(ordered.ProducerConfig{Buffer: 2})
		require.NoError(f, p.SendAsync(f.ctx, messages("a1 b1")...))
		synctest.Wait()
		assert.ErrorContains(f, p.SendAsync(f.ctx, messages("c1")...), "collect them with Flush")
		requireFailed(f, p.Close(f.ctx), ordered.ErrNotSent, "a1 b1")
	})
}

func TestFullBufferBlocks(t *testing.T) {
	withFaults(t, func(f *fixture, faults *faults) {
		faults.append = slowly(f)
		p := f.producer(ordered.ProducerConfig{Buffer: 2})
		requireFailed(f, p.SendAsync(within(f, time.Millisecond), messages("a1 a2 a3")...), ordered.ErrNotSent, "a3")
		require.NoError(f, p.Send(f.ctx, messages("a3 a4 a5 a6 a7")...), "a call may be larger than the buffer")
		assert.Equal(f, series("a", 1, 7), ids(f.read(f.topic)))
	})
}

func TestCloseSendsWhatIsLeft(t *testing.T) {
	withFaults(t, func(f *fixture, faults *faults) {
		faults.append = slowly(f)
		p := f.producer(ordered.ProducerConfig{})
		require.NoError(f, p.SendAsync(f.ctx, messages("a1 a2")...))
		require.NoError(f, p.Close(f.ctx))
		assert.Equal(f, "a1 a2", ids(f.read(f.topic)))
		assert.ErrorIs(f, p.Send(f.ctx, messages("a3")...), ordered.ErrClosed)
	})
}

func TestCloseGivesUpOnASilentBroker(t *testing.T) {
	withFaults(t, func(f *fixture, faults *faults) {
		faults.append = func(ctx context.Context, b *backend.Batch, _ func()) {
			<-ctx.Done()
			b.Err = ctx.Err()
		}
		p, start := f.producer(ordered.ProducerConfig{}), time.Now()
		require.NoError(f, p.SendAsync(f.ctx, messages("a1")...))
		requireFailed(f, p.Close(context.Background()), ordered.ErrUnknown, "a1")
		assert.Equal(f, 15*time.Second, time.Since(start))
	})
}

func TestHooksSurroundSendsAndCalls(t *testing.T) {
	bubble(t, exactCommits, func(f *fixture) {
		type traceKey struct{}
		var ended atomic.Int32
		done := func(error) { ended.Add(1) }
		f.client = f.open(ordered.Config{URL: "mem://" + f.Name(), Hooks: ordered.Hooks{
			Send: func(_ context.Context, topic string, msgs []*ordered.Message) func(error) {
				msgs[0].Headers["trace"] = topic
				return done
			},
			Handle: func(ctx context.Context, group string, ds []*ordered.Delivery) (context.Context, func(error)) {
				return context.WithValue(ctx, traceKey{}, group+"/"+ds[0].Headers["trace"]), done
			},
		}})
		defer func() { require.NoError(f, f.client.DeleteTopic(f.ctx, f.topic)) }()
		own := map[string]string{}
		f.sendMessages(ordered.Message{Key: "k", Headers: own})
		require.NoError(f, f.consume(ordered.ConsumerConfig{}, ordered.HandlerFunc(func(ctx context.Context, _ *ordered.Delivery) error {
			f.note(fmt.Sprint(ctx.Value(traceKey{})))
			return nil
		})).stop())
		assert.Equal(f, "billing/orders", f.noted(""))
		assert.Empty(f, own)
		assert.EqualValues(f, 2, ended.Load())
	})
}

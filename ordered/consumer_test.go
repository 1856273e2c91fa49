package ordered_test

import (
	"context"
	"fmt"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/orderedmq/orderedmq/backend"
	"github.com/orderedmq/orderedmq/ordered"
)

func taking(d time.Duration) ordered.HandlerFunc {
	return func(context.Context, *ordered.Delivery) error {
		time.Sleep(d)
		return nil
	}
}

func TestKeysRunInParallelUpToConcurrency(t *testing.T) {
	bubble(t, exactCommits, func(f *fixture) {
		f.send("a1 a2 a3 b1 b2 c1 d1")
		c := f.consume(ordered.ConsumerConfig{Concurrency: 3}, f.handler(taking(time.Second)))
		assert.Equal(f, 3, c.Stats().InFlight)
		assert.Equal(f, []ordered.BusyKey{{Key: "a", Buffered: 3}, {Key: "b", Buffered: 2}}, c.Busiest(2))
		pass(3 * time.Second)
		assert.Equal(f, "a1 a2 a3", f.noted("a"))
		assert.EqualValues(f, 7, c.Stats().Applied)
		pass(time.Second)
		assert.True(f, f.drained(), "progress is committed while running")
	})
}

func TestPartitionOrderIsGlobalWithOnePartition(t *testing.T) {
	bubble(t, exactCommits, func(f *fixture) {
		f.send("a1 b1 c1 a2")
		f.consume(ordered.ConsumerConfig{Order: ordered.OrderPartition}, f.handler(func(_ context.Context, d *ordered.Delivery) error {
			if d.ID == "b1" && d.Attempt < 3 {
				return errBoom
			}
			return nil
		}))
		pass(time.Second)
		assert.Equal(f, "a1 b1 c1 a2", f.noted(""))
	})
}

func TestFailureHoldsOnlyItsKey(t *testing.T) {
	for name, fail := range map[string]func() error{
		"boom":        func() error { return errBoom },
		"panic: boom": func() error { panic("boom") },
		"Goexit":      func() error { runtime.Goexit(); return nil },
	} {
		bubble(t, exactCommits, func(f *fixture) {
			f.send("a1 a2 b1 b2")
			c := f.consume(ordered.ConsumerConfig{Concurrency: 1}, f.handler(func(_ context.Context, d *ordered.Delivery) error {
				if d.ID == "a1" && d.Attempt <= 3 {
					return fail()
				}
				return nil
			}))
			pass(699 * time.Millisecond)
			assert.Equal(f, "b1 b2", f.noted(""))
			stuck := c.Stuck()
			require.Len(f, stuck, 1)
			assert.Contains(f, stuck[0].Error, name)
			assert.Equal(f, ordered.StuckKey{Key: "a", ID: "a1", Error: stuck[0].Error, Since: stuck[0].Since, Attempts: 3, Backlog: 2}, stuck[0])
			assert.Contains(f, f.logged(), "key=a id=a1 partition=0 attempt=3")
			pass(150 * time.Millisecond)
			assert.Equal(f, "b1 b2 a1 a2", f.noted(""))
			assert.Equal(f, ordered.Counts{Applied: 4, Failures: 3}, c.Stats().Counts)
		})
	}
}

func TestRetryAfterSuspendsTheKey(t *testing.T) {
	bubble(t, exactCommits, func(f *fixture) {
		f.send("a1")
		c := f.consume(ordered.ConsumerConfig{}, failing("a1", ordered.RetryAfter(time.Minute, errBoom)))
		pass(time.Minute - 1)
		assert.EqualValues(f, 1, c.Stats().Failures)
		pass(1)
		assert.EqualValues(f, 2, c.Stats().Failures)
	})
}

func TestPermanentWaitsForAnOperator(t *testing.T) {
	bubble(t, exactCommits, func(f *fixture) {
		f.send("a1 a2")
		c := f.consume(ordered.ConsumerConfig{}, f.handler(failing("a1", ordered.Permanent(errBoom))))
		pass(10 * time.Minute)
		assert.True(f, c.Stuck()[0].Held)
		require.NoError(f, c.Retry("a"))
		pass(0)
		assert.Equal(f, ordered.Counts{Failures: 2}, c.Stats().Counts)

		assert.ErrorIs(f, c.Skip(f.ctx, "a", "a2"), ordered.ErrNotStuck)
		require.NoError(f, c.Skip(f.ctx, "a", "a1"))
		pass(0)
		assert.Equal(f, ordered.Counts{Applied: 1, Skipped: 1, Failures: 2}, c.Stats().Counts)
		assert.Contains(f, f.logged(), `"message skipped by an operator" topic=orders group=billing key=a id=a1`)
		assert.ErrorIs(f, c.Retry("a"), ordered.ErrNotStuck)
	})
}

func TestDiscardLetsTheKeyGoOn(t *testing.T) {
	bubble(t, exactCommits, func(f *fixture) {
		f.send("a1 a2")
		c := f.consume(ordered.ConsumerConfig{}, f.handler(failing("a1", fmt.Errorf("wrapped: %w", ordered.Discard(errBoom)))))
		assert.Equal(f, "a2", f.noted(""))
		assert.Equal(f, ordered.Counts{Applied: 1, Discarded: 1}, c.Stats().Counts)
		assert.Contains(f, f.logged(), "boom")
	})
}

func TestTimedOutCallKeepsItsKeyUntilItReturns(t *testing.T) {
	bubble(t, exactCommits, func(f *fixture) {
		f.send("a1")
		c := f.consume(ordered.ConsumerConfig{HandlerTimeout: time.Second}, f.handler(func(ctx context.Context, d *ordered.Delivery) error {
			if d.Attempt == 1 {
				<-ctx.Done()
				time.Sleep(time.Minute)
			}
			return ctx.Err()
		}))
		pass(time.Minute)
		assert.Empty(f, f.noted(""))
		assert.Contains(f, f.logged(), `"handler has not returned" topic=orders group=billing key=a id=a1`)
		assert.Equal(f, "a1", c.Stuck()[0].ID)
		pass(2 * time.Second)
		assert.Equal(f, "a1", f.noted(""))
	})
}

func TestTagFilter(t *testing.T) {
	bubble(t, offsetCommits, func(f *fixture) {
		msgs := messages("a1 a2 a3 a4")
		msgs[0].Tag, msgs[1].Tag, msgs[2].Tag = "TagA", "TagB", "TagC"
		f.sendMessages(msgs...)
		c := f.consume(ordered.ConsumerConfig{Tags: "TagA || TagC"}, f.handler(nil))
		require.NoError(f, c.stop())
		assert.Equal(f, "a1 a3", f.noted(""))
		assert.Equal(f, ordered.Counts{Applied: 2, Filtered: 2}, c.Stats().Counts)
		assert.True(f, f.drained())
	})
}

func TestBatchIsolatesTheMessageThatFails(t *testing.T) {
	bubble(t, exactCommits, func(f *fixture) {
		f.send(series("a", 1, 7))
		f.consume(ordered.ConsumerConfig{}, ordered.Batch(3, func(_ context.Context, ds []*ordered.Delivery) error {
			var call strings.Builder
			for _, d := range ds {
				call.WriteString(d.ID)
			}
			if f.note(call.String()); strings.Contains(call.String(), "a2") {
				return ordered.Discard(errBoom)
			}
			return nil
		}))
		pass(0)
		assert.Equal(f, "a1a2a3 a1 a2 a3 a4a5a6 a7", f.noted(""))
	})
}

func TestWindowIsBoundedAndStarvesNoPartition(t *testing.T) {
	for _, cfg := range []ordered.ConsumerConfig{{Window: 80}, {WindowBytes: 80 * 6}} {
		bubble(t, exactCommits, func(f *fixture) {
			f.topic.Partitions, f.topic.PartitionFunc = 2, func(key string, _ int) int { return int(key[0] - 'a') }
			f.send(series("a", 1000, 2000))
			c := f.consume(cfg, f.handler(failing("a1000", errBoom)))
			f.send(series("b", 1, 500))
			pass(time.Second)
			assert.Equal(f, series("b", 1, 500), f.noted(""))
			assert.InDelta(f, 100, c.Stats().Buffered, 20)
		})
	}
}

func TestPauseAndReady(t *testing.T) {
	bubble(t, exactCommits, func(f *fixture) {
		c, standby := f.consume(ordered.ConsumerConfig{}, f.handler(nil)), f.consume(ordered.ConsumerConfig{}, f.handler(nil))
		assert.Empty(f, standby.Stats().Partitions)
		assert.True(f, standby.Ready())
		assert.ErrorContains(f, c.Consume(f.ctx, f.handler(nil)), "already running")
		c.Pause()
		f.send("a1")
		pass(time.Minute)
		assert.Empty(f, f.noted(""))
		assert.Equal(f, time.Minute, c.Stats().Oldest)
		c.Resume()
		pass(0)
		assert.Equal(f, "a1", f.noted(""))
		require.NoError(f, c.stop())
		assert.False(f, c.Ready())
	})
}

func TestLostLeaseCancelsCallsAndKeepsTheKeyLocked(t *testing.T) {
	withFaults(t, func(f *fixture, faults *faults) {
		var lease atomic.Pointer[backend.Lease]
		faults.claim = func(c *backend.Claim) { lease.Store(c.Lease) }
		f.send("a1 a2")
		calls := 0
		f.consume(ordered.ConsumerConfig{}, f.handler(func(ctx context.Context, d *ordered.Delivery) error {
			f.note(fmt.Sprint("attempt", d.Attempt))
			switch calls++; calls {
			case 1:
				return errBoom
			case 2:
				<-ctx.Done()
				time.Sleep(time.Minute)
			}
			return ctx.Err()
		}))
		pass(time.Second)
		lease.Load().Lose()
		pass(time.Minute - 1)
		assert.Equal(f, "attempt1 attempt2", f.noted(""), "the new claim waits for the old call")
		pass(1)
		assert.Equal(f, "attempt1 attempt2 attempt2 a1 attempt1 a2", f.noted(""), "cancellation is no attempt")
	})
}

func TestConsumeRidesOutWhatHealsAndReturnsWhatDoesNot(t *testing.T) {
	withFaults(t, func(f *fixture, faults *faults) {
		healed := time.Now().Add(time.Minute)
		faults.join = func() error {
			if time.Now().Before(healed) {
				return backend.ErrUnreachable
			}
			return nil
		}
		faults.claim = func(c *backend.Claim) {
			c.Cursor = editedCursor{c.Cursor, func(r *backend.Record) error {
				if r.ID == "a2" {
					return backend.ErrMessagesLost
				}
				return nil
			}}
		}
		f.send("a1")
		c := f.consume(ordered.ConsumerConfig{}, f.handler(nil))
		assert.False(f, c.Ready())
		pass(time.Minute + time.Second)
		assert.Equal(f, "a1", f.noted(""))
		f.send("a2")
		assert.ErrorIs(f, c.result(), ordered.ErrMessagesLost)
	})
}

func TestWrappedBindingEndsConsume(t *testing.T) {
	bubble(t, exactCommits, func(f *fixture) {
		f.send("a1")
		inner := ordered.Batch(2, func(context.Context, []*ordered.Delivery) error { return nil })
		c := f.consume(ordered.ConsumerConfig{MaxAttempts: 1}, ordered.HandlerFunc(inner.Handle))
		assert.ErrorContains(f, c.result(), "was wrapped")
		assert.False(f, f.drained())
	})
}

// Equal ids stand in for the empty ids of another client's messages on RabbitMQ.
func TestLateSkipSparesTheNextMessage(t *testing.T) {
	bubble(t, exactCommits, func(f *fixture) {
		f.sendMessages(ordered.Message{Key: "a", ID: "same", Tag: "first"}, ordered.Message{Key: "a", ID: "same", Tag: "second"})
		c := f.consume(ordered.ConsumerConfig{}, ordered.HandlerFunc(func(_ context.Context, d *ordered.Delivery) error {
			if d.Tag == "first" && d.Attempt == 1 {
				return errBoom
			}
			time.Sleep(time.Second)
			f.note(d.Tag)
			return nil
		}))
		pass(500 * time.Millisecond)
		assert.ErrorIs(f, c.Skip(f.ctx, "a", ""), ordered.ErrNotStuck)
		pass(5 * time.Second)
		assert.Equal(f, "first second", f.noted(""))
	})
}

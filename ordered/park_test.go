package ordered_test

import (
	"context"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/orderedmq/orderedmq/dedup"
	"github.com/orderedmq/orderedmq/dedup/memstore"
	"github.com/orderedmq/orderedmq/ordered"
	"github.com/orderedmq/orderedmq/ordered/ledger"
)

// once lists, under its key, the id of each message for which try returns nil.
func once(store *memstore.Store, try ordered.HandlerFunc) ordered.Handler {
	return dedup.Once(store, func(ctx context.Context, tx *memstore.Tx, d *ordered.Delivery) error {
		if tx.Append(d.Key, d.ID); try == nil {
			return nil
		}
		return try(ctx, d)
	})
}

func effects(store *memstore.Store, key string) string { return strings.Join(store.List(key), " ") }

func parkedIn(store *memstore.Store) ordered.Parked {
	return ordered.Parked{Ledger: store, Group: "billing", Topic: "orders"}
}

func (f *fixture) parkedKeys(store *memstore.Store) []ordered.StuckKey {
	keys, err := parkedIn(store).Keys(f.ctx)
	require.NoError(f, err)
	return keys
}

var parking = ordered.ConsumerConfig{Parking: ordered.ParkingOn, Window: 100}

func TestFailingKeyIsParkedAndDrainsAfterARestart(t *testing.T) {
	bubble(t, offsetCommits, func(f *fixture) {
		store := memstore.New(memstore.Config{})
		f.send(series("a", 1, 1000), "b1 a1 a2")
		c := f.consume(parking, once(store, failing("a1", errBoom)))
		assert.Equal(f, "b1", effects(store, "b"), "a key that crowds the window is parked at once")
		pass(2 * time.Second)
		assert.True(f, f.drained())
		stats := c.Stats()
		assert.Zero(f, stats.Buffered)
		assert.EqualValues(f, 1000, stats.ParkedMessages)
		stuck := c.Stuck()
		require.Len(f, stuck, 1)
		assert.Equal(f, ordered.StuckKey{Key: "a", ID: "a1", Error: "boom", Since: stuck[0].Since, Attempts: 5, Backlog: 1000, Parked: true}, stuck[0])
		require.NoError(f, c.stop())

		f.send("a1001")
		f.consume(parking, once(store, func(_ context.Context, d *ordered.Delivery) error {
			if d.Attempt > 1 {
				f.note(fmt.Sprint(d.ID, "#", d.Attempt))
			}
			return nil
		}))
		pass(0)
		assert.Equal(f, series("a", 1, 1001), effects(store, "a"))
		assert.Equal(f, "a1#6", f.noted(""), "the attempt count is parked too")
		assert.Empty(f, f.parkedKeys(store))
	})
}

func TestStoreThatIsNotDurableParksNothingUnasked(t *testing.T) {
	bubble(t, exactCommits, func(f *fixture) {
		store := memstore.New(memstore.Config{})
		f.send("a1 a2")
		f.consume(ordered.ConsumerConfig{}, once(store, failing("a1", errBoom)))
		pass(time.Minute)
		assert.Empty(f, f.parkedKeys(store))
		assert.ErrorContains(f, f.consume(ordered.ConsumerConfig{Sequenced: true}, once(store, nil)).result(), "durable")
		assert.ErrorContains(f, f.consume(ordered.ConsumerConfig{Sequenced: true}, f.handler(nil)).result(), "need a store")
	})
}

func TestSlowKeyThatCrowdsTheWindowIsParked(t *testing.T) {
	bubble(t, exactCommits, func(f *fixture) {
		store := memstore.New(memstore.Config{})
		f.send(series("a", 1, 300), "b1")
		f.consume(parking, once(store, slowKeyA))
		pass(2 * time.Second)
		assert.Equal(f, "b1", effects(store, "b"))
		pass(5 * time.Minute)
		assert.Equal(f, series("a", 1, 300), effects(store, "a"))
	})
}

func TestOutageAndFullStorePushBack(t *testing.T) {
	for keys, cfg := range map[int]memstore.Config{50: {}, 1: {ParkedBytes: 1}} {
		bubble(t, exactCommits, func(f *fixture) {
			store := memstore.New(cfg)
			for i := range 1000 {
				f.sendMessages(ordered.Message{Key: fmt.Sprint(i % keys)})
			}
			var healed atomic.Bool
			c := f.consume(parking, once(store, func(context.Context, *ordered.Delivery) error {
				if healed.Load() {
					return nil
				}
				return errBoom
			}))
			pass(time.Minute)
			assert.LessOrEqual(f, c.Stats().Parked, uint64(150))
			assert.Greater(f, c.Stuck()[0].Attempts, 8, "the backoff goes on")
			healed.Store(true)
			pass(time.Minute)
			assert.EqualValues(f, 1000, c.Stats().Applied)
			assert.True(f, f.drained())
		})
	}
}

func TestManyPoisonKeysAmongHealthyOnesAreParked(t *testing.T) {
	bubble(t, exactCommits, func(f *fixture) {
		store := memstore.New(memstore.Config{})
		for i := range 3000 {
			f.sendMessages(ordered.Message{Key: fmt.Sprint(i % 300)})
		}
		c := f.consume(parking, once(store, func(_ context.Context, d *ordered.Delivery) error {
			if strings.HasSuffix(d.Key, "7") {
				return errBoom
			}
			return nil
		}))
		pass(time.Minute)
		assert.EqualValues(f, 2700, c.Stats().Applied)
		assert.Len(f, f.parkedKeys(store), 30)
	})
}

func TestDrainParksWhatHoldsItUp(t *testing.T) {
	bubble(t, offsetCommits, func(f *fixture) {
		store := memstore.New(memstore.Config{})
		f.send(series("a", 1, 50), "b1")
		start := time.Now()
		require.NoError(f, f.consume(parking, once(store, slowKeyA)).stop())
		assert.LessOrEqual(f, time.Since(start), 2*time.Second)
		assert.True(f, f.drained())
		f.consume(parking, once(store, nil))
		assert.Equal(f, series("a", 1, 50), effects(store, "a"))
	})
}

func TestOperatorWorksThroughTheStore(t *testing.T) {
	bubble(t, exactCommits, func(f *fixture) {
		store := memstore.New(memstore.Config{})
		f.send("a1 a2")
		cfg := parking
		cfg.DeadLetter = deadLetters
		c := f.consume(cfg, once(store, failing("a1", ordered.Permanent(errBoom))))
		pass(5 * time.Second)
		keys := f.parkedKeys(store)
		require.Len(f, keys, 1)
		assert.Equal(f, ordered.StuckKey{
			Key: "a", ID: "a1", Error: "permanent: boom", Since: keys[0].Since, Attempts: 1, Backlog: 2, Held: true, Parked: true,
		}, keys[0])
		msgs, err := parkedIn(store).Messages(f.ctx, "a", 9)
		require.NoError(f, err)
		assert.Equal(f, "a1 a2", ids(msgs))

		require.NoError(f, parkedIn(store).Retry(f.ctx, "a"))
		pass(5 * time.Second)
		assert.EqualValues(f, 2, c.Stats().Failures)

		assert.ErrorIs(f, parkedIn(store).Skip(f.ctx, "a", "a2"), ordered.ErrNotStuck)
		require.NoError(f, parkedIn(store).Skip(f.ctx, "a", "a1"))
		pass(time.Second)
		assert.Equal(f, "a2", effects(store, "a"))
		assert.Equal(f, "a1", ids(f.read(deadLetters)))
		assert.ErrorIs(f, parkedIn(store).Retry(f.ctx, "a"), ordered.ErrNotStuck)
	})
}

func TestPartitionOrderRefusesParkedKeys(t *testing.T) {
	bubble(t, exactCommits, func(f *fixture) {
		store := memstore.New(memstore.Config{})
		f.send("a1")
		c := f.consume(parking, once(store, failing("a1", errBoom)))
		pass(time.Second)
		require.NoError(f, c.stop())
		assert.ErrorContains(f, f.consume(ordered.ConsumerConfig{Order: ordered.OrderPartition}, once(store, nil)).result(), "keys are parked")
	})
}

func TestMarkersOutlastOutagesAndThenExpire(t *testing.T) {
	bubble(t, exactCommits, func(f *fixture) {
		store := memstore.New(memstore.Config{Retention: time.Minute})
		f.send("a1")
		c := f.consume(ordered.ConsumerConfig{}, once(store, nil))
		c.Pause()
		f.send("a1")
		pass(10 * time.Minute)
		c.Resume()
		pass(0)
		assert.Equal(f, "a1", effects(store, "a"), "a resend that waited in the broker is recognised")
		pass(2 * time.Minute)
		f.send("a1")
		pass(0)
		assert.Equal(f, "a1 a1", effects(store, "a"), "one after the retention is not")
	})
}

func TestKeyThatFailsAfterParkingIsNoted(t *testing.T) {
	bubble(t, exactCommits, func(f *fixture) {
		store := memstore.New(memstore.Config{})
		f.send(series("a", 1, 300))
		c := f.consume(parking, once(store, func(_ context.Context, d *ordered.Delivery) error {
			if d.ID != "a1" {
				return nil
			}
			time.Sleep(3 * time.Second)
			return ordered.Permanent(errBoom)
		}))
		pass(time.Minute)
		require.True(f, c.Stuck()[0].Held)
		assert.NotEmpty(f, f.parkedKeys(store)[0].Error)
		assert.NoError(f, parkedIn(store).Skip(f.ctx, "a", "a1"))
	})
}

type parkFailsOnce struct {
	*memstore.Store
	failed atomic.Bool
}

func (s *parkFailsOnce) Park(ctx context.Context, sc ledger.Scope, key string, ms []ledger.Parked) error {
	if !s.failed.Swap(true) {
		return errBoom
	}
	return s.Store.Park(ctx, sc, key, ms)
}

func TestKeyIsNotedAfterAFailedPark(t *testing.T) {
	bubble(t, exactCommits, func(f *fixture) {
		store := memstore.New(memstore.Config{})
		f.send("a1")
		f.consume(parking, ordered.Bind(&parkFailsOnce{Store: store}, 1,
			func(context.Context, ledger.Scope, []*ordered.Delivery) ([]ledger.Outcome, error) {
				return nil, ordered.Permanent(errBoom)
			}))
		pass(time.Minute)
		assert.NotEmpty(f, f.parkedKeys(store)[0].Error)
		assert.NoError(f, parkedIn(store).Skip(f.ctx, "a", "a1"))
	})
}

func TestManyParkedKeysDoNotBlockAfterARestart(t *testing.T) {
	for _, restart := range []bool{false, true} {
		bubble(t, exactCommits, func(f *fixture) {
			store := memstore.New(memstore.Config{})
			h := once(store, func(_ context.Context, d *ordered.Delivery) error {
				if strings.HasPrefix(d.Key, "bad") {
					return errBoom
				}
				return nil
			})
			c := f.consume(parking, h)
			for i := range 9 {
				f.sendMessages(ordered.Message{Key: fmt.Sprint("bad", i)})
				pass(2 * time.Second)
			}
			for i := range 50 {
				f.sendMessages(ordered.Message{Key: fmt.Sprint("good", i)})
			}
			pass(time.Second)
			require.Len(f, f.parkedKeys(store), 9)
			if restart {
				require.NoError(f, c.stop())
				f.consume(parking, h)
			}
			for range 200 {
				f.sendMessages(ordered.Message{Key: "bad0"})
			}
			f.send("z1")
			pass(10 * time.Minute)
			assert.Equal(f, "z1", effects(store, "z"), "restart=%v", restart)
		})
	}
}

type durable struct{ *memstore.Store }

func (durable) Traits() ledger.Traits { return ledger.Traits{Durable: true, Retention: time.Hour} }

func TestNextConsumeMayHaveNoStore(t *testing.T) {
	bubble(t, exactCommits, func(f *fixture) {
		store := memstore.New(memstore.Config{})
		f.send("a1")
		c := f.consume(ordered.ConsumerConfig{}, ordered.Bind(durable{store}, 1,
			func(context.Context, ledger.Scope, []*ordered.Delivery) ([]ledger.Outcome, error) {
				return nil, errBoom
			}))
		pass(2 * time.Second)
		require.NoError(f, c.stop())
		require.Len(f, f.parkedKeys(store), 1, "a durable store parks by default")
		f.send("a2")
		f.start(c.Consumer, f.handler(nil))
		assert.Equal(f, "a2", f.noted(""))
	})
}

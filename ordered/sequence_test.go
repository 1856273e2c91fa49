package ordered_test

import (
	"context"
	"math/rand/v2"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/orderedmq/orderedmq/dedup"
	"github.com/orderedmq/orderedmq/dedup/memstore"
	"github.com/orderedmq/orderedmq/ordered"
)

var sequenced = ordered.ConsumerConfig{Sequenced: true, Parking: ordered.ParkingOn}

func TestSequenceRepairsAnyArrivalOrder(t *testing.T) {
	for _, batch := range []int{1, 4} {
		bubble(t, exactCommits, func(f *fixture) {
			store, random := memstore.New(memstore.Config{}), rand.New(rand.NewPCG(1, 2))
			f.topic.Partitions, f.topic.PartitionFunc = 4, func(_ string, n int) int { return random.IntN(n) }
			h := dedup.OnceBatch(store, batch, func(_ context.Context, tx *memstore.Tx, ds []*ordered.Delivery) error {
				for _, d := range ds {
					tx.Append(d.Key, d.ID)
				}
				return nil
			})
			f.consume(sequenced, h)
			f.consume(sequenced, h)
			msgs := messages(strings.Repeat(series("a", 1, 200)+" "+series("b", 1, 200)+" ", 2))
			random.Shuffle(len(msgs), func(i, j int) { msgs[i], msgs[j] = msgs[j], msgs[i] })
			f.sendMessages(msgs...)
			pass(0)
			assert.Equal(f, series("a", 1, 200), effects(store, "a"))
			assert.Equal(f, series("b", 1, 200), effects(store, "b"))
			assert.Empty(f, f.parkedKeys(store))
		})
	}
}

func TestEveryKindOfSettlingAdvancesTheSequence(t *testing.T) {
	bubble(t, exactCommits, func(f *fixture) {
		store, cfg := memstore.New(memstore.Config{}), sequenced
		cfg.Tags, cfg.MaxAttempts = "wanted", 1
		msgs := messages("a5 a4 a3 a2 a1")
		for i := range 4 {
			msgs[i].Tag = "wanted"
		}
		f.sendMessages(msgs...)
		c := f.consume(cfg, once(store, func(_ context.Context, d *ordered.Delivery) error {
			return map[string]error{"a2": ordered.Discard(errBoom), "a3": errBoom}[d.ID]
		}))
		assert.Equal(f, "a4 a5", effects(store, "a"))
		assert.Equal(f, ordered.Counts{Applied: 2, Filtered: 1, Discarded: 1, DeadLettered: 1, Failures: 1, Parked: 4}, c.Stats().Counts)

		letter, err := ordered.ParseDeadLetter(f.read(deadLetters)[0])
		require.NoError(f, err)
		f.sendMessages(letter.Redrive())
		pass(0)
		assert.Equal(f, "a4 a5 "+letter.Redrive().ID, effects(store, "a"))
	})
}

func TestGapShowsAndCanBeSkipped(t *testing.T) {
	bubble(t, exactCommits, func(f *fixture) {
		store := memstore.New(memstore.Config{})
		f.send("a1 a3 a4 b8")
		c := f.consume(sequenced, once(store, nil))
		assert.Empty(f, c.Stuck(), "a fresh gap is no alarm")
		pass(5 * time.Second)
		stuck := c.Stuck()
		require.Len(f, stuck, 2)
		assert.Equal(f, []uint64{2, 1}, []uint64{stuck[0].Missing, stuck[1].Missing})
		assert.True(f, f.drained())

		require.NoError(f, c.Skip(f.ctx, "a", stuck[0].ID))
		require.NoError(f, parkedIn(store).Adopt(f.ctx, "b", 7))
		pass(3 * time.Second)
		assert.Equal(f, "a1 a3 a4", effects(store, "a"))
		assert.Equal(f, "b8", effects(store, "b"))
		assert.Empty(f, c.Stuck())
		assert.EqualValues(f, 1, c.Stats().Skipped)

		f.send("a2 a5")
		pass(0)
		assert.Equal(f, "a1 a3 a4 a5", effects(store, "a"), "a skipped number stays skipped")
	})
}

func TestMessageWithoutASequenceNumberIsHeld(t *testing.T) {
	bubble(t, exactCommits, func(f *fixture) {
		f.send("a0")
		c := f.consume(sequenced, once(memstore.New(memstore.Config{}), nil))
		assert.Contains(f, c.Stuck()[0].Error, "has no Seq")
	})
}

func TestSequenceSpansAnOldAndANewTopic(t *testing.T) {
	bubble(t, exactCommits, func(f *fixture) {
		store, cfg, old := memstore.New(memstore.Config{}), sequenced, f.topic
		f.send("a1 a3")
		require.NoError(f, f.consume(cfg, once(store, nil)).stop())

		f.topic = ordered.Topic{Name: "orders-v2", Partitions: 16, Scope: old.Name}
		f.send("a4 a1")
		cfg.Also = []ordered.Feed{{Topic: old}}
		f.consume(cfg, once(store, nil))
		f.topic = old
		f.send("a2")
		pass(0)
		assert.Equal(f, "a1 a2 a3 a4", effects(store, "a"))
	})
}

func TestFilteredMessageNeedsNoIDToAdvanceTheSequence(t *testing.T) {
	bubble(t, exactCommits, func(f *fixture) {
		store, cfg := memstore.New(memstore.Config{}), sequenced
		cfg.Tags, cfg.ID = "paid", ordered.Source{JSON: "payment"}
		f.sendMessages(ordered.Message{Key: "a", Seq: 1, Tag: "created", Body: []byte(`{}`)},
			ordered.Message{Key: "a", Seq: 2, Tag: "paid", Body: []byte(`{"payment":"p1"}`)})
		c := f.consume(cfg, once(store, nil))
		pass(time.Minute)
		assert.Equal(f, "p1", effects(store, "a"), "%+v", c.Stuck())
	})
}

func TestOneConsumerDrainsASequencedBacklog(t *testing.T) {
	bubble(t, exactCommits, func(f *fixture) {
		store, to := memstore.New(memstore.Config{}), 0
		f.topic.Partitions, f.topic.PartitionFunc = 2, func(string, int) int { return to }
		var running, overlaps atomic.Int32
		h := once(store, func(_ context.Context, d *ordered.Delivery) error {
			if running.Add(1) > 1 {
				overlaps.Add(1)
			}
			defer running.Add(-1)
			f.note(d.ID)
			time.Sleep(50 * time.Millisecond)
			return nil
		})
		f.consume(sequenced, h)
		f.consume(sequenced, h)
		pass(time.Second)
		f.send(series("a", 2, 100))
		pass(time.Second)
		to = 1
		f.send("a1")
		pass(time.Minute)
		assert.Zero(f, overlaps.Load(), "%d calls for 100 messages", len(strings.Fields(f.noted(""))))
		assert.Equal(f, series("a", 1, 100), effects(store, "a"))
	})
}

func TestSequencedIdempotencyKeyFollowsTheNumber(t *testing.T) {
	bubble(t, exactCommits, func(f *fixture) {
		f.sendMessages(ordered.Message{Key: "a", ID: "same", Seq: 1}, ordered.Message{Key: "a", ID: "same", Seq: 2})
		f.consume(sequenced, once(memstore.New(memstore.Config{}), func(_ context.Context, d *ordered.Delivery) error {
			f.note(d.IdempotencyKey())
			return nil
		}))
		keys := strings.Fields(f.noted(""))
		require.Len(f, keys, 2)
		assert.NotEqual(f, keys[0], keys[1])
	})
}

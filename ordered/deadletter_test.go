package ordered_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/orderedmq/orderedmq/backend"
	"github.com/orderedmq/orderedmq/dedup/memstore"
	"github.com/orderedmq/orderedmq/ordered"
)

var deadLetters = ordered.Topic{Name: "orders-dead"}

func TestDeadLetterAndRedrive(t *testing.T) {
	bubble(t, exactCommits, func(f *fixture) {
		store := memstore.New(memstore.Config{})
		original := ordered.Message{Key: "a", ID: "a1", Tag: "paid", Headers: map[string]string{"h": "v"}, Body: []byte("x")}
		f.sendMessages(original, messages("a2")[0])
		c := f.consume(ordered.ConsumerConfig{MaxAttempts: 3}, once(store, failing("a1", errBoom)))
		other := f.consume(ordered.ConsumerConfig{Group: "audit"}, f.handler(nil))
		pass(time.Second)
		assert.Equal(f, ordered.Counts{Applied: 1, DeadLettered: 1, Failures: 3}, c.Stats().Counts)

		dead := f.read(deadLetters)
		require.Len(f, dead, 1)
		letter, err := ordered.ParseDeadLetter(dead[0])
		require.NoError(f, err)
		original.Time = letter.Time
		assert.Equal(f, ordered.DeadLetter{Message: original, Error: "boom", Attempts: 3, Group: "billing", Topic: "orders"}, letter)

		f.sendMessages(letter.Redrive(), letter.Redrive())
		pass(time.Second)
		assert.Equal(f, "a2 "+letter.Redrive().ID, effects(store, "a"))
		assert.Equal(f, ordered.Counts{Applied: 2}, other.Stats().Counts, "another group ignores the redrive")

		_, err = ordered.ParseDeadLetter(original)
		assert.ErrorContains(f, err, "is no dead letter")
	})
}

func TestPermanentIsDeadLetteredAtOnce(t *testing.T) {
	bubble(t, exactCommits, func(f *fixture) {
		f.send("a1 a2")
		c := f.consume(ordered.ConsumerConfig{MaxAttempts: 9}, failing("a1", ordered.Permanent(errBoom)))
		assert.Equal(f, ordered.Counts{Applied: 1, DeadLettered: 1, Failures: 1}, c.Stats().Counts)
	})
}

func TestPostponementIsNoAttempt(t *testing.T) {
	bubble(t, exactCommits, func(f *fixture) {
		f.send("a1")
		healed := time.Now().Add(time.Minute)
		c := f.consume(ordered.ConsumerConfig{MaxAttempts: 1}, ordered.HandlerFunc(func(_ context.Context, d *ordered.Delivery) error {
			if assert.Equal(f, 1, d.Attempt); time.Now().Before(healed) {
				return ordered.ErrPostponed
			}
			return nil
		}))
		pass(time.Minute + time.Second)
		assert.Equal(f, ordered.Counts{Applied: 1}, c.Stats().Counts)
	})
}

func TestBuriedMessageIsPublishedByTheNextOwnerAndNeverApplied(t *testing.T) {
	withFaults(t, func(f *fixture, faults *faults) {
		store := memstore.New(memstore.Config{})
		f.send("a1 a2")
		faults.append = func(_ context.Context, b *backend.Batch, _ func()) { b.Err = backend.ErrNotSent }
		cfg := ordered.ConsumerConfig{MaxAttempts: 1}
		require.ErrorIs(f, f.consume(cfg, once(store, failing("a1", errBoom))).stop(), ordered.ErrDrainIncomplete)
		assert.Empty(f, effects(store, "a"))

		faults.append = nil
		f.consume(cfg, once(store, nil))
		assert.Equal(f, "a2", effects(store, "a"))
		assert.Equal(f, "a1", ids(f.read(deadLetters)))
	})
}

func TestRedrivenIDIsOrdinaryOnOtherTopics(t *testing.T) {
	bubble(t, exactCommits, func(f *fixture) {
		next := ordered.Topic{Name: "invoices", Partitions: 1}
		p, err := f.client.Producer(f.ctx, next, ordered.ProducerConfig{})
		require.NoError(f, err)
		f.send("a1")
		f.consume(ordered.ConsumerConfig{MaxAttempts: 1}, ordered.HandlerFunc(func(ctx context.Context, d *ordered.Delivery) error {
			if d.ID != "a1" {
				require.NoError(f, p.Send(ctx, ordered.Message{Key: d.Key, ID: d.ID}))
			}
			return errBoom
		}))
		letter, err := ordered.ParseDeadLetter(f.read(deadLetters)[0])
		require.NoError(f, err)
		f.sendMessages(letter.Redrive())
		pass(time.Second)
		assert.Len(f, f.read(next), 1, "forwarded with its id")
		assert.Len(f, f.read(deadLetters), 2, "died a second time")
	})
}

func TestDeadMessageCanBeSkippedWithoutATopicForIt(t *testing.T) {
	bubble(t, exactCommits, func(f *fixture) {
		store := memstore.New(memstore.Config{})
		f.send("a1")
		require.NoError(f, f.consume(ordered.ConsumerConfig{MaxAttempts: 1}, once(store, failing("a1", errBoom))).stop())
		f.send("a1 a2")
		c := f.consume(ordered.ConsumerConfig{}, once(store, nil))
		assert.NoError(f, c.Skip(f.ctx, "a", "a1"))
		pass(time.Second)
		assert.Equal(f, "a2", effects(store, "a"))
	})
}

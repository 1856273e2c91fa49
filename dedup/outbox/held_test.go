package outbox_test

import (
	"context"
	"crypto/rand"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	_ "github.com/orderedmq/orderedmq/backend/mem"
	"github.com/orderedmq/orderedmq/dedup/outbox"
	"github.com/orderedmq/orderedmq/internal/sqldb"
	"github.com/orderedmq/orderedmq/internal/sqltest"
	"github.com/orderedmq/orderedmq/ordered"
)

var oversized = strings.Repeat("x", 100_000)

// broker is a topic on mem://, and a record of what is consumed from it.
type broker struct {
	recorder
	t     *testing.T
	url   string
	topic ordered.Topic
}

func newBroker(t *testing.T) *broker {
	b := &broker{t: t, url: "mem://" + rand.Text(), topic: ordered.Topic{Name: "orders"}}
	consumer, err := b.client(1<<20).Consumer(t.Context(), b.topic, ordered.ConsumerConfig{Group: "billing"})
	require.NoError(t, err)
	done := make(chan error, 1)
	go func() {
		done <- consumer.Consume(t.Context(), ordered.HandlerFunc(func(ctx context.Context, d *ordered.Delivery) error {
			return b.Send(ctx, ordered.Message{Key: d.Key, Seq: d.Seq, Body: slices.Clone(d.Body)})
		}))
	}()
	t.Cleanup(func() { assert.NoError(t, <-done) })
	return b
}

func (b *broker) client(limit int) *ordered.Client {
	client, err := ordered.Open(b.t.Context(), fmt.Sprint(b.url, "?max_message_bytes=", limit))
	require.NoError(b.t, err)
	b.t.Cleanup(func() { assert.NoError(b.t, client.Close(context.Background())) })
	return client
}

// producer returns one that refuses messages of more than limit bytes.
func (b *broker) producer(limit int) *ordered.Producer {
	producer, err := b.client(limit).Producer(b.t.Context(), b.topic, ordered.ProducerConfig{})
	require.NoError(b.t, err)
	return producer
}

func (b *broker) await(n int) {
	b.t.Helper()
	require.Eventually(b.t, func() bool { return len(b.all()) >= n }, patience, poll)
	require.Len(b.t, b.all(), n)
}

func (f fixture) held() []outbox.HeldKey {
	f.t.Helper()
	keys, err := f.box.Held(f.t.Context(), 10)
	require.NoError(f.t, err)
	return keys
}

func TestRefusedMessageHoldsOnlyItsKey(t *testing.T) {
	each(t, func(t *testing.T, f fixture) {
		const backlog = 1200 // more than a batch
		b := newBroker(t)
		f.add(message("bad", "1"), message("good", "1"), message("bad", oversized), message("good", "2"))
		f.add(slices.Repeat([]ordered.Message{message("bad", "later")}, backlog)...)
		f.add(message("good", "3"))
		stop := f.relay(b.producer(50_000))
		f.awaitPending(1 + backlog)
		b.await(4)
		assert.Equal(t, []string{"1:1", "2:2", "3:3"}, b.of("good"))

		held := f.held()
		require.Len(t, held, 1)
		assert.Contains(t, held[0].Reason, "max_message_bytes is 50000")
		assert.WithinDuration(t, time.Now(), held[0].Since, time.Hour)
		assert.Equal(t, outbox.HeldKey{Key: "bad", Seq: 2, Attempts: 1, Reason: held[0].Reason, Since: held[0].Since}, held[0])
		require.ErrorIs(t, f.box.Retry(t.Context(), "good"), outbox.ErrNotHeld)

		stop()
		f.relay(b.producer(1 << 20))
		f.add(message("bad", "last"))
		require.NoError(t, f.box.Retry(t.Context(), "bad"))
		b.await(6 + backlog)
		for i, line := range b.of("bad") {
			require.True(t, strings.HasPrefix(line, fmt.Sprint(i+1, ":")), line)
		}
		assert.Empty(t, f.held())
	})
}

func TestSkipLetsAKeyGoOn(t *testing.T) {
	each(t, func(t *testing.T, f fixture) {
		b := newBroker(t)
		f.add(message("k", oversized), message("k", "after"))
		f.relay(b.producer(50_000))
		require.Eventually(t, func() bool { return f.box.Skip(t.Context(), "k") == nil }, patience, poll)
		b.await(1)
		assert.Equal(t, []string{"2:after"}, b.of("k"))
		require.ErrorIs(t, f.box.Skip(t.Context(), "k"), outbox.ErrNotHeld)
	})
}

func TestHeldKeysHealByThemselves(t *testing.T) {
	t.Parallel()
	sqltest.Each(t, func(t *testing.T, url string) {
		f := open(t, url, outbox.Config{RetryInterval: 20 * time.Millisecond})
		var healed atomic.Bool
		r := recorder{before: func(context.Context) error {
			if healed.Load() {
				return nil
			}
			return ordered.ErrRefused
		}}
		const keys = 12
		for k := range keys {
			f.add(message(fmt.Sprint(k), "a"), message(fmt.Sprint(k), "b"))
		}
		f.relay(&r)
		require.Eventually(t, func() bool { held := f.held(); return len(held) > 0 && held[0].Attempts > 1 }, patience, poll)
		healed.Store(true)
		f.awaitPending(0)
		for k := range keys {
			assert.Equal(t, []string{"1:a", "2:b"}, r.of(fmt.Sprint(k)))
		}
	})
}

// partial confirms all but the messages of one key from some number on, as a
// producer does when the broker itself refuses a message.
type partial struct {
	recorder
	key  string
	from uint64
}

func (p *partial) Send(ctx context.Context, msgs ...ordered.Message) error {
	var failure ordered.SendError
	for _, m := range msgs {
		if m.Key == p.key && m.Seq >= p.from {
			failure.Messages = append(failure.Messages, m)
		} else if err := p.recorder.Send(ctx, m); err != nil {
			return err
		}
	}
	if len(failure.Messages) > 0 {
		return &failure
	}
	return nil
}

func TestConfirmedPartOfABatchIsNotRepeated(t *testing.T) {
	each(t, func(t *testing.T, f fixture) {
		f.add(message("bad", "1"), message("good", "1"), message("bad", "2"), message("bad", "3"), message("good", "2"))
		p := partial{key: "bad", from: 2}
		f.relay(&p)
		f.awaitPending(2)
		assert.Equal(t, []string{"1:1"}, p.of("bad"))
		assert.Equal(t, []string{"1:1", "2:2"}, p.of("good"))
	}, sqldb.SQLite)
}

func TestUnreadableRowIsHeld(t *testing.T) {
	each(t, func(t *testing.T, f fixture) {
		f.add(message("bad", "1"))
		sqltest.Exec(t, f.Store, "UPDATE ordmq_outbox SET data = ?", []byte{99})
		f.add(message("bad", "2"), message("good", "1"))
		var r recorder
		f.relay(&r)
		f.awaitPending(2)
		assert.Equal(t, []string{"1:1"}, r.of("good"))
		require.Len(t, f.held(), 1)
		assert.Contains(t, f.held()[0].Reason, "format 99")
	}, sqldb.SQLite)
}

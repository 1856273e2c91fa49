// Package orderedtest runs a handler in a unit test, on the real engine and
// with no server:
//
//	store := memstore.New(memstore.Config{})
//	paid := ordered.Message{Key: "order-1", ID: "payment-1"}
//	result := orderedtest.Run(t, dedup.Once(store, charge), paid, paid)
//	// result.Applied and result.Duplicates are 1, and result.Stuck is empty.
//
// A handler that is written for sqlstore can be given a store on SQLite.
package orderedtest

import (
	"context"
	"crypto/rand"
	"log/slog"
	"math"
	"testing"
	"time"

	_ "github.com/orderedmq/orderedmq/backend/mem" // The broker of every run.
	"github.com/orderedmq/orderedmq/ordered"
)

const (
	attempts = 3
	patience = time.Minute
)

// Result is what became of the messages of a [Run].
type Result struct {
	ordered.Counts
	// Stuck holds the keys whose message failed three times, or with an
	// [ordered.Permanent] error. Their later messages were not handled.
	Stuck []ordered.StuckKey
}

// Run sends msgs, and consumes them with h until each is settled or its key is
// stuck. Keys are handled in parallel, and retries come without a pause. Topic
// and group are both named "test", so a store recognises an id from an earlier
// run. Run fails the test if a message is invalid or a minute is not enough.
func Run(t testing.TB, h ordered.Handler, msgs ...ordered.Message) Result {
	t.Helper()
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal("orderedtest:", err)
		}
	}
	ctx, stop := context.WithTimeout(t.Context(), patience)
	defer stop()
	client, err := ordered.OpenConfig(ctx, ordered.Config{
		URL: "mem://" + rand.Text(), Logger: slog.New(slog.NewTextHandler(t.Output(), nil)),
	})
	must(err)
	topic := ordered.Topic{Name: "test"}
	defer func() {
		cleanup := context.WithoutCancel(ctx)
		must(client.DeleteTopic(cleanup, topic))
		must(client.Close(cleanup))
	}()

	producer, err := client.Producer(ctx, topic, ordered.ProducerConfig{})
	must(err)
	must(producer.Send(ctx, msgs...))
	consumer, err := client.Consumer(ctx, topic, ordered.ConsumerConfig{
		Group: "test", Parking: ordered.ParkingOff,
		Window: math.MaxInt32 / 4, WindowBytes: math.MaxInt32 / 4, // No backlog of a stuck key may crowd it.
		MinBackoff: time.Hour, // Retries are left to supervise, which counts them.
	})
	must(err)

	consumed := make(chan error, 1)
	go func() {
		defer stop()
		consumed <- consumer.Consume(ctx, h)
	}()
	result, finished := supervise(ctx, consumer, len(msgs))
	stop()
	must(<-consumed)
	if !finished {
		t.Fatalf("orderedtest: not finished after %v: %+v", patience, result)
	}
	return result
}

// supervise retries failing keys until all messages are accounted for.
func supervise(ctx context.Context, consumer *ordered.Consumer, messages int) (r Result, finished bool) {
	type failure struct {
		key, id string
		attempt int
		since   time.Time
	}
	retried := map[failure]bool{}
	for ; ctx.Err() == nil; time.Sleep(time.Millisecond) {
		r.Stuck = consumer.Stuck()
		r.Counts = consumer.Stats().Counts
		accounted := r.Applied + r.Duplicates + r.Discarded
		final := true
		for _, k := range r.Stuck {
			if k.Held || k.Attempts >= attempts {
				accounted += uint64(k.Backlog)
				continue
			}
			final = false
			if f := (failure{k.Key, k.ID, k.Attempts, k.Since}); !retried[f] {
				retried[f] = consumer.Retry(k.Key) == nil
			}
		}
		if final && accounted >= uint64(messages) {
			return r, true
		}
	}
	return r, false
}

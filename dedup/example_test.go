package dedup_test

import (
	"context"
	"crypto/rand"
	"fmt"
	"log"
	"strings"
	"time"

	_ "github.com/orderedmq/orderedmq/backend/mem"
	"github.com/orderedmq/orderedmq/dedup"
	"github.com/orderedmq/orderedmq/dedup/memstore"
	"github.com/orderedmq/orderedmq/ordered"
)

func ExampleOnce() {
	store := memstore.New(memstore.Config{})
	consume(dedup.Once(store, func(_ context.Context, tx *memstore.Tx, d *ordered.Delivery) error {
		tx.Append(d.Key, d.ID)
		return nil
	}), "created", "paid", "paid", "created", "shipped")

	fmt.Println(store.List("order-1"))
	// Output: [created paid shipped]
}

func ExampleOnceBatch() {
	store := memstore.New(memstore.Config{})
	consume(dedup.OnceBatch(store, 100, func(_ context.Context, tx *memstore.Tx, ds []*ordered.Delivery) error {
		// One read and one write, however many of the key's messages wait.
		history := []string{tx.Get(ds[0].Key)}
		for _, d := range ds {
			history = append(history, d.ID)
		}
		tx.Set(ds[0].Key, strings.Join(history, "/"))
		return nil
	}), "created", "paid", "paid", "created", "shipped")

	fmt.Println(store.Get("order-1"))
	// Output: /created/paid/shipped
}

func ExampleLeased() {
	store := memstore.New(memstore.Config{})
	consume(dedup.Leased(store, dedup.LeaseConfig{}, func(_ context.Context, d *ordered.Delivery) error {
		// A crash right after this call repeats it, with the same key.
		fmt.Printf("POST /%s Idempotency-Key: %s\n", d.ID, d.IdempotencyKey())
		return nil
	}), "charge", "charge")

	// Output: POST /charge Idempotency-Key: d2e2deb94e73587d7cefa9562540b8f8
}

// consume sends a message of one order for each id, and lets h handle them all.
func consume(h ordered.Handler, ids ...string) {
	ctx, stop := context.WithTimeout(context.Background(), time.Minute)
	defer stop()
	client, err := ordered.Open(ctx, "mem://"+rand.Text())
	check(err)
	defer client.Close(context.Background())
	orders := ordered.Topic{Name: "orders", Groups: []string{"billing"}}

	producer, err := client.Producer(ctx, orders, ordered.ProducerConfig{})
	check(err)
	for _, id := range ids {
		check(producer.Send(ctx, ordered.Message{Key: "order-1", ID: id}))
	}

	consumer, err := client.Consumer(ctx, orders, ordered.ConsumerConfig{Group: "billing"})
	check(err)
	go func() {
		defer stop()
		for drained := false; !drained && ctx.Err() == nil; time.Sleep(10 * time.Millisecond) {
			drained, _ = client.Drained(ctx, orders, "billing")
		}
	}()
	check(consumer.Consume(ctx, h))
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

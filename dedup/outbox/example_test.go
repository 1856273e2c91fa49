package outbox_test

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"log"
	"sync"

	_ "modernc.org/sqlite"

	_ "github.com/orderedmq/orderedmq/backend/mem"
	"github.com/orderedmq/orderedmq/dedup/outbox"
	"github.com/orderedmq/orderedmq/ordered"
)

func Example() {
	ctx, stop := context.WithCancel(context.Background())
	db, err := sql.Open("sqlite", ":memory:") // or "pgx" or "mysql"
	check(err)
	db.SetMaxOpenConns(1) // only because the database is in memory
	box, err := outbox.New(ctx, db, "orders", outbox.Config{})
	check(err)

	for _, event := range []string{"created", "cancelled", "paid"} {
		tx, err := db.BeginTx(ctx, nil)
		check(err)
		// The application's own writes go in tx too.
		check(outbox.Add(ctx, tx, box, ordered.Message{Key: "order-1001", Tag: event}))
		if event == "cancelled" {
			check(tx.Rollback())
		} else {
			check(tx.Commit())
		}
	}

	client, err := ordered.Open(ctx, "mem://outbox-example")
	check(err)
	orders := ordered.Topic{Name: "orders"}
	producer, err := client.Producer(ctx, orders, ordered.ProducerConfig{})
	check(err)
	var relay sync.WaitGroup
	relay.Go(func() { check(box.Relay(ctx, producer)) })

	consumer, err := client.Consumer(ctx, orders, ordered.ConsumerConfig{Group: "billing"})
	check(err)
	check(consumer.Consume(ctx, ordered.HandlerFunc(func(_ context.Context, d *ordered.Delivery) error {
		fmt.Println(d.Key, d.Seq, d.Tag)
		if d.Tag == "paid" {
			stop()
		}
		return nil
	})))
	stop()
	relay.Wait()
	check(errors.Join(client.Close(context.Background()), db.Close()))
	// Output:
	// order-1001 1 created
	// order-1001 2 paid
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

package ordered_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"log/slog"
	"slices"
	"strconv"

	"github.com/orderedmq/orderedmq/dedup"
	"github.com/orderedmq/orderedmq/dedup/memstore"
	"github.com/orderedmq/orderedmq/ordered"
)

func must[T any](v T, err error) T {
	check(err)
	return v
}

func check(err error) {
	if err != nil {
		log.Panic(err)
	}
}

// One order's message fails, with ten windows' worth behind it. The order moves
// to the store, another one passes it, and it drains once the handler is mended.
func Example_parking() {
	ctx := context.Background()
	client := must(ordered.OpenConfig(ctx, ordered.Config{URL: "mem://example", Logger: slog.New(slog.DiscardHandler)}))
	defer client.Close(ctx)
	topic := ordered.Topic{Name: "parking", Partitions: 1}
	defer func() { check(client.DeleteTopic(ctx, topic)) }()
	producer := must(client.Producer(ctx, topic, ordered.ProducerConfig{}))
	var sent []string
	for i := range 1000 {
		sent = append(sent, strconv.Itoa(i))
		check(producer.Send(ctx, ordered.Message{Key: "order-1", ID: sent[i]}))
	}
	check(producer.Send(ctx, ordered.Message{Key: "order-2"}))

	// Redis and SQL stores park by default. This one has to be told to.
	store := memstore.New(memstore.Config{})
	consumer := must(client.Consumer(ctx, topic, ordered.ConsumerConfig{Group: "billing", Window: 100, Parking: ordered.ParkingOn}))

	running, stop := context.WithCancel(ctx)
	check(consumer.Consume(running, dedup.Once(store, func(_ context.Context, _ *memstore.Tx, d *ordered.Delivery) error {
		if d.Key == "order-1" {
			return errors.New("unknown currency")
		}
		fmt.Println("handled", d.Key)
		stop()
		return nil
	})))
	fmt.Println("parked", must(ordered.Parked{Ledger: store, Group: "billing", Topic: topic.Name}.Keys(ctx))[0].Key)

	running, stop = context.WithCancel(ctx)
	check(consumer.Consume(running, dedup.Once(store, func(_ context.Context, tx *memstore.Tx, d *ordered.Delivery) error {
		if tx.Append(d.Key, d.ID); d.ID == "999" {
			stop()
		}
		return nil
	})))
	fmt.Println("drained in order:", slices.Equal(sent, store.List("order-1")))
	// Output:
	// handled order-2
	// parked order-1
	// drained in order: true
}

// PAID arrives on one queue before CREATED arrives on another, with the key and
// the number in the body. CREATED is applied first.
func Example_sequenced() {
	ctx, stop := context.WithCancel(context.Background())
	client := must(ordered.Open(ctx, "mem://example"))
	defer client.Close(context.Background())
	topic := ordered.Topic{Name: "sequenced", Partitions: 2, Partitioner: ordered.Numeric}
	defer func() { check(client.DeleteTopic(context.Background(), topic)) }()
	check(must(client.Producer(ctx, topic, ordered.ProducerConfig{})).Send(ctx,
		ordered.Message{Key: "0", Tag: "PAID", Body: []byte(`{"order": "A-17", "version": 2}`)},
		ordered.Message{Key: "1", Tag: "CREATED", Body: []byte(`{"order": "A-17", "version": 1}`)},
	))

	store := memstore.New(memstore.Config{})
	consumer := must(client.Consumer(ctx, topic, ordered.ConsumerConfig{
		Group: "billing", Sequenced: true, Parking: ordered.ParkingOn,
		Key: ordered.Source{JSON: "order"}, Seq: ordered.Source{JSON: "version"},
	}))
	check(consumer.Consume(ctx, dedup.Once(store, func(_ context.Context, tx *memstore.Tx, d *ordered.Delivery) error {
		if tx.Append(d.Key, d.Tag); d.Seq == 2 {
			stop()
		}
		return nil
	})))
	fmt.Println(store.List("A-17"))
	// Output: [CREATED PAID]
}

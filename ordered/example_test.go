package ordered_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"log/slog"
	"time"

	_ "github.com/orderedmq/orderedmq/backend/mem"
	"github.com/orderedmq/orderedmq/ordered"
)

func Example() {
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	client, err := ordered.Open(ctx, "mem://example")
	if err != nil {
		log.Panic(err)
	}
	defer client.Close(context.Background())
	orders := ordered.Topic{Name: "orders", Groups: []string{"billing"}}

	producer, err := client.Producer(ctx, orders, ordered.ProducerConfig{})
	if err != nil {
		log.Panic(err)
	}
	for _, event := range []string{"created", "paid", "shipped"} {
		if err := producer.Send(ctx, ordered.Message{Key: "order-1001", Tag: event}); err != nil {
			log.Panic(err)
		}
	}

	consumer, err := client.Consumer(ctx, orders, ordered.ConsumerConfig{Group: "billing"})
	if err != nil {
		log.Panic(err)
	}
	err = consumer.Consume(ctx, ordered.HandlerFunc(func(_ context.Context, d *ordered.Delivery) error {
		fmt.Println(d.Key, d.Tag)
		if d.Tag == "shipped" {
			stop()
		}
		return nil
	}))
	if err != nil {
		log.Panic(err)
	}
	// Output:
	// order-1001 created
	// order-1001 paid
	// order-1001 shipped
}

// consumeExample sends messages to a new topic, and consumes until stop is called.
func consumeExample(handler func(stop func()) ordered.Handler, msgs ...ordered.Message) {
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	client, err := ordered.OpenConfig(ctx, ordered.Config{URL: "mem://example", Logger: slog.New(slog.DiscardHandler)})
	if err != nil {
		log.Panic(err)
	}
	topic := ordered.Topic{Name: fmt.Sprint("example-", time.Now().UnixNano()), Partitions: 1}
	producer, producerErr := client.Producer(ctx, topic, ordered.ProducerConfig{})
	consumer, consumerErr := client.Consumer(ctx, topic, ordered.ConsumerConfig{Group: "example", Concurrency: 1})
	if err := errors.Join(producerErr, consumerErr); err != nil {
		log.Panic(err)
	}
	if err := errors.Join(producer.Send(ctx, msgs...), consumer.Consume(ctx, handler(stop)), client.Close(ctx)); err != nil {
		log.Panic(err)
	}
}

// A key that has to wait holds up no other key.
func ExampleRetryAfter() {
	consumeExample(func(stop func()) ordered.Handler {
		return ordered.HandlerFunc(func(_ context.Context, d *ordered.Delivery) error {
			if d.Tag == "paid" && d.Attempt == 1 {
				return ordered.RetryAfter(10*time.Millisecond, errors.New("the bank is busy"))
			}
			fmt.Println(d.Key, d.Tag, "on attempt", d.Attempt)
			if d.Tag == "shipped" {
				stop()
			}
			return nil
		})
	},
		ordered.Message{Key: "order-1", Tag: "paid"},
		ordered.Message{Key: "order-1", Tag: "shipped"},
		ordered.Message{Key: "order-2", Tag: "created"},
	)
	// Unordered output:
	// order-2 created on attempt 1
	// order-1 paid on attempt 2
	// order-1 shipped on attempt 1
}

// A hot key catches up by handling its backlog in one call.
func ExampleBatch() {
	deposit := ordered.Message{Key: "account-7"}
	consumeExample(func(stop func()) ordered.Handler {
		return ordered.Batch(100, func(_ context.Context, ds []*ordered.Delivery) error {
			fmt.Println(len(ds), "messages for", ds[0].Key)
			stop()
			return nil
		})
	}, deposit, deposit, deposit)
	// Output: 3 messages for account-7
}

func ExampleSendError() {
	ctx := context.Background()
	client, err := ordered.Open(ctx, "mem://example")
	if err != nil {
		log.Panic(err)
	}
	defer client.Close(ctx)
	producer, err := client.Producer(ctx, ordered.Topic{Name: "payments"}, ordered.ProducerConfig{})
	if err != nil {
		log.Panic(err)
	}

	expired, cancel := context.WithTimeout(ctx, 0)
	defer cancel()
	err = producer.Send(expired, ordered.Message{Key: "order-1001", Tag: "paid"})
	if failure, ok := errors.AsType[*ordered.SendError](err); ok {
		fmt.Println("may be stored:", errors.Is(err, ordered.ErrUnknown))
		// The messages keep their ids, so a consumer can recognise a repeat.
		fmt.Println("resent:", producer.Send(ctx, failure.Messages...) == nil)
	}
	// Output:
	// may be stored: false
	// resent: true
}

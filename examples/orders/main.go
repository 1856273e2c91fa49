// Orders sends the events of many orders, handles them in parallel with random
// delays, and checks that each order saw its events in the order they were sent.
//
//	go run ./examples/orders
//	go run ./examples/orders --url kafka://localhost:9092
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"os/signal"
	"time"

	_ "github.com/orderedmq/orderedmq/backend/all"
	"github.com/orderedmq/orderedmq/ordered"
)

func main() {
	url := flag.String("url", "mem://", "the broker: mem://, amqp://HOST, kafka://HOST or rocketmq://NAMESERVER")
	orders := flag.Int("orders", 5, "how many orders to place")
	flag.Parse()

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := run(ctx, os.Stdout, *url, *orders)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "orders:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, out io.Writer, url string, orders int) (err error) {
	if orders < 1 {
		return errors.New("--orders must be at least 1")
	}
	client, err := ordered.Open(ctx, url)
	if err != nil {
		return err
	}
	// Each run has its own topic, and removes it.
	name := fmt.Sprintf("orders-%08x", rand.Uint32())
	topic := ordered.Topic{Name: name, Partitions: 4, Groups: []string{name + "-shop"}}
	defer func() {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 30*time.Second)
		defer cancel()
		err = errors.Join(err, client.DeleteTopic(ctx, topic), client.Close(ctx))
	}()

	events := script(orders)
	if err := send(ctx, client, topic, events); err != nil {
		return err
	}
	shop := newShop(out)
	if err := consume(ctx, client, topic, shop, len(events)); err != nil {
		return err
	}
	return shop.audit(events)
}

// script returns the events of some good orders and of the hasty one. An
// event's key is its order, which is all it takes to keep them in sequence.
func script(orders int) []ordered.Message {
	var events []ordered.Message
	for i := range orders {
		for _, step := range lifecycle {
			events = append(events, ordered.Message{Key: fmt.Sprintf("order-%d", 1001+i), Tag: step})
		}
	}
	for _, step := range []string{created, shipped, paid} {
		events = append(events, ordered.Message{Key: hastyOrder, Tag: step})
	}
	return events
}

func send(ctx context.Context, client *ordered.Client, topic ordered.Topic, events []ordered.Message) error {
	producer, err := client.Producer(ctx, topic, ordered.ProducerConfig{})
	if err != nil {
		return err
	}
	return errors.Join(producer.Send(ctx, events...), producer.Close(ctx))
}

// consume gives events to the shop until it has seen them all.
func consume(ctx context.Context, client *ordered.Client, topic ordered.Topic, shop *shop, events int) error {
	consumer, err := client.Consumer(ctx, topic, ordered.ConsumerConfig{Group: topic.Groups[0]})
	if err != nil {
		return err
	}
	running, stop := context.WithCancel(ctx)
	defer stop()
	err = consumer.Consume(running, ordered.HandlerFunc(func(_ context.Context, d *ordered.Delivery) error {
		time.Sleep(rand.N(50 * time.Millisecond)) // The real work would go here.
		if shop.apply(d.Key, d.Tag) == events {
			stop()
		}
		return nil
	}))
	return errors.Join(err, ctx.Err())
}

package otelordered_test

import (
	"context"
	"fmt"
	"log"

	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/trace"

	_ "github.com/orderedmq/orderedmq/backend/mem"
	"github.com/orderedmq/orderedmq/ordered"
	"github.com/orderedmq/orderedmq/ordered/otelordered"
)

// A handler continues the trace in which its message was sent.
func Example() {
	check := func(err error) {
		if err != nil {
			log.Fatal(err)
		}
	}
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	const url = "mem://telemetry-example"
	traces := sdktrace.NewTracerProvider()
	telemetry, err := otelordered.New(url, otelordered.Config{TracerProvider: traces})
	check(err)
	client, err := ordered.OpenConfig(ctx, ordered.Config{URL: url, Hooks: telemetry.Hooks()})
	check(err)
	defer client.Close(context.Background())
	orders := ordered.Topic{Name: "orders"}

	producer, err := client.Producer(ctx, orders, ordered.ProducerConfig{})
	check(err)
	request, checkout := traces.Tracer("shop").Start(ctx, "checkout")
	check(producer.Send(request, ordered.Message{Key: "order-1", Tag: "paid"}))
	checkout.End()

	consumer, err := client.Consumer(ctx, orders, ordered.ConsumerConfig{Group: "billing"})
	check(err)
	metrics, err := telemetry.ObserveConsumer(consumer) // Lag, stuck keys and the other gauges.
	check(err)
	check(consumer.Consume(ctx, ordered.HandlerFunc(func(ctx context.Context, d *ordered.Delivery) error {
		same := trace.SpanContextFromContext(ctx).TraceID() == checkout.SpanContext().TraceID()
		fmt.Println(d.Key, "is handled in the checkout's trace:", same)
		stop()
		return nil
	})))
	check(metrics.Unregister())
	// Output: order-1 is handled in the checkout's trace: true
}

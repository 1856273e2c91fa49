package otelordered_test

import (
	"context"
	"crypto/rand"
	"errors"
	"log/slog"
	"os"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"go.opentelemetry.io/otel/trace"

	_ "github.com/orderedmq/orderedmq/backend/mem"
	"github.com/orderedmq/orderedmq/dedup"
	"github.com/orderedmq/orderedmq/dedup/memstore"
	"github.com/orderedmq/orderedmq/ordered"
	"github.com/orderedmq/orderedmq/ordered/otelordered"
)

// rig is an instrumented producer and consumer in a synctest bubble.
type rig struct {
	*testing.T
	spans    *tracetest.SpanRecorder
	metrics  *sdkmetric.ManualReader
	client   *ordered.Client
	producer *ordered.Producer
	consumer *ordered.Consumer
}

func newRig(t *testing.T) *rig {
	t.Helper()
	r := &rig{T: t, spans: tracetest.NewSpanRecorder(), metrics: sdkmetric.NewManualReader()}
	telemetry, err := otelordered.New("amqps://user:secret@host", otelordered.Config{
		TracerProvider: sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(r.spans)),
		MeterProvider:  sdkmetric.NewMeterProvider(sdkmetric.WithReader(r.metrics)),
	})
	require.NoError(t, err)
	r.client, err = ordered.OpenConfig(t.Context(), ordered.Config{
		URL: "mem://" + rand.Text(), Hooks: telemetry.Hooks(), Logger: slog.New(slog.DiscardHandler),
	})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, r.client.Close(context.Background())) })

	topic := ordered.Topic{Name: "orders", Partitions: 1}
	r.producer, err = r.client.Producer(t.Context(), topic, ordered.ProducerConfig{})
	require.NoError(t, err)
	r.consumer, err = r.client.Consumer(t.Context(), topic, ordered.ConsumerConfig{Group: "billing"})
	require.NoError(t, err)
	_, err = telemetry.ObserveProducer(r.producer, topic.Name)
	require.NoError(t, err)
	_, err = telemetry.ObserveConsumer(r.consumer)
	require.NoError(t, err)
	return r
}

func (r *rig) consumeForAMinute(h ordered.Handler) {
	go func() { assert.NoError(r, r.consumer.Consume(r.Context(), h)) }()
	time.Sleep(time.Minute)
}

// collect returns each value by its metric's name and outcome.
func (r *rig) collect() map[string]float64 {
	var data metricdata.ResourceMetrics
	require.NoError(r, r.metrics.Collect(r.Context(), &data))
	values := map[string]float64{}
	for _, m := range data.ScopeMetrics[0].Metrics {
		add := func(attrs attribute.Set, value float64) {
			topic, _ := attrs.Value("messaging.destination.name")
			assert.Equal(r, "orders", topic.AsString(), m.Name)
			name := m.Name
			if outcome, ok := attrs.Value("ordmq.outcome"); ok {
				name += " " + outcome.AsString()
			} else if attrs.HasValue("error.type") {
				name += " error"
			}
			values[name] += value
		}
		switch data := m.Data.(type) {
		case metricdata.Sum[int64]:
			for _, p := range data.DataPoints {
				add(p.Attributes, float64(p.Value))
			}
		case metricdata.Gauge[float64]:
			for _, p := range data.DataPoints {
				add(p.Attributes, p.Value)
			}
		case metricdata.Histogram[float64]:
			for _, p := range data.DataPoints {
				add(p.Attributes, p.Sum)
			}
		}
	}
	return values
}

func TestTraceRunsFromSendToHandler(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		headers := map[string]string{"own": "1"}
		require.NoError(t, r.producer.Send(t.Context(), ordered.Message{Key: "k\xff", ID: "id", Headers: headers}))
		assert.Len(t, headers, 1, "the caller's map is untouched")
		inHandler := make(chan trace.SpanContext, 1)
		r.consumeForAMinute(ordered.HandlerFunc(func(ctx context.Context, d *ordered.Delivery) error {
			if d.Attempt == 1 {
				panic("boom")
			}
			inHandler <- trace.SpanContextFromContext(ctx)
			return nil
		}))

		spans := r.spans.Ended()
		require.Len(t, spans, 3)
		send, failed, handled := spans[0], spans[1], spans[2]
		assert.Equal(t, "send orders", send.Name())
		assert.Equal(t, trace.SpanKindProducer, send.SpanKind())
		assert.Equal(t, sdktrace.Status{Code: codes.Error, Description: "panic: boom"}, failed.Status())
		assert.Equal(t, "process orders", handled.Name())
		assert.Equal(t, send.SpanContext().SpanID(), handled.Parent().SpanID())
		assert.Equal(t, handled.SpanContext(), <-inHandler)
		assert.Subset(t, handled.Attributes(), []attribute.KeyValue{
			attribute.String("messaging.system", "rabbitmq"), attribute.String("messaging.operation.type", "process"),
			attribute.String("messaging.consumer.group.name", "billing"), attribute.String("messaging.message.id", "id"),
			attribute.String("ordmq.key", "k\uFFFD"), attribute.Int("ordmq.attempt", 2),
		})
	})
}

func TestBatchLinksToEachOrigin(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		const relayed = "0af7651916cd43dd8448eb211c80319c"
		require.NoError(t, r.producer.Send(t.Context(), ordered.Message{Key: "k"},
			ordered.Message{Key: "k", Headers: map[string]string{"traceparent": "00-" + relayed + "-b7ad6b7169203331-01"}}))
		r.consumeForAMinute(ordered.Batch(2, func(context.Context, []*ordered.Delivery) error { return nil }))

		spans := r.spans.Ended()
		require.Len(t, spans, 2)
		assert.False(t, spans[1].Parent().IsValid())
		links := spans[1].Links()
		require.Len(t, links, 2)
		assert.Equal(t, spans[0].SpanContext().SpanID(), links[0].SpanContext.SpanID())
		assert.Equal(t, relayed, links[1].SpanContext.TraceID().String())
	})
}

func TestMetrics(t *testing.T) {
	manual, err := os.ReadFile("../../docs/operations.md")
	require.NoError(t, err)
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		good, bad := ordered.Message{Key: "good", ID: "1"}, ordered.Message{Key: "bad"}
		require.NoError(t, r.producer.Send(t.Context(), good, good, bad, bad))
		r.consumeForAMinute(dedup.Once(memstore.New(memstore.Config{}), func(_ context.Context, _ *memstore.Tx, d *ordered.Delivery) error {
			if d.Key == "bad" {
				return ordered.Permanent(errors.New("no"))
			}
			time.Sleep(2 * time.Second)
			return nil
		}))

		values := r.collect()
		assert.Subset(t, values, map[string]float64{
			"messaging.client.sent.messages": 4, "messaging.client.consumed.messages": 2,
			"messaging.client.consumed.messages error": 1, "messaging.process.duration": 2,
			"ordmq.producer.finished sent": 4, "ordmq.consumer.settled applied": 1, "ordmq.consumer.settled duplicate": 1,
			"ordmq.consumer.failures": 1, "ordmq.consumer.stuck_keys": 1, "ordmq.consumer.buffered": 2, "ordmq.consumer.lag": 2,
			"ordmq.consumer.ready": 1, "ordmq.consumer.partitions": 1, "ordmq.consumer.oldest_age": 60,
		})
		for name := range values {
			name, _, _ = strings.Cut(name, " ")
			assert.Contains(t, string(manual), "`"+name+"`")
		}
	})
}

func TestMetricsOutlastTheLag(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		require.NoError(t, r.client.DeleteTopic(t.Context(), ordered.Topic{Name: "orders"}))
		values := r.collect()
		assert.NotContains(t, values, "ordmq.consumer.lag")
		assert.Contains(t, values, "ordmq.consumer.ready")
	})
}

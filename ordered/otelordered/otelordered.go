// Package otelordered adds OpenTelemetry traces and metrics to package ordered,
// under version 1.44 of the messaging conventions. docs/operations.md lists them.
package otelordered

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/propagation"
	semconv "go.opentelemetry.io/otel/semconv/v1.44.0"
	"go.opentelemetry.io/otel/semconv/v1.44.0/messagingconv"
	"go.opentelemetry.io/otel/trace"

	"github.com/orderedmq/orderedmq/ordered"
)

const scope = "github.com/orderedmq/orderedmq/ordered/otelordered"

// Config says where telemetry goes. Its zero value works.
type Config struct {
	// TracerProvider and MeterProvider default to the global ones.
	TracerProvider trace.TracerProvider
	MeterProvider  metric.MeterProvider
	// Propagator writes and reads the headers that carry a trace. It defaults
	// to W3C Trace Context, since the global one does nothing until it is set.
	Propagator propagation.TextMapPropagator
}

// Telemetry instruments the clients of one broker.
type Telemetry struct {
	system     attribute.KeyValue
	tracer     trace.Tracer
	meter      metric.Meter
	propagator propagation.TextMapPropagator
	send       operation
	process    operation
}

// operation is something that is done to messages, and its instruments.
type operation struct {
	kind     attribute.KeyValue // whose value is also the operation's name
	spanKind trace.SpanKind
	messages metric.Int64Counter
	duration metric.Float64Histogram
}

// New returns telemetry for the broker at url, of which it reads only the scheme.
func New(url string, cfg Config) (*Telemetry, error) {
	system, _, found := strings.Cut(strings.ToLower(strings.TrimSpace(url)), "://")
	if !found {
		return nil, fmt.Errorf("otelordered: %w: the broker's URL has no scheme", ordered.ErrConfig)
	}
	if strings.HasPrefix(system, "amqp") {
		system = "rabbitmq"
	}
	t := &Telemetry{
		system:     semconv.MessagingSystemKey.String(system),
		tracer:     cmp.Or(cfg.TracerProvider, otel.GetTracerProvider()).Tracer(scope, trace.WithSchemaURL(semconv.SchemaURL)),
		meter:      cmp.Or(cfg.MeterProvider, otel.GetMeterProvider()).Meter(scope, metric.WithSchemaURL(semconv.SchemaURL)),
		propagator: cfg.Propagator,
	}
	if t.propagator == nil {
		t.propagator = propagation.TraceContext{}
	}
	// The SDK's default boundaries suit milliseconds; these are the conventions' own.
	seconds := metric.WithExplicitBucketBoundaries(0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10)
	sent, sentErr := messagingconv.NewClientSentMessages(t.meter)
	sending, sendingErr := messagingconv.NewClientOperationDuration(t.meter, seconds)
	consumed, consumedErr := messagingconv.NewClientConsumedMessages(t.meter)
	processing, processingErr := messagingconv.NewProcessDuration(t.meter, seconds)
	if err := errors.Join(sentErr, sendingErr, consumedErr, processingErr); err != nil {
		return nil, fmt.Errorf("otelordered: %w", err)
	}
	t.send = operation{semconv.MessagingOperationTypeSend, trace.SpanKindProducer, sent.Inst(), sending.Inst()}
	t.process = operation{semconv.MessagingOperationTypeProcess, trace.SpanKindConsumer, consumed.Inst(), processing.Inst()}
	return t, nil
}

// Hooks returns the value for [ordered.Config.Hooks]. They trace and measure
// each send and each handler call.
func (t *Telemetry) Hooks() ordered.Hooks { return ordered.Hooks{Send: t.onSend, Handle: t.onHandle} }

func (t *Telemetry) onSend(ctx context.Context, topic string, msgs []*ordered.Message) func(error) {
	ctx, span, done := t.start(ctx, &t.send, topic, len(msgs), nil)
	describe(span, msgs[0], len(msgs))
	for _, m := range msgs {
		// A message that is relayed keeps the trace in which it was created.
		if origin := t.origin(m); origin.IsValid() {
			span.AddLink(trace.Link{SpanContext: origin})
			continue
		}
		if m.Headers == nil {
			m.Headers = map[string]string{}
		}
		t.propagator.Inject(ctx, propagation.MapCarrier(m.Headers))
	}
	return done
}

// onHandle continues the trace of a single message. A batch has no one parent,
// so it only links to those of its messages.
func (t *Telemetry) onHandle(ctx context.Context, group string, ds []*ordered.Delivery) (context.Context, func(error)) {
	first := ds[0]
	if len(ds) == 1 {
		ctx = t.propagator.Extract(ctx, propagation.MapCarrier(first.Headers))
	}
	var links []trace.Link
	for _, d := range ds {
		if origin := t.origin(&d.Message); origin.IsValid() {
			links = append(links, trace.Link{SpanContext: origin})
		}
	}
	ctx, span, done := t.start(ctx, &t.process, first.Topic, len(ds), links, semconv.MessagingConsumerGroupName(group))
	describe(span, &first.Message, len(ds))
	span.SetAttributes(partition(first.Partition), attribute.Int("ordmq.attempt", first.Attempt))
	return ctx, done
}

func (t *Telemetry) origin(m *ordered.Message) trace.SpanContext {
	return trace.SpanContextFromContext(t.propagator.Extract(context.Background(), propagation.MapCarrier(m.Headers)))
}

// start begins an operation on n messages. Its attributes go on metrics too, so
// they must have few values.
func (t *Telemetry) start(ctx context.Context, op *operation, topic string, n int, links []trace.Link,
	attrs ...attribute.KeyValue,
) (context.Context, trace.Span, func(error)) {
	name, began := op.kind.Value.AsString(), time.Now()
	attrs = append(attrs, t.system, op.kind, semconv.MessagingOperationName(name), semconv.MessagingDestinationName(topic))
	ctx, span := t.tracer.Start(ctx, name+" "+topic,
		trace.WithSpanKind(op.spanKind), trace.WithAttributes(attrs...), trace.WithLinks(links...))
	return ctx, span, func(err error) {
		if err != nil {
			errorType := semconv.ErrorType(err)
			attrs = append(attrs, errorType)
			span.SetAttributes(errorType)
			span.SetStatus(codes.Error, text(err.Error()))
		}
		span.End()
		set := metric.WithAttributes(attrs...)
		op.messages.Add(ctx, int64(n), set)
		op.duration.Record(ctx, time.Since(began).Seconds(), set)
	}
}

func describe(span trace.Span, first *ordered.Message, n int) {
	switch {
	case !span.IsRecording():
	case n > 1:
		span.SetAttributes(semconv.MessagingBatchMessageCount(n))
	default:
		span.SetAttributes(semconv.MessagingMessageID(text(first.ID)), attribute.String("ordmq.key", text(first.Key)))
	}
}

func partition(n int) attribute.KeyValue {
	return semconv.MessagingDestinationPartitionID(strconv.Itoa(n))
}

// text makes s fit for OTLP, which carries only UTF-8.
func text(s string) string { return strings.ToValidUTF8(s, "\uFFFD") }

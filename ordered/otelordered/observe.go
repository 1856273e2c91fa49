package otelordered

import (
	"context"
	"errors"
	"fmt"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	semconv "go.opentelemetry.io/otel/semconv/v1.44.0"

	"github.com/orderedmq/orderedmq/ordered"
)

// lagTimeout keeps a broker that is down from holding up a collection.
const lagTimeout = 2 * time.Second

// ObserveConsumer reports c's counters, gauges and lag at each collection, until
// the result is unregistered. It costs nothing for each message, and asks the
// broker for the lag once in each collection.
func (t *Telemetry) ObserveConsumer(c *ordered.Consumer) (metric.Registration, error) {
	in := &instruments{meter: t.meter}
	var (
		settled        = in.counter("consumer.settled", "{message}", "Messages settled, by outcome.")
		failures       = in.counter("consumer.failures", "{attempt}", "Attempts that failed.")
		inFlight       = in.level("consumer.in_flight", "{call}", "Handler calls that are running.")
		buffered       = in.level("consumer.buffered", "{message}", "Messages in the window.")
		bufferedBytes  = in.level("consumer.buffered_size", "By", "Size of the messages in the window.")
		stuckKeys      = in.level("consumer.stuck_keys", "{key}", "Keys that cannot go on.")
		parkedKeys     = in.level("consumer.parked_keys", "{key}", "Keys whose backlog is in the store.")
		parkedMessages = in.level("consumer.parked_messages", "{message}", "Messages that wait in the store.")
		partitions     = in.level("consumer.partitions", "{partition}", "Partitions owned.")
		ready          = in.level("consumer.ready", "{consumer}", "Consumers that are in touch with their group.")
		oldest         = in.gauge("consumer.oldest_age", "s", "How long the oldest buffered message or stuck key has waited.")
		lag            = in.gauge("consumer.lag", "{message}", "Messages that the group has not committed.")
	)
	return in.register(func(ctx context.Context, o metric.Observer) {
		s := c.Stats()
		whose := metric.WithAttributes(t.system, semconv.MessagingDestinationName(s.Topic), semconv.MessagingConsumerGroupName(s.Group))
		for name, n := range map[string]uint64{
			"applied": s.Applied, "duplicate": s.Duplicates, "filtered": s.Filtered,
			"discarded": s.Discarded, "dead_lettered": s.DeadLettered, "skipped": s.Skipped,
		} {
			o.ObserveInt64(settled, int64(n), whose, outcome(name))
		}
		o.ObserveInt64(failures, int64(s.Failures), whose)
		o.ObserveInt64(inFlight, int64(s.InFlight), whose)
		o.ObserveInt64(buffered, int64(s.Buffered), whose)
		o.ObserveInt64(bufferedBytes, int64(s.BufferedBytes), whose)
		o.ObserveInt64(stuckKeys, int64(s.StuckKeys), whose)
		o.ObserveInt64(parkedKeys, int64(s.ParkedKeys), whose)
		o.ObserveInt64(parkedMessages, s.ParkedMessages, whose)
		o.ObserveInt64(partitions, int64(len(s.Partitions)), whose)
		o.ObserveInt64(ready, map[bool]int64{true: 1}[s.Ready], whose)
		o.ObserveFloat64(oldest, s.Oldest.Seconds(), whose)

		ctx, cancel := context.WithTimeout(ctx, lagTimeout)
		defer cancel()
		lags, err := c.Lag(ctx)
		if err != nil { // Returning it would fail the collection, just when the rest is needed.
			otel.Handle(fmt.Errorf("otelordered: read the lag: %w", err))
		}
		for p, l := range lags {
			o.ObserveFloat64(lag, float64(l.Messages), whose, metric.WithAttributes(partition(p)))
		}
	})
}

// ObserveProducer reports the counters and gauges of p, a producer for topic,
// until the result is unregistered. Unlike the hooks, they show what became of
// the messages of SendAsync.
func (t *Telemetry) ObserveProducer(p *ordered.Producer, topic string) (metric.Registration, error) {
	in := &instruments{meter: t.meter}
	var (
		finished   = in.counter("producer.finished", "{message}", "Messages whose fate is decided, by outcome.")
		retries    = in.counter("producer.retries", "{batch}", "Batches that had to be sent again.")
		buffered   = in.level("producer.buffered", "{message}", "Messages accepted but not yet confirmed.")
		pausedKeys = in.level("producer.paused_keys", "{key}", "Keys that wait for Resume.")
	)
	whose := metric.WithAttributes(t.system, semconv.MessagingDestinationName(topic))
	return in.register(func(_ context.Context, o metric.Observer) {
		s := p.Stats()
		o.ObserveInt64(finished, int64(s.Sent), whose, outcome("sent"))
		o.ObserveInt64(finished, int64(s.Failed), whose, outcome("failed"))
		o.ObserveInt64(retries, int64(s.Retries), whose)
		o.ObserveInt64(buffered, int64(s.Buffered), whose)
		o.ObserveInt64(pausedKeys, int64(s.PausedKeys), whose)
	})
}

func outcome(name string) metric.ObserveOption {
	return metric.WithAttributes(attribute.String("ordmq.outcome", name))
}

// instruments collects those that one callback observes.
type instruments struct {
	meter metric.Meter
	all   []metric.Observable
	err   error
}

func (in *instruments) counter(name, unit, description string) metric.Int64Observable {
	i, err := in.meter.Int64ObservableCounter("ordmq."+name, metric.WithUnit(unit), metric.WithDescription(description))
	in.add(i, err)
	return i
}

// level is a quantity that adds up over instances.
func (in *instruments) level(name, unit, description string) metric.Int64Observable {
	i, err := in.meter.Int64ObservableUpDownCounter("ordmq."+name, metric.WithUnit(unit), metric.WithDescription(description))
	in.add(i, err)
	return i
}

func (in *instruments) gauge(name, unit, description string) metric.Float64Observable {
	i, err := in.meter.Float64ObservableGauge("ordmq."+name, metric.WithUnit(unit), metric.WithDescription(description))
	in.add(i, err)
	return i
}

func (in *instruments) add(i metric.Observable, err error) {
	in.all, in.err = append(in.all, i), errors.Join(in.err, err)
}

func (in *instruments) register(observe func(context.Context, metric.Observer)) (metric.Registration, error) {
	if in.err != nil {
		return nil, fmt.Errorf("otelordered: %w", in.err)
	}
	return in.meter.RegisterCallback(func(ctx context.Context, o metric.Observer) error {
		observe(ctx, o)
		return nil
	}, in.all...)
}

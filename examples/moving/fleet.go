package main

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/orderedmq/orderedmq/ordered"
)

// fleet is the running processes. The first error ends its context, after which
// its methods do nothing.
type fleet struct {
	ctx  context.Context //nolint:containedctx // The life of the processes.
	fail context.CancelCauseFunc
	shop *shop

	consumer                *ordered.Consumer
	stopConsumer, stopRelay func()
	stops                   []func()
	parked                  atomic.Uint64
}

func newFleet(ctx context.Context, shop *shop) *fleet {
	f := &fleet{shop: shop, stopConsumer: func() {}, stopRelay: func() {}}
	f.ctx, f.fail = context.WithCancelCause(ctx)
	return f
}

// move takes the traffic from one topic to another.
func (f *fleet) move(from, to ordered.Feed) {
	// 1. Consumers read both topics.
	f.deployConsumer(to, from)
	if f.err() != nil {
		return
	}

	// 2. Relays send to the new one. To make that hard, the consumer falls behind,
	// so that an order's later events can overtake its earlier ones.
	f.consumer.Pause()
	f.awaitTraffic(f.shop.written)
	f.deployRelay(to)
	f.awaitTraffic(f.shop.written)
	f.consumer.Resume()

	// 3. Consumers leave the old one. RabbitMQ tells whether it is drained only
	// once they have, so they go back if it is not.
	for f.err() == nil {
		f.await(func(ctx context.Context) (bool, error) {
			lags, err := from.Client.Lag(ctx, from.Topic, f.shop.group())
			return !slices.ContainsFunc(lags, func(lag ordered.Lag) bool { return lag.Messages > 0 }), err
		})
		f.deployConsumer(to)
		if drained, err := from.Client.Drained(f.ctx, from.Topic, f.shop.group()); f.check(err) && drained {
			return
		}
		f.deployConsumer(to, from)
	}
}

// deployConsumer starts a consumer, and then stops the one before it.
func (f *fleet) deployConsumer(home ordered.Feed, also ...ordered.Feed) {
	consumer, err := home.Client.Consumer(f.ctx, home.Topic, ordered.ConsumerConfig{Group: f.shop.group(), Sequenced: true, Also: also})
	if !f.check(err) {
		return
	}
	defer f.stopConsumer()
	f.consumer = consumer
	f.stopConsumer = f.start(func(ctx context.Context) error {
		defer func() { f.parked.Add(consumer.Stats().Parked) }()
		return consumer.Consume(ctx, f.shop.bill())
	})
}

// deployRelay starts a relay, and then stops the one before it.
func (f *fleet) deployRelay(home ordered.Feed) {
	producer, err := home.Client.Producer(f.ctx, home.Topic, ordered.ProducerConfig{})
	if !f.check(err) {
		return
	}
	defer f.stopRelay()
	f.stopRelay = f.start(func(ctx context.Context) error { return f.shop.outbox.Relay(ctx, producer) })
}

// start runs a process, until stop cancels its context and waits for it.
func (f *fleet) start(process func(context.Context) error) (stop func()) {
	ctx, cancel := context.WithCancel(f.ctx)
	var running sync.WaitGroup
	running.Go(func() { f.check(process(ctx)) })
	stop = func() { cancel(); running.Wait() }
	f.stops = append(f.stops, stop)
	return stop
}

func (f *fleet) stopAll() {
	for _, stop := range f.stops {
		stop()
	}
}

// awaitTraffic waits until a count of events has grown by a few for each order.
func (f *fleet) awaitTraffic(count func(context.Context) (int64, error)) {
	before, err := count(f.ctx)
	f.check(err)
	f.await(func(ctx context.Context) (bool, error) {
		now, err := count(ctx)
		return now >= before+3*orders, err
	})
}

func (f *fleet) await(condition func(context.Context) (bool, error)) {
	for f.err() == nil {
		if done, err := condition(f.ctx); !f.check(err) || done {
			return
		}
		time.Sleep(50 * time.Millisecond)
	}
}

// check reports whether err is nil, and otherwise fails the fleet with it.
func (f *fleet) check(err error) bool {
	if err != nil {
		f.fail(err)
	}
	return err == nil
}

func (f *fleet) err() error { return context.Cause(f.ctx) }

package node

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime"
	"sync"
	"time"

	"github.com/orderedmq/orderedmq/conformance/internal/effects"
	"github.com/orderedmq/orderedmq/conformance/internal/history"
	"github.com/orderedmq/orderedmq/internal/netfault"
	"github.com/orderedmq/orderedmq/ordered"
)

const (
	minBackoff = 2 * time.Millisecond
	maxBackoff = 50 * time.Millisecond
	// Latency is what the Delay command adds to each write.
	Latency = 60 * time.Millisecond
)

// worker is the consumer's side of a Node.
type worker struct {
	spec   Spec
	signal func(signal)
	logger *slog.Logger
	// alone says that the process runs nothing else, so its memory counts.
	alone bool

	ctx, consuming context.Context
	stop           context.CancelFunc

	tap                 tap
	brokerNet, storeNet netfault.Network
	holding, sick       gate
	poisoned            sync.Once
	doomed              sync.Map

	mu       sync.Mutex
	commit   string // the store's Traits.Commit
	baseline usage
}

func newWorker(ctx context.Context, spec Spec, logger *slog.Logger, send func(signal)) *worker {
	w := &worker{spec: spec, signal: send, logger: logger.With("node", spec.Name), ctx: ctx}
	w.consuming, w.stop = context.WithCancel(ctx)
	w.tap.emit, w.tap.claims = w.emit, map[queue]*claim{}
	w.sick.shut(false)
	if spec.Behaviour.HoldAll {
		w.holding.shut(false)
	}
	return w
}

func (w *worker) emit(e history.Event) {
	if e.Node = w.spec.Name; e.Time == 0 {
		e.Time = Now()
	}
	w.signal(signal{Event: e})
}

func (w *worker) caught() { w.signal(signal{Held: true}) }

// fired returns a function that records a fault.
func (w *worker) fired(f history.Fault) func() {
	return func() { w.emit(history.Event{Kind: history.Injected, Fault: f}) }
}

func (w *worker) run() error {
	defer w.stop()
	config := w.consumerConfig()
	handler := ordered.Handler(ordered.HandlerFunc(func(ctx context.Context, d *ordered.Delivery) error {
		return w.handle(ctx, d, func() error { return nil })
	}))
	if w.spec.Handler != nil {
		handler = w.spec.Handler
	}
	if w.spec.Store != "" {
		store, err := effects.Open(w.ctx, effects.Target{URL: w.spec.Store, Name: w.spec.StoreName, Dialer: w.storeNet.Dial})
		if err != nil {
			return fmt.Errorf("open the store: %w", err)
		}
		defer store.Close()
		handler = store.Once(w.handle)
		if (w.spec.Parking || w.spec.Sequenced) && !store.Ledger.Traits().Durable {
			config.Parking = ordered.ParkingOn
		}
		w.mu.Lock()
		w.commit = store.Commit
		w.mu.Unlock()
	}

	var feeds []ordered.Feed
	for i, f := range w.spec.Feeds {
		client, err := w.tap.open(w.ctx, i, w.clientConfig(f))
		if err != nil {
			return err
		}
		defer w.close(client)
		feeds = append(feeds, ordered.Feed{Client: client, Topic: f.Topic()})
	}
	if w.spec.Probe {
		return probe(w.ctx, feeds[0], config.Group)
	}
	config.Also = feeds[1:]
	consumer, err := feeds[0].Client.Consumer(w.ctx, feeds[0].Topic, config)
	if err != nil {
		return err
	}
	return w.consume(consumer, handler)
}

func (w *worker) close(client *ordered.Client) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(w.ctx), w.spec.DrainTimeout)
	defer cancel()
	_ = client.Close(ctx) // The history shows what a failure here leads to.
}

func (w *worker) clientConfig(f Feed) ordered.Config {
	config := ordered.Config{URL: f.URL, Logger: w.logger}
	if w.spec.Network {
		config.Dialer = w.brokerNet.Dial
	}
	if w.spec.Handler != nil {
		config.Hooks.Handle = w.aroundHandler
	}
	return config
}

func (w *worker) consumerConfig() ordered.ConsumerConfig {
	s := &w.spec
	config := ordered.ConsumerConfig{
		Group: s.Feeds[0].Group, Tags: s.Tags, Concurrency: s.Concurrency, Sequenced: s.Sequenced,
		Window: s.Window, WindowBytes: s.WindowBytes, HandlerTimeout: s.HandlerTimeout, DrainTimeout: s.DrainTimeout,
		MinBackoff: minBackoff, MaxBackoff: maxBackoff, MaxAttempts: s.MaxAttempts,
	}
	if s.DeadLetter != "" {
		config.DeadLetter = DeadLetters(s).Topic()
	}
	return config
}

// DeadLetters returns the consumer's dead-letter topic.
func DeadLetters(s *Spec) Feed {
	return Feed{URL: s.Feeds[0].URL, Name: s.DeadLetter, Partitions: 1, Group: s.DeadLetter}
}

func (w *worker) consume(consumer *ordered.Consumer, handler ordered.Handler) error {
	if w.alone {
		w.mu.Lock()
		w.baseline = measure()
		w.mu.Unlock()
	}
	result := make(chan error, 1)
	go func() { result <- consumer.Consume(w.consuming, handler) }()
	poll := time.NewTicker(10 * time.Millisecond)
	defer poll.Stop()
	for {
		select {
		case <-poll.C:
			if consumer.Ready() {
				poll.Stop()
				w.fired(history.Join)()
				w.signal(signal{Ready: true})
			}
		case err := <-result:
			switch {
			case w.tap.aborted.Load() || errors.Is(err, ordered.ErrDrainIncomplete):
				return nil // The claims' events tell what was left undone.
			case err == nil && w.consuming.Err() == nil:
				return errors.New("the consumer stopped by itself")
			case err == nil:
				w.fired(history.Leave)()
			}
			return err
		}
	}
}

// errNoBacklog is the result of a probe that does not see its parent's message.
var errNoBacklog = errors.New("the broker is inside the process")

func probe(ctx context.Context, f ordered.Feed, group string) error {
	if _, err := f.Client.Declare(ctx, f.Topic); err != nil {
		return err
	}
	for range 20 { // A broker's count may trail what it has acknowledged.
		lags, err := f.Client.Lag(ctx, f.Topic, group)
		if err != nil {
			return err
		}
		for _, lag := range lags {
			if lag.Messages > 0 {
				return nil
			}
		}
		time.Sleep(50 * time.Millisecond)
	}
	return errNoBacklog
}

func (w *worker) obey(c Command) {
	switch c {
	case Stop:
		w.stop()
	case Forget:
		w.tap.forgetful.Store(true)
	case Abort:
		w.stop()
		w.tap.abort()
	case Hold, Fail:
		w.holding.shut(c == Fail)
	case Resume:
		w.holding.open()
	case Cure:
		w.sick.open()
	case Measure:
		w.sample()
	case Cut:
		if w.brokerNet.Cut() > 0 {
			w.fired(history.Cut)()
		}
	case Delay:
		w.brokerNet.Delay(Latency, w.fired(history.Delay))
	case DropReply:
		w.brokerNet.DropReply(netfault.Containing(""), w.fired(history.DropReply))
	case Silence:
		w.brokerNet.Silence()
		w.fired(history.Silence)()
	case StoreDown:
		if w.storeNet.Down() > 0 {
			w.fired(history.StoreOutage)()
		}
	case CutCommit:
		w.mu.Lock()
		defer w.mu.Unlock()
		w.storeNet.DropReply(netfault.Containing(w.commit), w.fired(history.CommitCut))
	case Heal:
		w.brokerNet.Heal()
		w.storeNet.Heal()
	}
}

// What a process may use beyond its window and workers, for the driver's
// connections and read-ahead.
const (
	spareBytes      = 48 << 20
	spareGoroutines = 200
)

type usage struct{ heap, goroutines int64 }

func measure() usage {
	runtime.GC()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return usage{int64(stats.HeapAlloc), int64(runtime.NumGoroutine())}
}

func (w *worker) sample() {
	s := &w.spec
	sample := func(what string, value int64, limit int) {
		w.emit(history.Event{Kind: history.Sample, Note: what, Value: value, Limit: int64(limit)})
	}
	if s.Behaviour.HoldAll { // Nothing is settled, so all that was fetched is held.
		// Twice the window leaves room for fetches that were under way.
		sample("messages in its window", w.tap.fetchedMessages.Load(), 2*s.Window)
		sample("bytes in its window", w.tap.fetchedBytes.Load(), 2*s.WindowBytes)
	}
	if w.alone {
		now := measure()
		w.mu.Lock()
		defer w.mu.Unlock()
		sample("more bytes of live heap", now.heap-w.baseline.heap, 2*s.WindowBytes+spareBytes)
		sample("more goroutines", now.goroutines-w.baseline.goroutines, s.Concurrency+spareGoroutines)
	}
}

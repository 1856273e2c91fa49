package scenario

import (
	"context"
	cryptorand "crypto/rand"
	"errors"
	"fmt"
	"math/rand/v2"
	"runtime"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/orderedmq/orderedmq/conformance/internal/effects"
	"github.com/orderedmq/orderedmq/conformance/internal/history"
	"github.com/orderedmq/orderedmq/conformance/internal/node"
	"github.com/orderedmq/orderedmq/ordered"
	"github.com/orderedmq/orderedmq/ordered/ledger"
)

// run is one execution of a scenario. As in a test, a method that fails ends
// its goroutine, so that a script reads as a list of steps.
//
// Only the script's goroutine may use a run, except to send and to record.
type run struct {
	*Suite
	*recorder
	ctx  context.Context //nolint:containedctx // A run is a single call, spread over methods.
	fail context.CancelCauseFunc
	// name is unique, and starts the name of all that the run creates.
	name string
	dice *rand.Rand

	// spec describes the consumers to come.
	spec node.Spec
	// processes says whether they are child processes.
	processes bool
	consumers []*node.Node // running
	started   int
	store     *effects.Store

	client *ordered.Client
	// main is the first producer.
	main      *producer
	producers int
	numbersMu sync.Mutex
	numbers   map[string]uint64 // each key's latest

	quiet      chan struct{} // closed to end the traffic
	endTraffic func()
	traffic    sync.WaitGroup

	planned   []history.Fault
	notTested []string
	skipped   bool
	// strict says that nothing in the run excuses an unfinished drain.
	strict bool
	// stalls say what the run waited for in vain.
	stalls   []string
	drained  bool
	cleanups []func(context.Context) error
}

// execute gives script a new run, and removes what it created.
func (s *Suite) execute(ctx context.Context, scenario string, seed uint64, script func(*run)) error {
	name := "ordmq_conf_" + strings.ToLower(cryptorand.Text()[:10]) + "_" + strings.ReplaceAll(scenario, "-", "_")
	r := &run{
		Suite: s, recorder: newRecorder(), name: name, dice: rand.New(rand.NewPCG(seed, 0)),
		numbers: map[string]uint64{}, quiet: make(chan struct{}),
		spec: node.Spec{
			Feeds:       []node.Feed{{URL: s.URL, Name: name, Partitions: 4, Group: name, Scope: name}},
			Concurrency: 64, DrainTimeout: s.Patience,
			Behaviour: node.Behaviour{Seed: seed, Delay: 30 * time.Millisecond, Errors: 0.02},
		},
	}
	r.endTraffic = sync.OnceFunc(func() { close(r.quiet) })
	r.ctx, r.fail = context.WithCancelCause(ctx)
	r.step(func() { script(r) })
	errs := []error{context.Cause(r.ctx)}
	r.fail(nil)
	r.traffic.Wait()

	// Cleaning up goes on after Ctrl-C.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), max(s.Patience, time.Minute))
	defer cancel()
	for _, cleanup := range slices.Backward(r.cleanups) {
		errs = append(errs, cleanup(ctx))
	}
	return errors.Join(errs...)
}

// step runs f on a goroutine that f may end.
func (*run) step(f func()) {
	var wg sync.WaitGroup
	wg.Go(f)
	wg.Wait()
}

func (r *run) cleanup(what string, f func(context.Context) error) {
	r.cleanups = append(r.cleanups, func(ctx context.Context) error {
		if err := f(ctx); err != nil {
			return fmt.Errorf("%s: %w", what, err)
		}
		return nil
	})
}

// must ends the whole run if err is not nil.
func (r *run) must(what string, err error) {
	if err != nil {
		r.fail(fmt.Errorf("%s: %w", what, err))
		runtime.Goexit()
	}
}

// plan names faults that must fire for the run to count.
func (r *run) plan(faults ...history.Fault) { r.planned = append(r.planned, faults...) }

func (r *run) inject(f history.Fault, target string) {
	r.record(history.Event{Kind: history.Injected, Fault: f, Node: target})
}

// omit notes something that cannot be tested here.
func (r *run) omit(what, why string) { r.notTested = append(r.notTested, what+", because "+why) }

// skipIf leaves the whole scenario out if there is a reason to.
func (r *run) skipIf(why string) {
	if why != "" {
		r.omit("the whole scenario", why)
		r.skipped = true
		runtime.Goexit()
	}
}

func (r *run) topic() ordered.Topic { return r.spec.Feeds[0].Topic() }

func (r *run) scope() ledger.Scope { return ledger.Scope{Group: r.name, Topic: r.name} }

// open returns a client that lasts as long as the run.
func (r *run) open(config ordered.Config) *ordered.Client {
	config.Logger = r.logger().With("node", r.name)
	client, err := ordered.OpenConfig(r.ctx, config)
	r.must("connect", err)
	r.cleanup("disconnect", client.Close)
	return client
}

// declare creates a topic that lasts as long as the run.
func (r *run) declare(client *ordered.Client, t ordered.Topic) ordered.Topic {
	r.cleanup("delete topic "+t.Name, func(ctx context.Context) error { return client.DeleteTopic(ctx, t) })
	_, err := client.Declare(r.ctx, t)
	r.must("create a topic", err)
	return t
}

// begin creates the run's topic and its first producer.
func (r *run) begin() {
	r.client = r.open(ordered.Config{URL: r.URL})
	r.main = r.producerOn(r.client, r.declare(r.client, r.topic()))
}

const pollInterval = 10 * time.Millisecond

// within waits for done, and reports false once it has waited for limit since
// the value of progress last changed.
func (r *run) within(limit time.Duration, progress func() int, done func() bool) bool {
	last, since := progress(), time.Now()
	for !done() {
		r.pause(pollInterval)
		if now := progress(); now != last {
			last, since = now, time.Now()
		} else if time.Since(since) > limit {
			return done()
		}
	}
	return true
}

func noProgress() int { return 0 }

// await waits for something that the script cannot go on without.
func (r *run) await(what string, done func() bool) {
	if !r.within(r.Patience, noProgress, done) {
		r.stall(what)
	}
}

// stall ends the script. The run still heals and drains, since the reason may
// well be a violation.
func (r *run) stall(what string) {
	r.stalls = append(r.stalls, fmt.Sprintf("waited %v in vain for %s", r.Patience, what))
	runtime.Goexit()
}

// pause lets time pass, to give a fault room. No result depends on how much.
func (r *run) pause(d time.Duration) {
	select {
	case <-time.After(d):
	case <-r.ctx.Done():
		runtime.Goexit()
	}
}

// settled waits for the messages sent so far, except those of some keys, for as
// long as any of them gets done. It reports whether all did.
func (r *run) settled(limit time.Duration, except ...string) bool {
	waiting := r.outstanding(except)
	return r.within(limit, func() int { return len(waiting) }, func() bool {
		waiting = r.dropSettled(waiting)
		return len(waiting) == 0
	})
}

// catchUp waits until the messages sent so far are settled.
func (r *run) catchUp() {
	if !r.settled(r.Patience) {
		r.stall("the consumers to catch up")
	}
}

// awaitFault waits until a fault fires because of provoke.
func (r *run) awaitFault(f history.Fault, provoke func()) {
	r.plan(f)
	before := r.fired(f)
	provoke()
	r.await("the fault "+string(f), func() bool { return r.fired(f) > before })
}

package scenario

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/orderedmq/orderedmq/conformance/internal/effects"
	"github.com/orderedmq/orderedmq/conformance/internal/node"
	"github.com/orderedmq/orderedmq/conformance/internal/report"
	"github.com/orderedmq/orderedmq/internal/netfault"
	"github.com/orderedmq/orderedmq/ordered"
)

// Broker can kill and restart the broker under test.
type Broker interface {
	Kill() error
	Restart(ctx context.Context) error
}

// Sizes are the parts of the workloads that a profile scales.
type Sizes struct {
	// Churn and Parked count messages, and Backlog bytes.
	Churn, Parked, Backlog int
	// Rounds is how often a scenario repeats its slow faults.
	Rounds int
}

// Suite is a broker and a store, ready for scenarios once Probe has succeeded.
type Suite struct {
	URL, Store string
	MoveTo     []string
	Broker     Broker
	Sizes      Sizes
	Patience   time.Duration
	InProcess  bool
	// Log takes the logs of all clients. It must be safe for concurrent use.
	Log io.Writer

	// noProcesses and noDialer say why such faults are impossible, if they are.
	noProcesses, noDialer string
}

// Probe checks that the broker and the store work, and finds out which faults
// can be injected.
func (s *Suite) Probe(ctx context.Context) error {
	return s.execute(ctx, "probe", 0, func(r *run) {
		r.openStore()
		r.begin()
		s.noDialer = r.probeDialer()
		if s.InProcess {
			s.noProcesses = "child processes are turned off"
			return
		}
		r.send(r.main, r.next("probe"))
		s.noProcesses = r.probeChild()
	})
}

// probeDialer returns why the suite cannot get at the connections, or "".
func (r *run) probeDialer() string {
	var net netfault.Network
	client, err := ordered.OpenConfig(r.ctx, ordered.Config{URL: r.URL, Dialer: net.Dial, Logger: r.logger()})
	if errors.Is(err, ordered.ErrConfig) {
		return "the driver refuses a dialer with these settings"
	}
	r.must("connect", err)
	r.must("disconnect", client.Close(r.ctx))
	if !net.Dialed() {
		return "the driver opens no connection through Target.Dial"
	}
	return ""
}

// probeChild returns why a child process cannot share the broker, or "".
func (r *run) probeChild() string {
	spec := r.spec
	spec.Probe = true
	ctx, cancel := context.WithTimeout(r.ctx, r.Patience)
	defer cancel()
	child, err := node.Spawn(ctx, spec, r.Log, r.record)
	if err == nil {
		<-child.Done()
		err = child.Err()
	}
	if err != nil {
		return fmt.Sprintf("no child process can take part: %.300s", err)
	}
	return ""
}

// sideBySide bounds the scenarios that run at once, and so the connections.
const sideBySide = 10

// Round calls visit for each scenario, side by side where they allow it.
func Round(scenarios []Scenario, visit func(Scenario)) {
	var group errgroup.Group
	group.SetLimit(sideBySide)
	for _, sc := range scenarios {
		if !sc.alone {
			group.Go(func() error { visit(sc); return nil })
		}
	}
	_ = group.Wait()
	for _, sc := range scenarios {
		if sc.alone {
			visit(sc)
		}
	}
}

// Play runs one scenario and judges it.
func (s *Suite) Play(ctx context.Context, sc Scenario, seed uint64) *report.Result {
	result := &report.Result{Name: sc.Name, Guarantees: sc.guarantees, Seed: seed}
	began := time.Now()
	var played *run
	err := s.execute(ctx, sc.Name, seed, func(r *run) {
		played = r
		r.step(func() { sc.script(r) })
		if !r.skipped {
			r.step(r.finish)
		}
	})
	if err != nil {
		result.Errors = append(result.Errors, err.Error())
	}
	if result.NotTested = played.notTested; !played.skipped {
		played.judge(result)
	}
	result.Duration = time.Since(began)
	return result
}

func (s *Suite) logger() *slog.Logger { return slog.New(slog.NewTextHandler(s.Log, nil)) }

// openStore makes the run's consumers apply their effects under dedup.Once.
func (r *run) openStore() {
	store, err := effects.Open(r.ctx, effects.Target{URL: r.Store, Name: r.name})
	r.must("open the store", err)
	r.store, r.spec.Store, r.spec.StoreName = store, r.Store, r.name
	// A store has far fewer connections to give than a broker has partitions.
	r.spec.Concurrency = 8
	r.cleanup("close the store", func(context.Context) error { return store.Close() })
	r.cleanup("remove the effects", func(ctx context.Context) error { return store.Remove(ctx, r.keysTried()) })
	r.cleanup("remove the markers", func(ctx context.Context) error { return store.Ledger.Forget(ctx, r.scope()) })
}

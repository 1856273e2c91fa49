package conformance

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/orderedmq/orderedmq/backend"
	"github.com/orderedmq/orderedmq/conformance/internal/effects"
	"github.com/orderedmq/orderedmq/conformance/internal/report"
	"github.com/orderedmq/orderedmq/conformance/internal/scenario"
	"github.com/orderedmq/orderedmq/ordered"
)

// Config says what to test. Only URL is required.
type Config struct {
	// URL names the broker, as for [ordered.Open].
	URL string
	// Store is the URL of the store that effects go to; see [RegisterStore].
	// The default, mem://, is inside the process, so the scenarios that use it
	// can only simulate kills and freezes.
	Store string
	// MoveTo names the brokers that the scenario "move" goes on to. By default
	// it moves to a second topic on the same broker.
	MoveTo []string
	// Broker lets the suite kill and restart the broker.
	Broker Broker

	// Profile defaults to [Quick].
	Profile Profile
	// Soak repeats the scenarios, with new seeds, until this time has passed.
	Soak time.Duration
	// Scenarios chooses some by name. The default is all.
	Scenarios []string
	// Seed decides the workloads and the faults. The default is a random one.
	Seed uint64
	// Patience is how long a scenario waits without any progress before it takes
	// a message for lost. It must exceed the time that the broker needs to
	// replace a dead consumer. The default is two minutes.
	Patience time.Duration
	// InProcess forbids child processes.
	InProcess bool

	// Progress gets a line as each scenario ends.
	Progress io.Writer
	// Log gets the logs of the producers and consumers under test.
	Log io.Writer
}

// Broker controls the broker under test. The servers of package brokers do.
type Broker interface {
	// Kill ends the broker without warning.
	Kill() error
	// Restart starts it on its old data and address, and waits until it serves.
	Restart(ctx context.Context) error
}

// Profile is a size of the workloads.
type Profile string

// The profiles. Each runs every scenario.
const (
	// Smoke is for working on a driver.
	Smoke Profile = "smoke"
	// Quick sends 100,000 messages through its largest scenario.
	Quick Profile = "quick"
	// Full also parks 200,000 messages, and injects each fault several times.
	Full Profile = "full"
)

var profiles = map[Profile]scenario.Sizes{
	Smoke: {Churn: 5_000, Parked: 1_000, Backlog: 16 << 20, Rounds: 1},
	Quick: {Churn: 100_000, Parked: 3_000, Backlog: 96 << 20, Rounds: 1},
	Full:  {Churn: 100_000, Parked: 200_000, Backlog: 256 << 20, Rounds: 3},
}

// Scenario describes one of the suite's scenarios.
type Scenario struct {
	Name  string `json:"name"`
	About string `json:"about"`
}

// Scenarios lists the suite's scenarios.
func Scenarios() []Scenario {
	list := make([]Scenario, len(scenario.All))
	for i, sc := range scenario.All {
		list[i] = Scenario{sc.Name, sc.About}
	}
	return list
}

// plan is a valid Config, with its defaults.
type plan struct {
	suite     *scenario.Suite
	scenarios []scenario.Scenario
	report    *Report
	progress  io.Writer
}

func (c Config) plan() (*plan, error) {
	profile := Profile(strings.ToLower(string(cmp.Or(c.Profile, Quick))))
	sizes, known := profiles[profile]
	switch {
	case !known:
		return nil, invalid("the profile is %q, want smoke, quick or full", c.Profile)
	case c.URL == "":
		return nil, invalid("the broker's URL is empty")
	case c.Soak < 0 || c.Patience < 0:
		return nil, invalid("the soak time and the patience must not be negative")
	}
	target, err := backend.ParseURL(c.URL)
	if err != nil {
		return nil, fmt.Errorf("conformance: %w", err)
	}
	scenarios, err := chooseScenarios(c.Scenarios)
	if err != nil {
		return nil, err
	}
	store := cmp.Or(c.Store, "mem://")
	return &plan{
		scenarios: scenarios, progress: cmp.Or(c.Progress, io.Discard),
		suite: &scenario.Suite{
			URL: c.URL, Store: store, MoveTo: c.MoveTo, Broker: c.Broker, Sizes: sizes, InProcess: c.InProcess,
			Patience: cmp.Or(c.Patience, 2*time.Minute), Log: &lockedWriter{w: cmp.Or(c.Log, io.Discard)},
		},
		report: &Report{
			Version: report.Version, Broker: target.Scheme + "://" + strings.Join(target.Hosts, ","), Store: effects.Scheme(store),
			Profile: string(profile), Seed: cmp.Or(c.Seed, 1+rand.Uint64N(1e9)), Started: time.Now(),
		},
	}, nil
}

func chooseScenarios(names []string) ([]scenario.Scenario, error) {
	if len(names) == 0 {
		return scenario.All, nil
	}
	var known []string
	for _, sc := range scenario.All {
		known = append(known, sc.Name)
	}
	chosen := map[string]bool{}
	for _, name := range names {
		name = strings.ToLower(strings.TrimSpace(name))
		if !slices.Contains(known, name) {
			return nil, invalid("there is no scenario %q; there are %s", name, strings.Join(known, ", "))
		}
		chosen[name] = true
	}
	return slices.DeleteFunc(slices.Clone(scenario.All), func(sc scenario.Scenario) bool { return !chosen[sc.Name] }), nil
}

func invalid(format string, args ...any) error {
	return fmt.Errorf("conformance: %w: %s", ordered.ErrConfig, fmt.Sprintf(format, args...))
}

type lockedWriter struct {
	mu sync.Mutex
	w  io.Writer
}

func (l *lockedWriter) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.w.Write(p)
}

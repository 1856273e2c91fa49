// Package conformance tests that a broker, its driver and a store keep the
// library's guarantees. Each scenario runs a workload under faults, records what
// happens, heals, drains, and checks the record.
//
//	func TestBroker(t *testing.T) {
//		conformance.Run(t, conformance.Config{URL: "kafka://localhost:9092"})
//	}
//
// The suite creates topics and groups whose names start with "ordmq_conf_",
// removes them afterwards, and touches no others. A fault that it cannot inject
// is reported as not tested.
//
// To kill and freeze consumers, it starts the running program again as child
// processes. They know the drivers and stores that init functions register, and
// run no test. See [ServeChild] if there is a TestMain or no test at all.
package conformance

import (
	"context"
	"fmt"
	"os"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/orderedmq/orderedmq/conformance/internal/node"
	"github.com/orderedmq/orderedmq/conformance/internal/report"
	"github.com/orderedmq/orderedmq/conformance/internal/scenario"
)

// Report is the result of the suite. Passed reports whether every guarantee
// held. WriteTable, WriteJSON, WriteJUnit and WriteHTML each take an io.Writer
// and return an error.
type Report = report.Report

// Run runs the suite with a subtest for each scenario, and logs its table. The
// environment variable ORDMQ_CONFORMANCE_SEED replaces config.Seed.
func Run(t *testing.T, config Config) *Report {
	t.Helper()
	r, err := check(t.Context(), withSeedFromEnvironment(t, config), func(name string, play func() *report.Result) {
		t.Run(name, func(sub *testing.T) {
			result := play()
			result.Repeat = repeatCommand(result.Seed, t.Name()+"/"+name)
			switch {
			case !result.Passed():
				sub.Error("\n" + result.Failure())
			case result.Runs == 0:
				sub.Skip("not tested: ", result.NotTested[0])
			}
		})
	})
	if err != nil {
		t.Fatal(err)
	}
	if err := r.WriteTable(t.Output()); err != nil {
		t.Error(err)
	}
	return r
}

const seedVariable = "ORDMQ_CONFORMANCE_SEED"

func withSeedFromEnvironment(t *testing.T, config Config) Config {
	t.Helper()
	if text := os.Getenv(seedVariable); text != "" {
		var err error
		if config.Seed, err = strconv.ParseUint(text, 10, 64); err != nil {
			t.Fatalf("%s is %q, want a number", seedVariable, text)
		}
	}
	return config
}

func repeatCommand(seed uint64, test string) string {
	pattern := "^" + strings.ReplaceAll(regexp.QuoteMeta(test), "/", "$/^") + "$"
	return fmt.Sprintf("%s=%d go test -run '%s'", seedVariable, seed, strings.ReplaceAll(pattern, "'", `'\''`))
}

// Check runs the suite outside a test. An error means that it could not start,
// or that ctx ended; what it found is in the report.
func Check(ctx context.Context, config Config) (*Report, error) {
	return check(ctx, config, func(_ string, play func() *report.Result) { play() })
}

// check hands each scenario to around, which may choose not to play it.
func check(ctx context.Context, config Config, around func(name string, play func() *report.Result)) (*Report, error) {
	ServeChild() // A child that got this far must not start children of its own.
	p, err := config.plan()
	if err != nil {
		return nil, err
	}
	if err := p.suite.Probe(ctx); err != nil {
		return nil, fmt.Errorf("conformance: %w", err)
	}
	var mu sync.Mutex
	for seed := p.report.Seed; ctx.Err() == nil; seed++ {
		results := map[string]*report.Result{}
		scenario.Round(p.scenarios, func(sc scenario.Scenario) {
			if ctx.Err() != nil {
				return
			}
			around(sc.Name, func() *report.Result {
				result := p.suite.Play(ctx, sc, seed)
				result.Repeat = fmt.Sprintf("Config{Seed: %d, Scenarios: []string{%q}}", seed, sc.Name)
				mu.Lock()
				defer mu.Unlock()
				results[sc.Name] = result
				fmt.Fprintf(p.progress, "[%d/%d] %s\n", len(results), len(p.scenarios), result.Summary())
				return result
			})
		})
		ran := false
		for _, sc := range p.scenarios {
			if result := results[sc.Name]; result != nil {
				p.report.Add(result)
				ran = ran || result.Runs > 0
			}
		}
		if p.report.Duration = time.Since(p.report.Started); !ran || p.report.Duration >= config.Soak {
			break
		}
		fmt.Fprintf(p.progress, "so far: %s\n", p.report.Verdict())
	}
	if err := ctx.Err(); err != nil {
		return p.report, fmt.Errorf("conformance: %w", err)
	}
	return p.report, nil
}

// ServeChild turns this process into a consumer, and never returns, if the suite
// started it as one. Otherwise it does nothing.
//
// A program that calls [Check] calls ServeChild first in main. A test binary
// needs no call, but a TestMain that starts servers should make it first, or
// else each child starts them again.
func ServeChild() { node.ServeIfChild() }

// Package report holds the results of the suite, and writes them as a table,
// JSON, JUnit XML or an HTML page.
package report

import (
	"encoding/json"
	"io"
	"slices"
	"time"

	"github.com/orderedmq/orderedmq/conformance/internal/history"
)

// Version is the format of the JSON report.
const Version = 1

// Report is the result of a whole run.
type Report struct {
	Version int `json:"version"`
	// Broker and Store hold no credentials.
	Broker    string        `json:"broker"`
	Store     string        `json:"store"`
	Profile   string        `json:"profile"`
	Seed      uint64        `json:"seed"`
	Started   time.Time     `json:"started"`
	Duration  time.Duration `json:"duration_ns"`
	Scenarios []*Result     `json:"scenarios"`
}

// Result is what one scenario found, in all its runs.
type Result struct {
	Name string `json:"name"`
	// Guarantees are those that the scenario puts to the test.
	Guarantees []history.Guarantee `json:"guarantees"`
	// Runs is 0 if the scenario could not be tested.
	Runs     int                   `json:"runs"`
	Duration time.Duration         `json:"duration_ns"`
	Messages int                   `json:"messages"`
	Faults   map[history.Fault]int `json:"faults"`
	// NotTested says what was left out, and why.
	NotTested []string `json:"not_tested,omitempty"`
	// Errors are failures of the run itself, such as a fault that never fired.
	Errors     []string                  `json:"errors,omitempty"`
	Violations map[history.Guarantee]int `json:"violations"`
	// Findings show the first violation of each kind.
	Findings []Finding `json:"findings,omitempty"`
	// Seed and Repeat reproduce the first run that failed.
	Seed   uint64 `json:"seed"`
	Repeat string `json:"repeat,omitempty"`
}

// Finding is a violation with its evidence.
type Finding struct {
	history.Violation
	// History is the shortest that shows the violation.
	History []history.Event `json:"history"`
	// Faults are those that fired meanwhile.
	Faults []history.Event `json:"faults"`
}

// Judge checks the history of one run, and fills in what it shows.
func (r *Result) Judge(h *history.History) {
	r.Runs, r.Faults, r.Violations = 1, map[history.Fault]int{}, map[history.Guarantee]int{}
	for i := range h.Events {
		switch e := &h.Events[i]; e.Kind { //nolint:exhaustive // Only these are counted.
		case history.Send, history.SendFiltered:
			r.Messages++
		case history.Injected:
			r.Faults[e.Fault]++
		}
	}
	for _, v := range history.Check(h) {
		r.Violations[v.Guarantee]++
		if !slices.ContainsFunc(r.Findings, func(f Finding) bool { return f.Problem == v.Problem }) {
			short := history.Shrink(h, v)
			r.Findings = append(r.Findings, Finding{Violation: v, History: short, Faults: faultsDuring(h, short, v.Key)})
		}
	}
}

// faultsDuring returns the faults that fired during a key's short history: the
// first of each kind and target.
func faultsDuring(h *history.History, short []history.Event, key string) []history.Event {
	const most = 8
	// The store is read long after the events that filled it.
	short = slices.DeleteFunc(slices.Clone(short), func(e history.Event) bool { return e.Kind == history.Effect })
	var faults []history.Event
	for _, e := range h.Events {
		if len(short) == 0 || e.Time > short[len(short)-1].Time || len(faults) == most {
			break
		}
		if e.Kind == history.Injected && e.Time >= short[0].Time && (e.Key == "" || e.Key == key) &&
			!slices.ContainsFunc(faults, func(f history.Event) bool { return f.Fault == e.Fault && f.Node == e.Node }) {
			faults = append(faults, e)
		}
	}
	return faults
}

// Add merges the result of a run into that of the scenario's earlier runs.
func (r *Report) Add(run *Result) {
	i := slices.IndexFunc(r.Scenarios, func(s *Result) bool { return s.Name == run.Name })
	if i < 0 {
		r.Scenarios = append(r.Scenarios, run)
		return
	}
	sum := r.Scenarios[i]
	if sum.Passed() && !run.Passed() {
		sum.Seed, sum.Repeat, sum.Findings = run.Seed, run.Repeat, run.Findings
	}
	sum.Runs, sum.Duration, sum.Messages = sum.Runs+run.Runs, sum.Duration+run.Duration, sum.Messages+run.Messages
	sum.Errors = append(sum.Errors, run.Errors...)
	sum.Faults, sum.Violations = addCounts(sum.Faults, run.Faults), addCounts(sum.Violations, run.Violations)
}

func addCounts[K comparable](sum, more map[K]int) map[K]int {
	if sum == nil {
		return more
	}
	for k, n := range more {
		sum[k] += n
	}
	return sum
}

// Passed reports whether the scenario found nothing wrong and had no error.
func (r *Result) Passed() bool { return len(r.Violations) == 0 && len(r.Errors) == 0 }

// Passed reports whether some scenario ran, and all that ran passed.
func (r *Report) Passed() bool {
	return slices.ContainsFunc(r.Scenarios, func(s *Result) bool { return s.Runs > 0 }) &&
		!slices.ContainsFunc(r.Scenarios, func(s *Result) bool { return !s.Passed() })
}

// Status is a cell of the table of guarantees by scenario.
type Status string

// The statuses.
const (
	Held Status = "held"
	// Partly means held under the faults that could be injected.
	Partly    Status = "partly"
	Violated  Status = "VIOLATED"
	Errored   Status = "error"
	NotTested Status = "not tested"
	Unrelated Status = "-"
)

// Status returns what the scenario showed about a guarantee.
func (r *Result) Status(g history.Guarantee) Status {
	switch {
	case r.Violations[g] > 0:
		return Violated
	case !slices.Contains(r.Guarantees, g):
		return Unrelated
	case len(r.Errors) > 0:
		return Errored
	case r.Runs == 0:
		return NotTested
	case len(r.NotTested) > 0:
		return Partly
	default:
		return Held
	}
}

// WriteJSON writes the whole report.
func (r *Report) WriteJSON(w io.Writer) error {
	enc := json.NewEncoder(w)
	enc.SetIndent("", "  ")
	return enc.Encode(struct {
		Passed bool `json:"passed"`
		*Report
	}{r.Passed(), r})
}

package report

import (
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/orderedmq/orderedmq/conformance/internal/history"
)

// WriteTable writes the table of guarantees by scenario, what was not tested,
// and the evidence for each failure.
func (r *Report) WriteTable(w io.Writer) error {
	var b strings.Builder
	fmt.Fprintf(&b, "%s\n\n", r.Subject())
	table := tabwriter.NewWriter(&b, 0, 0, 2, ' ', 0)
	fmt.Fprint(table, "scenario")
	for _, g := range history.Guarantees {
		fmt.Fprintf(table, "\t%s", g)
	}
	fmt.Fprintln(table, "\tmessages\tfaults\ttime")
	for _, s := range r.Scenarios {
		fmt.Fprint(table, s.Name)
		for _, g := range history.Guarantees {
			fmt.Fprintf(table, "\t%s", s.Status(g))
		}
		fmt.Fprintf(table, "\t%d\t%d\t%v\n", s.Messages, total(s.Faults), rounded(s.Duration))
	}
	_ = table.Flush() // A Builder takes everything.

	fmt.Fprintf(&b, "\nFaults fired: %s.\n", r.FaultList())
	for _, s := range r.Scenarios {
		for _, what := range s.NotTested {
			fmt.Fprintf(&b, "Not tested in %s: %s.\n", s.Name, what)
		}
	}
	for _, s := range r.Scenarios {
		if !s.Passed() {
			fmt.Fprintf(&b, "\n%s", s.Failure())
		}
	}
	fmt.Fprintf(&b, "\n%s\n", r.Verdict())
	_, err := io.WriteString(w, b.String())
	return err
}

// Subject says what was tested.
func (r *Report) Subject() string {
	return fmt.Sprintf("broker %s, store %s, profile %s, seed %d", r.Broker, r.Store, r.Profile, r.Seed)
}

// Verdict sums the report up in one line.
func (r *Report) Verdict() string {
	var messages, faults, violations, errs, untested int
	for _, s := range r.Scenarios {
		messages, faults, violations = messages+s.Messages, faults+total(s.Faults), violations+total(s.Violations)
		errs, untested = errs+len(s.Errors), untested+len(s.NotTested)
	}
	word := "FAIL"
	if r.Passed() {
		word = "PASS"
	}
	return fmt.Sprintf("%s in %v: messages %d, faults %d, violations %d, errors %d, not tested %d",
		word, rounded(r.Duration), messages, faults, violations, errs, untested)
}

// FaultList counts the faults that fired, by name.
func (r *Report) FaultList() string {
	counts := map[history.Fault]int{}
	for _, s := range r.Scenarios {
		addCounts(counts, s.Faults)
	}
	if len(counts) == 0 {
		return "none"
	}
	var list []string
	for _, f := range slices.Sorted(maps.Keys(counts)) {
		list = append(list, fmt.Sprintf("%s %d", f, counts[f]))
	}
	return strings.Join(list, ", ")
}

// Summary is one line about the scenario, for showing progress.
func (r *Result) Summary() string {
	word := "passed"
	switch {
	case !r.Passed():
		word = "FAILED"
	case r.Runs == 0:
		return fmt.Sprintf("%s: not tested", r.Name)
	}
	return fmt.Sprintf("%s: %s in %v, messages %d, faults %d", r.Name, word, rounded(r.Duration), r.Messages, total(r.Faults))
}

// Failure describes all that went wrong, and how to repeat it.
func (r *Result) Failure() string {
	var b strings.Builder
	for _, err := range r.Errors {
		fmt.Fprintf(&b, "%s: error: %s\n", r.Name, err)
	}
	for i := range r.Findings {
		b.WriteString(r.describe(&r.Findings[i]))
	}
	return b.String() + r.howToRepeat()
}

func (r *Result) howToRepeat() string {
	return fmt.Sprintf("  seed %d; repeat with: %s\n", r.Seed, r.Repeat)
}

func (r *Result) describe(f *Finding) string {
	var b strings.Builder
	fmt.Fprintf(&b, "%s: %s is violated (%d in all): %s, key %.60q\n  %s\n",
		r.Name, f.Guarantee, r.Violations[f.Guarantee], f.Name, f.Key, f.Detail)
	for _, e := range f.History {
		fmt.Fprintf(&b, "  %11.6fs  %-12s %s\n", e.Time.Seconds(), e.Node, e.Describe())
	}
	return b.String()
}

func total[K comparable](counts map[K]int) int {
	sum := 0
	for _, n := range counts {
		sum += n
	}
	return sum
}

func rounded(d time.Duration) time.Duration { return d.Round(100 * time.Millisecond) }

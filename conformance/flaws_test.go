package conformance_test

import (
	"cmp"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/orderedmq/orderedmq/conformance"
)

func TestFlawsAreCaught(t *testing.T) {
	tests := []struct{ driver, store, scenario, want string }{
		{driver: "reorder-on-retry", scenario: "handlers", want: "ordered: inversion"},
		{driver: "changed-hash", scenario: "poison", want: "ordered: key on two partitions"},
		{driver: "requeue-at-the-back", scenario: "poison", want: "ordered: inversion"},
		{driver: "commit-ahead", scenario: "poison", want: "durable: lost message"},
		{driver: "drop-on-rebalance", scenario: "storm", want: "durable: lost message"},
		{driver: "ack-without-storing", scenario: "producers", want: "durable: lost message"},
		{driver: "two-owners", scenario: "handlers", want: "serial: overlapping calls"},
		{driver: "batch-barrier", scenario: "poison", want: "independent: starved key"},
		{driver: "forget-last-commit", scenario: "churn", want: "clean: repeat"},
		{driver: "ignore-byte-limit", scenario: "backlog", want: "bounded: limit exceeded"},
		{driver: "mangle-text", scenario: "content", want: "faithful: altered content"},
		{driver: "refuse-after-storing", scenario: "content", want: "faithful: refused message appears"},
		{store: "mark-before", scenario: "once", want: "once: missing effect"},
		{store: "mark-after", scenario: "once", want: "once: repeated effect"},
		{store: "fold-case", scenario: "once", want: "once: distinct messages merged"},
		{store: "bury-without-marker", scenario: "dead-letters", want: "once: both applied and dead"},
	}
	// They mostly wait, so they need not take turns as parallel tests would.
	var wg sync.WaitGroup
	defer wg.Wait()
	for _, tt := range tests {
		wg.Go(func() {
			t.Run(tt.driver+tt.store, func(t *testing.T) {
				report, err := conformance.Check(t.Context(), conformance.Config{
					URL: "flawed://" + cmp.Or(tt.driver, "none"), Store: "flawed://" + cmp.Or(tt.store, "none"),
					Scenarios: []string{tt.scenario}, Profile: conformance.Smoke, Seed: 1, InProcess: true, Patience: 8 * time.Second,
				})
				require.NoError(t, err)
				var table strings.Builder
				require.NoError(t, report.WriteTable(&table))
				var found []string
				for _, f := range report.Scenarios[0].Findings {
					found = append(found, string(f.Guarantee)+": "+f.Name)
					assert.Less(t, len(f.History), 30, "the history is shrunk")
				}
				assert.Contains(t, found, tt.want, table.String())
				assert.False(t, report.Passed())
			})
		})
	}
}

// The wrappers themselves must not be what the suite objects to.
func TestNoFlawIsNotCaught(t *testing.T) {
	conformance.Run(t, conformance.Config{
		URL: "flawed://none", Store: "flawed://none", Profile: conformance.Smoke, InProcess: true,
		Scenarios: []string{"poison", "once", "dead-letters"},
	})
}

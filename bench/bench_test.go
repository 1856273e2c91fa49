package main

import (
	"context"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/orderedmq/orderedmq/conformance/brokers"
)

func TestMain(m *testing.M) {
	serveJob()
	os.Exit(m.Run())
}

// TestSmoke runs each contender once on a few messages, with every check but
// no claim about time.
func TestSmoke(t *testing.T) {
	for _, r := range allRows() {
		for _, c := range r.contenders() {
			t.Run(r.id+"/"+c.name, func(t *testing.T) {
				t.Parallel()
				// Most extra rows repeat a contender on other traffic, or another broker.
				if c.java || r.extra && (r.single || r.broker == brokers.RabbitMQ || r.broker == brokers.RocketMQ) {
					brokers.Extended(t)
				}
				b := &bench{
					rounds: 1, scale: 0.002, timeout: 3 * time.Minute, progress: t.Output(),
					url: func(_ context.Context, kind brokers.Kind) (string, error) { return brokers.URL(t, kind), nil },
				}
				res := b.measure(t.Context(), r, []contender{c})
				require.Empty(t, res.Failures)
				require.Len(t, res.Samples[c.name], 1)
				assert.Positive(t, res.Samples[c.name][0].Rate)
			})
		}
	}
}

func TestTallyFindsFaults(t *testing.T) {
	a1, b1, a2, b2 := stamp{0, 1, 0}, stamp{1, 1, 1}, stamp{0, 2, 2}, stamp{1, 2, 3}
	for name, test := range map[string]struct {
		inOrder bool
		stamps  []stamp
		want    string
	}{
		"in order":           {true, []stamp{b1, a1, a2, b2}, ""},
		"swapped":            {true, []stamp{a2, a1, b1, b2}, "out of order"},
		"repeated":           {true, []stamp{a1, a1, b1, b2}, "out of order"},
		"lost":               {true, []stamp{a1, b1, b2}, "only 3 of 4"},
		"unordered":          {false, []stamp{a2, a1, b2, b1}, ""},
		"unordered repeated": {false, []stamp{a1, a1, b1, b2}, "came twice"},
	} {
		t.Run(name, func(t *testing.T) {
			w := usual(4, keys(2))
			tally := newTally(&w, test.inOrder)
			for _, s := range test.stamps {
				tally.handle(s.fill(make([]byte, 16)))
			}
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			if len(test.stamps) < w.Messages {
				cancel()
			}
			if err := tally.wait(ctx); test.want == "" {
				assert.NoError(t, err)
			} else {
				assert.ErrorContains(t, err, test.want)
			}
		})
	}
	t.Run("overlapping", func(t *testing.T) {
		w := usual(4, keys(2))
		tally := newTally(&w, true)
		tally.enter(a1)
		tally.enter(a2)
		assert.ErrorContains(t, tally.failure(), "out of order")
	})
}

func TestOneMessageInAHundredIsSlow(t *testing.T) {
	w := usual(100_000, func(w *workload) { w.Slow = time.Second })
	slowOf, slow := make([]int, w.Keys), 0
	for s := range w.stamps() {
		if w.cost(s) == w.Slow {
			slowOf[s.key]++
			slow++
		}
	}
	assert.InEpsilon(t, 1000, slow, 0.05)
	assert.LessOrEqual(t, slices.Max(slowOf), 3, "no key is slow throughout")
}

func TestPageShowsHitsMissesAndFailures(t *testing.T) {
	dir := t.TempDir()
	page := filepath.Join(dir, "performance.md")
	require.NoError(t, writeFile(page, "above\n"+regionStart+"stale\n"+regionEnd+"below\n"))
	all := results{Version: resultsVersion, Rows: map[string]result{
		"kafka/5ms": {Samples: map[string][]sample{
			us: {{Rate: 90e3}, {Rate: 110e3}, {Rate: 100e3}}, "Parallel Consumer": {{Rate: 50e3}},
		}},
		"kafka/memory": {Environment: []string{"2 cores"}, Samples: map[string][]sample{
			us: {{PeakMB: 40}}, "Parallel Consumer, 256 MB heap": {{PeakMB: 400}},
		}},
	}}
	require.NoError(t, all.save(filepath.Join(dir, resultsFile)))
	all, err := loadResults(filepath.Join(dir, resultsFile))
	require.NoError(t, err)
	require.NoError(t, all.publish(dir))

	text, err := os.ReadFile(page)
	require.NoError(t, err)
	for _, want := range []string{
		"above\n" + regionStart, regionEnd + "below\n", "Measured on 2 cores.",
		"| 100k msg/s ±10% | Parallel Consumer | 50k msg/s (1 run) | 2x | ≥ 2.5x | **missed** |",
		"| unordered pool on franz-go | failed |  | ≥ 0.9x | not measured |",
		"| 0.1x | ≤ 0.2x | met |",
	} {
		assert.Contains(t, string(text), want)
	}
	assert.NotContains(t, string(text), "stale")
	assert.Equal(t, 1, strings.Count(string(text), ".svg"), "only Kafka has figures")
	assert.FileExists(t, filepath.Join(dir, "img", "performance-kafka.svg"))
}

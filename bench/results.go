package main

import (
	"encoding/json"
	"fmt"
	"math"
	"os"
	"slices"
	"strconv"
	"strings"
)

const resultsVersion = 1

// results holds the latest measurement of each row, by its id.
type results struct {
	Version int               `json:"version"`
	Rows    map[string]result `json:"rows"`
}

// A result holds the samples or the failure of each contender, by its name.
type result struct {
	Environment []string            `json:"environment"`
	Samples     map[string][]sample `json:"samples"`
	Failures    map[string]string   `json:"-"` // They name paths and addresses.
}

func loadResults(file string) (results, error) {
	all := results{Rows: map[string]result{}}
	text, err := os.ReadFile(file)
	if err != nil {
		return all, err
	}
	if err := json.Unmarshal(text, &all); err != nil {
		return all, fmt.Errorf("%s: %w", file, err)
	}
	if all.Version != resultsVersion {
		return all, fmt.Errorf("%s has version %d, want %d", file, all.Version, resultsVersion)
	}
	return all, nil
}

func (all results) save(file string) error {
	text, err := json.MarshalIndent(all, "", "\t")
	if err != nil {
		return err
	}
	return writeFile(file, string(text)+"\n")
}

func writeFile(name, text string) error {
	return os.WriteFile(name, []byte(text), 0o644) //nolint:gosec // These files are published.
}

// A figure sums up one contender's samples. It has no runs if that failed.
type figure struct {
	runs                int
	median, spread, cpu float64
}

func (res result) figure(r row, c contender) figure {
	var values, cpus []float64
	for _, s := range res.Samples[c.name] {
		values, cpus = append(values, r.metric.of(s)), append(cpus, s.CPUMicros)
	}
	if len(values) == 0 {
		return figure{}
	}
	f := figure{runs: len(values), median: median(values), cpu: median(cpus)}
	if f.median > 0 {
		f.spread = (slices.Max(values) - slices.Min(values)) / 2 / f.median
	}
	return f
}

func (f figure) text(m metric) string {
	switch f.runs {
	case 0:
		return "failed"
	case 1:
		return fmt.Sprintf("%s %s (1 run)", number(f.median), m.unit)
	default:
		return fmt.Sprintf("%s %s ±%.0f%%", number(f.median), m.unit, 100*f.spread)
	}
}

// number shows three significant digits.
func number(v float64) string {
	v, _ = strconv.ParseFloat(strconv.FormatFloat(v, 'g', 3, 64), 64)
	switch {
	case v >= 1e6:
		return fmt.Sprintf("%.3gM", v/1e6)
	case v >= 1e3:
		return fmt.Sprintf("%.3gk", v/1e3)
	default:
		return fmt.Sprintf("%.3g", v)
	}
}

// A comparison is a line of a table.
type comparison struct{ ratio, target, verdict string }

func (res result) compare(r row, ours, peer contender) (c comparison) {
	ratio := res.figure(r, ours).median / res.figure(r, peer).median
	known := ratio > 0 && !math.IsInf(ratio, 0)
	if known {
		c.ratio = number(ratio) + "x"
	}
	if peer.target == 0 {
		return c
	}
	bound, met := "≥", ratio >= peer.target
	if r.metric.lowerIsBetter {
		bound, met = "≤", ratio <= peer.target
	}
	c.target = bound + " " + number(peer.target) + "x"
	switch {
	case !known:
		c.verdict = "not measured"
	case met:
		c.verdict = "met"
	default:
		c.verdict = "**missed**"
	}
	return c
}

// summary describes a result for the terminal.
func (res result) summary(r row) string {
	var b strings.Builder
	for i, c := range r.contenders() {
		if failure := res.Failures[c.name]; failure != "" {
			fmt.Fprintf(&b, "  %-34s FAILED: %s\n", c.name, failure)
		} else if f := res.figure(r, c); f.runs > 0 {
			fmt.Fprintf(&b, "  %-34s %-22s %6s CPU µs/msg", c.name, f.text(r.metric), number(f.cpu))
			for _, ours := range r.ours {
				if i >= len(r.ours) {
					compared := res.compare(r, ours, c)
					fmt.Fprintf(&b, "   %s %s %s", compared.ratio, compared.target, compared.verdict)
				}
			}
			b.WriteString("\n")
		}
	}
	return b.String()
}

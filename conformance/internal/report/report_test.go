package report

import (
	"encoding/json"
	"encoding/xml"
	"io"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/orderedmq/orderedmq/conformance/internal/history"
)

const oddKey = "<script>\x1b[2J\xff"

// judged returns the result of handling two messages in the given order.
func judged(name string, order ...string) *Result {
	h := &history.History{}
	add := func(node, id string, kinds ...history.Kind) {
		for _, kind := range kinds {
			h.Events = append(h.Events, history.Event{Time: time.Duration(len(h.Events)), Kind: kind, Node: node, Key: oddKey, ID: id})
		}
	}
	add("producer", "1", history.Send, history.Acked)
	add("producer", "2", history.Send, history.Acked)
	h.Events = append(h.Events, history.Event{Time: 4, Kind: history.Injected, Fault: history.Freeze, Node: "other"})
	for _, id := range order {
		add("consumer", id, history.Start, history.Done)
	}
	r := &Result{Name: name, Guarantees: []history.Guarantee{history.Durable, history.Ordered}, Seed: 7, Repeat: "again --seed 7"}
	r.Judge(h)
	return r
}

func sample() *Report {
	partly := judged("partial", "1", "2")
	partly.NotTested = []string{"kill: no processes"}
	return &Report{Version: Version, Scenarios: []*Result{
		judged("good", "1", "2"), judged("bad", "2", "1"), partly,
		{Name: "skipped", Guarantees: []history.Guarantee{history.Once}, NotTested: []string{"all: no store"}},
		{Name: "broken", Guarantees: []history.Guarantee{history.Once}, Errors: []string{"a fault never fired"}},
	}}
}

func written(t *testing.T, write func(io.Writer) error) string {
	t.Helper()
	var b strings.Builder
	require.NoError(t, write(&b))
	return b.String()
}

func TestTable(t *testing.T) {
	text := written(t, sample().WriteTable)
	for _, want := range []string{
		`good +held +held +-`, `bad +held +VIOLATED`, `partial +partly +partly`, `skipped[ -]+not tested`, `broken[ -]+error`,
		`Not tested in partial: kill`, `ordered is violated`, `consumer +start "2"`, `seed 7; repeat with: again --seed 7`, `\nFAIL`,
	} {
		assert.Regexp(t, want, text)
	}
	assert.NotContains(t, text, "\x1b")
}

func TestJUnit(t *testing.T) {
	var got junitSuites
	require.NoError(t, xml.Unmarshal([]byte(written(t, sample().WriteJUnit)), &got))
	var counts [][4]int
	for _, s := range got.Suites {
		counts = append(counts, [4]int{s.Tests, s.Failures, s.Errors, s.Skipped})
	}
	assert.Equal(t, [][4]int{{2, 0, 0, 0}, {2, 1, 0, 0}, {3, 0, 0, 1}, {1, 0, 0, 1}, {1, 0, 1, 0}}, counts)
	assert.Contains(t, got.Suites[1].Cases[1].Failure.Text, "again --seed 7")
}

func TestJSON(t *testing.T) {
	var got struct {
		Passed bool
		Report
	}
	require.NoError(t, json.Unmarshal([]byte(written(t, sample().WriteJSON)), &got))
	assert.False(t, got.Passed)
	assert.Equal(t, Version, got.Version)
	assert.Equal(t, history.Ordered, got.Scenarios[1].Findings[0].Guarantee)
}

func TestHTML(t *testing.T) {
	text := written(t, sample().WriteHTML)
	assert.NotContains(t, text, "<script")
	assert.Contains(t, text, "&lt;script")
	assert.Equal(t, 1, strings.Count(text, `<g class="culprit">`))
	assert.Equal(t, 1, strings.Count(text, `<g class="fault">`))
	assert.Equal(t, 2, strings.Count(text, "<rect"))
}

func TestAddKeepsTheFirstFailure(t *testing.T) {
	var r Report
	assert.False(t, r.Passed(), "nothing ran")
	r.Add(judged("s", "1", "2"))
	assert.True(t, r.Passed())
	for seed := range uint64(2) {
		bad := judged("s", "2", "1")
		bad.Seed = 100 + seed
		r.Add(bad)
	}
	require.Len(t, r.Scenarios, 1)
	s := r.Scenarios[0]
	assert.Equal(t, []int{3, 6, 3, 2}, []int{s.Runs, s.Messages, s.Faults[history.Freeze], s.Violations[history.Ordered]})
	assert.Equal(t, uint64(100), s.Seed)
	assert.False(t, r.Passed())
}

package report

import (
	"cmp"
	_ "embed"
	"fmt"
	"html/template"
	"io"
	"slices"
	"strings"

	"github.com/orderedmq/orderedmq/conformance/internal/history"
)

//go:embed page.html
var pageSource string

var page = template.Must(template.New("page").Funcs(template.FuncMap{
	"guarantees": func() []history.Guarantee { return history.Guarantees },
	"class":      func(s Status) string { return strings.ToLower(strings.ReplaceAll(string(s), " ", "-")) },
	"timeline":   newTimeline,
	"faults":     total[history.Fault],
	"rounded":    rounded,
}).Parse(pageSource))

// WriteHTML writes one page that needs no other file and runs no script.
func (r *Report) WriteHTML(w io.Writer) error { return page.Execute(w, r) }

// timeline is the drawing of a finding: a lane for each node and a column for
// each event. Columns are evenly spaced, since what matters is their order and
// the gaps range from microseconds to minutes.
type timeline struct {
	Width, Height int
	Lanes         []lane
	Marks         []mark
	Calls         []bar
}

type lane struct {
	Name string
	Y    int
}

type mark struct {
	history.Event
	X, Y           int
	Label, Subject string
	Fault, Culprit bool
}

type bar struct {
	X, Y, Width int
	End         history.Kind
}

const (
	laneLabelWidth = 130
	columnWidth    = 76
	laneHeight     = 60
	topMargin      = 32
)

func newTimeline(f Finding) timeline {
	events := slices.Concat(f.History, f.Faults)
	slices.SortStableFunc(events, func(a, b history.Event) int { return cmp.Compare(a.Time, b.Time) })
	events = slices.Compact(events)

	t := timeline{Width: laneLabelWidth + len(events)*columnWidth}
	for i, e := range events {
		m := mark{
			Event: e, X: laneLabelWidth + i*columnWidth + columnWidth/2, Label: string(e.Kind), Subject: e.ID,
			Fault: e.Kind == history.Injected, Culprit: e.Time == f.Time && e.Kind != history.Injected,
		}
		if m.Fault {
			m.Y, m.Label, m.Subject = t.lane("faults"), string(e.Fault), e.Node
		} else {
			m.Y = t.lane(e.Node)
		}
		m.Subject = fmt.Sprintf("%.11s", strings.ToValidUTF8(m.Subject, "?"))
		t.closeCall(m)
		t.Marks = append(t.Marks, m)
	}
	t.Height = topMargin + len(t.Lanes)*laneHeight
	return t
}

func (t *timeline) lane(name string) int {
	i := slices.IndexFunc(t.Lanes, func(l lane) bool { return l.Name == name })
	if i < 0 {
		i, t.Lanes = len(t.Lanes), append(t.Lanes, lane{name, topMargin + len(t.Lanes)*laneHeight})
	}
	return t.Lanes[i].Y
}

func (t *timeline) closeCall(end mark) {
	if end.Kind != history.Done && end.Kind != history.Failed && end.Kind != history.Discarded {
		return
	}
	for _, start := range slices.Backward(t.Marks) {
		if start.Kind == history.Start && start.Node == end.Node && start.ID == end.ID {
			t.Calls = append(t.Calls, bar{X: start.X, Y: start.Y, Width: end.X - start.X, End: end.Kind})
			return
		}
	}
}

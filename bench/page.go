package main

import (
	"fmt"
	"html"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/orderedmq/orderedmq/conformance/brokers"
)

const (
	regionStart = "<!-- results: written by bench -->\n"
	regionEnd   = "<!-- end of results -->\n"
)

var brokerNames = map[brokers.Kind]string{
	brokers.Kafka: "Kafka", brokers.RabbitMQ: "RabbitMQ", brokers.RocketMQ: "RocketMQ", inMemory: "mem",
	brokers.Redis: "Redis", brokers.Postgres: "PostgreSQL",
}

// publish rewrites the marked region of the page in dir, and its charts.
func (all results) publish(dir string) error {
	file := filepath.Join(dir, "performance.md")
	page, err := os.ReadFile(file)
	if err != nil {
		return err
	}
	before, rest, _ := strings.Cut(string(page), regionStart)
	_, after, found := strings.Cut(rest, regionEnd)
	if !found {
		return fmt.Errorf("%s lacks the lines %q and %q", file, regionStart, regionEnd)
	}
	if err := os.MkdirAll(filepath.Join(dir, "img"), 0o750); err != nil {
		return err
	}
	var b strings.Builder
	for _, f := range fields() {
		rows := slices.DeleteFunc(allRows(), func(r row) bool { return r.extra || r.broker != f.broker })
		name := brokerNames[f.broker]
		fmt.Fprintf(&b, "\n## %s\n\n%s", name, all.comparisons(rows))
		if chart := all.chart(rows); chart != "" {
			image := "img/performance-" + string(f.broker) + ".svg"
			fmt.Fprintf(&b, "\n![The table for %s as bars](%s)\n", name, image)
			if err := writeFile(filepath.Join(dir, image), chart); err != nil {
				return err
			}
		}
	}
	fmt.Fprintf(&b, "\n## Other shapes and features\n\n%s%s\n", all.extras(), all.environment())
	return writeFile(file, before+regionStart+b.String()+regionEnd+after)
}

func tableLine(cells ...string) string { return "| " + strings.Join(cells, " | ") + " |\n" }

func (all results) cell(r row, c contender) string {
	res, measured := all.Rows[r.id]
	if !measured {
		return "not measured"
	}
	return res.figure(r, c).text(r.metric)
}

func (all results) comparisons(rows []row) string {
	var b strings.Builder
	b.WriteString(tableLine("Workload", "Ours", "Against", "Theirs", "Ratio", "Target", "Result") + "|---|--:|---|--:|--:|--:|---|\n")
	for _, r := range rows {
		for _, ours := range r.ours {
			for _, peer := range r.peers {
				c := all.Rows[r.id].compare(r, ours, peer)
				b.WriteString(tableLine(r.title+strings.TrimPrefix(ours.name, us), all.cell(r, ours), peer.name, all.cell(r, peer), c.ratio, c.target, c.verdict))
			}
		}
	}
	return b.String()
}

// extras has a line for each workload and a column for each broker. The rows
// that have a peer follow it.
func (all results) extras() string {
	columns := []brokers.Kind{brokers.Kafka, brokers.RabbitMQ, brokers.RocketMQ, inMemory}
	header := []string{"Workload"}
	for _, kind := range columns {
		header = append(header, brokerNames[kind])
	}
	var (
		lines    [][]string
		compared []row
	)
	for _, r := range allRows() {
		switch {
		case !r.extra:
		case len(r.peers) > 0:
			compared = append(compared, r)
		default:
			i := slices.IndexFunc(lines, func(cells []string) bool { return cells[0] == r.title })
			if i < 0 {
				i, lines = len(lines), append(lines, make([]string, len(header)))
			}
			lines[i][0], lines[i][1+slices.Index(columns, r.broker)] = r.title, all.cell(r, r.ours[0])
		}
	}
	var b strings.Builder
	b.WriteString(tableLine(header...) + "|---" + strings.Repeat("|--:", len(columns)) + "|\n")
	for _, cells := range lines {
		b.WriteString(tableLine(cells...))
	}
	return b.String() + "\n" + all.comparisons(compared)
}

func (all results) environment() string {
	var facts []string
	for _, r := range allRows() {
		for _, fact := range all.Rows[r.id].Environment {
			if !slices.Contains(facts, fact) {
				facts = append(facts, fact)
			}
		}
	}
	if len(facts) == 0 {
		return ""
	}
	return "\nMeasured on " + strings.Join(facts, "; ") + ".\n"
}

// chart draws a group of bars for each measured row, scaled to its longest.
func (all results) chart(rows []row) string {
	const width, barsAt, longest, step = 760, 240, 340, 20
	var b strings.Builder
	y := 0
	for _, r := range rows {
		res, most := all.Rows[r.id], 0.0
		for _, c := range r.contenders() {
			most = max(most, res.figure(r, c).median)
		}
		if most == 0 {
			continue
		}
		title := r.title
		if r.metric.lowerIsBetter {
			title += " (shorter is better)"
		}
		y += step + 8
		fmt.Fprintf(&b, `<text x="12" y="%d" font-weight="bold">%s</text>`+"\n", y, html.EscapeString(title))
		for i, c := range r.contenders() {
			f, colour := res.figure(r, c), "#9aa4af"
			if i < len(r.ours) {
				colour = "#0b6bcb"
			}
			length := longest * f.median / most
			y += step
			fmt.Fprintf(&b, `<text x="%d" y="%d" text-anchor="end">%s</text>`, barsAt-8, y, html.EscapeString(c.name))
			fmt.Fprintf(&b, `<rect x="%d" y="%d" width="%.1f" height="14" fill="%s"/>`, barsAt, y-12, length, colour)
			fmt.Fprintf(&b, `<text x="%.1f" y="%d">%s</text>`+"\n", barsAt+length+6, y, f.text(r.metric))
		}
	}
	if y == 0 {
		return ""
	}
	return fmt.Sprintf(`<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" font-family="sans-serif" font-size="13" fill="#1f2328">
<rect width="100%%" height="100%%" fill="#fff"/>
%s</svg>
`, width, y+step, b.String())
}

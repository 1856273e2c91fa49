package sqldb

import (
	"strconv"
	"strings"
	"sync"
)

const (
	// MaxRows is the most items of a list that go in one statement.
	MaxRows = 512
	// Longer lists are cut to a multiple of rowStep, since drivers and servers
	// keep a prepared statement for every length that they see.
	rowStep = 16
	// maxBytes keeps a statement well below MySQL's max_allowed_packet.
	maxBytes = 1 << 20
)

// template is a statement with macros, "?" for each argument, and at most one
// part in square brackets. That part holds the last arguments, and is repeated,
// with commas, for as many as there are.
type template struct {
	head, item, tail string
	fixed, width     int // arguments in head, and in item
	dialect          Dialect
	texts            sync.Map // of string, by the number of items
}

func (d *DB) template(text string) *template {
	cached, _ := d.templates.Load(text)
	if t, ok := cached.(*template); ok {
		return t
	}
	t := &template{dialect: d.Dialect}
	var rest string
	t.head, rest, _ = strings.Cut(d.macros.Replace(text), "[")
	t.item, t.tail, _ = strings.Cut(rest, "]")
	t.fixed, t.width = strings.Count(t.head, "?"), strings.Count(t.item, "?")
	d.templates.Store(text, t)
	return t
}

// each calls run with as many statements as args need, in their order: none for
// an empty list.
func (t *template) each(args []any, run func(query string, args []any) error) error {
	if t.width == 0 {
		return run(t.text(0), args)
	}
	fixed, list := args[:t.fixed:t.fixed], args[t.fixed:]
	for len(list) > 0 {
		n := t.fit(list)
		chunk := list[:n*t.width]
		list = list[len(chunk):]
		if len(fixed) > 0 {
			chunk = append(fixed, chunk...)
		}
		if err := run(t.text(n), chunk); err != nil {
			return err
		}
	}
	return nil
}

// fit returns how many of list's items go in the next statement.
func (t *template) fit(list []any) int {
	n := 0
	for size := 0; n < MaxRows && n*t.width < len(list) && size < maxBytes; n++ {
		for _, arg := range list[n*t.width:][:t.width] {
			if b, ok := arg.([]byte); ok {
				size += len(b)
			}
		}
	}
	if n > rowStep {
		n -= n % rowStep
	}
	return n
}

func (t *template) text(items int) string {
	cached, _ := t.texts.Load(items)
	if text, ok := cached.(string); ok {
		return text
	}
	text := t.dialect.Rebind(t.head + strings.TrimSuffix(strings.Repeat(t.item+", ", items), ", ") + t.tail)
	t.texts.Store(items, text)
	return text
}

// Rebind turns each "?" of a statement into the dialect's own placeholder.
func (d Dialect) Rebind(statement string) string {
	if d != Postgres {
		return statement
	}
	parts := strings.Split(statement, "?")
	for i := 1; i < len(parts); i++ {
		parts[i] = "$" + strconv.Itoa(i) + parts[i]
	}
	return strings.Join(parts, "")
}

package config

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"os"
	"reflect"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"

	"github.com/orderedmq/orderedmq/ordered"
)

// maxNodes bounds the work that aliases can cause.
const maxNodes = 50_000

// decoder fills structs from a YAML tree. The YAML package's own decoding would
// name no field in its errors, cut 8.5 down to 8, and quote expanded secrets.
type decoder struct {
	file  string
	lines map[string]int // by the path of each field that the file sets
	nodes int
	errs  []fieldError
}

// failf reports a fault at the line of the field at path, or else of its nearest parent.
func (d *decoder) failf(path, format string, args ...any) {
	at := path
	for d.lines[at] == 0 && at != "" {
		at = at[:max(strings.LastIndex(at, "."), 0)]
	}
	d.errs = append(d.errs, fieldError{d.file, max(d.lines[at], 1), path, fmt.Errorf(format, args...)})
}

type fieldError struct {
	file    string
	line    int
	path    string
	problem error
}

func (e fieldError) Error() string {
	return fmt.Sprintf("%s:%d: %s: %v", e.file, e.line, cmp.Or(e.path, "top level"), e.problem)
}

func (fieldError) Unwrap() error { return ordered.ErrConfig }

func (d *decoder) decode(path string, node *yaml.Node, out reflect.Value) {
	if node.Kind == yaml.AliasNode {
		node = node.Alias
	}
	// YAML takes the start of such a value for markup, and would leave the rest.
	if node.Style&yaml.TaggedStyle != 0 && !strings.HasPrefix(node.Tag, "!!") ||
		node.Anchor != "" && node.Kind == yaml.ScalarNode && node.Value == "" && node.Style == 0 {
		d.failf(path, "put text that starts with ! or & in quotes")
		return
	}
	if d.nodes > maxNodes || node.ShortTag() == "!!null" {
		return
	}
	if d.nodes += 1 + len(node.Content); d.nodes > maxNodes {
		d.failf(path, "the file holds more than %d values", maxNodes)
		return
	}
	switch out.Kind() {
	case reflect.Struct:
		d.decodeStruct(path, node, out)
	case reflect.Map:
		out.Set(reflect.MakeMap(out.Type()))
		for _, e := range d.entries(path, node) {
			value := reflect.New(out.Type().Elem()).Elem()
			d.decode(e.path, e.value, value)
			out.SetMapIndex(reflect.ValueOf(e.name), value)
		}
	case reflect.Slice:
		if node.Kind != yaml.SequenceNode {
			d.failf(path, "want a list, such as [a, b]")
			return
		}
		out.Set(reflect.MakeSlice(out.Type(), len(node.Content), len(node.Content)))
		for i, item := range node.Content {
			d.decode(path, item, out.Index(i))
		}
	default:
		d.decodeScalar(path, node, out)
	}
}

func (d *decoder) decodeStruct(path string, node *yaml.Node, out reflect.Value) {
	fields := map[string][]int{}
	for _, f := range reflect.VisibleFields(out.Type()) {
		if name := yamlName(f); name != "" && name != "-" {
			fields[name] = f.Index
		}
	}
	for _, e := range d.entries(path, node) {
		if index, known := fields[e.name]; known {
			d.decode(e.path, e.value, out.FieldByIndex(index))
		} else {
			d.failf(e.path, "unknown field; known are %s", strings.Join(slices.Sorted(maps.Keys(fields)), ", "))
		}
	}
}

func yamlName(f reflect.StructField) string { return f.Tag.Get("yaml") }

type entry struct {
	name, path string
	value      *yaml.Node
}

// entries returns a mapping's entries, with those merged in by "<<", by line.
func (d *decoder) entries(path string, node *yaml.Node) []entry {
	if node.Kind != yaml.MappingNode {
		d.failf(path, "want indented lines of the form name: value")
		return nil
	}
	lines := map[string]int{}
	for pair := range slices.Chunk(node.Content, 2) {
		name := pair[0].Value
		d.lines[join(path, name)] = pair[0].Line
		if first := lines[name]; first != 0 {
			d.failf(join(path, name), "already set in line %d", first)
			return nil
		}
		lines[name] = pair[0].Line
	}
	var values map[string]yaml.Node
	if err := node.Decode(&values); err != nil {
		d.failf(path, "%v", err)
		return nil
	}
	var all []entry
	for name, value := range values {
		d.lines[join(path, name)] = cmp.Or(lines[name], value.Line)
		all = append(all, entry{name, join(path, name), &value})
	}
	d.nodes += len(all)
	slices.SortFunc(all, func(a, b entry) int {
		return cmp.Or(cmp.Compare(d.lines[a.path], d.lines[b.path]), cmp.Compare(a.name, b.name))
	})
	return all
}

func join(path, name string) string {
	if quoted := strconv.Quote(name); len(quoted) != len(name)+2 {
		name = quoted
	}
	return strings.TrimPrefix(path+"."+name, ".")
}

func (d *decoder) decodeScalar(path string, node *yaml.Node, out reflect.Value) {
	if node.Kind != yaml.ScalarNode {
		d.failf(path, "want a single value; put text that starts with { or [ in quotes")
		return
	}
	text, err := expand(node.Value)
	if setErr := set(out, text); err != nil {
		d.failf(path, "%w", err)
	} else if setErr != nil {
		d.failf(path, "bad value %q: %w", node.Value, setErr) // As written, so without any secret.
	}
}

var booleans = map[string]bool{"true": true, "yes": true, "on": true, "false": false, "no": false, "off": false}

func set(out reflect.Value, text string) error {
	var (
		err  error
		want string
	)
	switch v := out.Addr().Interface().(type) {
	case *time.Duration:
		*v, err = time.ParseDuration(text)
		want = "a duration with a unit, such as 30s"
	case *bool:
		var known bool
		if *v, known = booleans[strings.ToLower(text)]; !known {
			err = strconv.ErrSyntax
		}
		want = "true or false"
	case *int, *int64:
		var n int64
		n, err = strconv.ParseInt(text, 10, out.Type().Bits())
		out.SetInt(n)
		want = "a whole number"
	default:
		out.SetString(text)
	}
	if err != nil {
		return errors.New("want " + want)
	}
	if out.CanInt() && out.Int() < 0 {
		return errors.New("it is negative")
	}
	return nil
}

var errNotSet = errors.New("not set")

// reference matches $${, a whole ${NAME} or ${NAME:-default}, or a stray ${.
var reference = regexp.MustCompile(`\$\$\{|\$\{(?:(\w+)(:-[^}]*)?\})?`)

// expand fills in environment variables. It works on parsed values, so that a
// secret needs no YAML quoting. Unlike os.Expand, it leaves a lone $ as it is.
func expand(text string) (expanded string, err error) {
	expanded = reference.ReplaceAllStringFunc(text, func(ref string) string {
		if ref == "$${" {
			return "${"
		}
		parts := reference.FindStringSubmatch(ref)
		value, isSet := os.LookupEnv(parts[1])
		switch {
		case parts[1] == "":
			err = errors.New("want ${NAME} or ${NAME:-default}; write $${ for a plain ${")
		case parts[2] != "":
			return cmp.Or(value, strings.TrimPrefix(parts[2], ":-"))
		case !isSet:
			err = fmt.Errorf("the environment variable %s is %w", parts[1], errNotSet)
		}
		return value
	})
	return expanded, err
}

package main

import (
	"bytes"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"reflect"
	"regexp"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/orderedmq/orderedmq/ordered"
)

// line is a message in JSON Lines. A JSON string cannot hold what is not UTF-8,
// so each field of text has a twin in base64. B is the form of the body: a
// string on the way out, and any JSON value on the way in.
type line[B json.RawMessage | *string] struct {
	Key           string            `json:"key,omitempty"`
	KeyBase64     []byte            `json:"key_base64,omitempty"`
	ID            string            `json:"id,omitempty"`
	IDBase64      []byte            `json:"id_base64,omitempty"`
	Tag           string            `json:"tag,omitempty"`
	TagBase64     []byte            `json:"tag_base64,omitempty"`
	Seq           json.Number       `json:"seq,omitempty"`
	Headers       map[string]string `json:"headers,omitempty"`
	HeadersBase64 map[string][]byte `json:"headers_base64,omitempty"` // names are in base64 too
	Body          B                 `json:"body,omitempty"`
	BodyBase64    []byte            `json:"body_base64,omitempty"`
	Time          instant           `json:"time,omitzero"`

	// These describe a delivery, and are ignored on the way in.
	Partition *int `json:"partition,omitempty"`
	Attempt   int  `json:"attempt,omitempty"`
}

// instant is a time in RFC 3339, or in the variants that databases print.
type instant struct{ time.Time }

// unixMillis is for a year that RFC 3339 cannot hold, as when another producer
// mistook the unit. A bare number would leave that same doubt.
const unixMillis = "unix-ms:"

func (i instant) MarshalJSON() ([]byte, error) {
	if text, err := i.Time.MarshalJSON(); err == nil {
		return text, nil
	}
	return json.Marshal(unixMillis + decimal(i.UnixMilli()))
}

func (i *instant) UnmarshalJSON(data []byte) (err error) {
	text := strings.Replace(strings.Trim(string(data), `"`), " ", "T", 1)
	for _, layout := range [...]string{time.RFC3339, "2006-01-02T15:04:05Z0700", "2006-01-02T15:04:05Z07"} {
		if i.Time, err = time.Parse(layout, text); err == nil || text == "null" {
			return nil
		}
	}
	digits, found := strings.CutPrefix(text, unixMillis)
	ms, err := strconv.ParseInt(digits, 10, 64)
	if !found || err != nil {
		return fmt.Errorf(`"time" is %.40s, want a time with a zone, such as "2026-01-02T15:04:05Z"`, data)
	}
	i.Time = time.UnixMilli(ms).UTC()
	return nil
}

func newLine(m *ordered.Message) line[*string] {
	l := line[*string]{Time: instant{m.Time.UTC()}}
	if m.Seq != 0 {
		l.Seq = json.Number(decimal(m.Seq))
	}
	l.Key, l.KeyBase64 = textOrBytes(m.Key)
	l.ID, l.IDBase64 = textOrBytes(m.ID)
	l.Tag, l.TagBase64 = textOrBytes(m.Tag)
	if !utf8.Valid(m.Body) {
		l.BodyBase64 = m.Body
	} else if m.Body != nil {
		l.Body = new(string(m.Body))
	}
	if len(m.Headers) > 0 {
		l.Headers, l.HeadersBase64 = map[string]string{}, map[string][]byte{}
	}
	for name, value := range m.Headers {
		if utf8.ValidString(name) && utf8.ValidString(value) {
			l.Headers[name] = value
		} else {
			l.HeadersBase64[base64.StdEncoding.EncodeToString([]byte(name))] = []byte(value)
		}
	}
	return l
}

func textOrBytes(s string) (string, []byte) {
	if utf8.ValidString(s) {
		return s, nil
	}
	return "", []byte(s)
}

// parseLine reads one JSON object. The message shares no memory with data.
func parseLine(data []byte) (ordered.Message, error) {
	if !utf8.Valid(data) { // The decoder would replace the bytes silently.
		return ordered.Message{}, errors.New("not UTF-8; save the file as UTF-8, and give a binary body as body_base64")
	}
	var l line[json.RawMessage]
	dec := json.NewDecoder(bytes.NewReader(data))
	dec.DisallowUnknownFields()
	if err := dec.Decode(&l); err != nil {
		return ordered.Message{}, explainJSON(err)
	}
	if len(bytes.TrimSpace(data[dec.InputOffset():])) > 0 {
		return ordered.Message{}, errors.New("text follows the JSON object; " + oneObjectPerLine)
	}
	verbatim := l.Body
	if bytes.HasPrefix(verbatim, []byte(`"`)) {
		verbatim = nil
	}
	if loneSurrogates(data) > loneSurrogates(verbatim) { // The decoder has made them all U+FFFD.
		return ordered.Message{}, errors.New(`a \u escape is half of a surrogate pair; give what is not Unicode in a field such as key_base64`)
	}
	return lineMessage(&l)
}

// jsonEscape matches each escape, and captures one that is half of a surrogate pair.
var jsonEscape = regexp.MustCompile(`(?i)\\(?:ud[89ab]..\\ud[c-f]..|(ud[89a-f]..)|.)`)

func loneSurrogates(data []byte) (n int) {
	if !bytes.Contains(data, []byte(`\ud`)) && !bytes.Contains(data, []byte(`\uD`)) {
		return 0
	}
	for at := jsonEscape.FindSubmatchIndex(data); at != nil; at = jsonEscape.FindSubmatchIndex(data) {
		if at[2] >= 0 {
			n++
		}
		data = data[at[1]:]
	}
	return n
}

func lineMessage(l *line[json.RawMessage]) (ordered.Message, error) {
	var errs []error
	either := func(field, text string, binary []byte) string {
		if text != "" && binary != nil {
			errs = append(errs, fmt.Errorf("both %[1]s and %[1]s_base64 are given", field))
		}
		return text + string(binary)
	}
	m := ordered.Message{
		Key: either("key", l.Key, l.KeyBase64), ID: either("id", l.ID, l.IDBase64), Tag: either("tag", l.Tag, l.TagBase64),
		Headers: l.Headers, Body: l.Body, Time: l.Time.Time,
	}
	if l.Seq != "" { // Exports write 7 as "7" or 7.0 too.
		var err error
		if m.Seq, err = strconv.ParseUint(strings.TrimSuffix(string(l.Seq), ".0"), 10, 64); err != nil {
			errs = append(errs, fmt.Errorf(`"seq" is %.40s, want a whole number from 1`, l.Seq))
		}
	}
	if m.Key == "" {
		errs = append(errs, errors.New(`"key" is missing or empty`))
	}
	switch {
	case l.Body == nil:
		m.Body = l.BodyBase64
	case l.BodyBase64 != nil:
		errs = append(errs, errors.New("both body and body_base64 are given"))
	case l.Body[0] == '"':
		var text string
		errs = append(errs, json.Unmarshal(l.Body, &text))
		m.Body = []byte(text)
	}
	for encoded, value := range l.HeadersBase64 {
		name, err := base64.StdEncoding.DecodeString(encoded)
		if err != nil {
			errs = append(errs, fmt.Errorf("a name in headers_base64: %w", err))
		}
		if m.Headers == nil {
			m.Headers = map[string]string{}
		}
		m.Headers[string(name)] = string(value)
	}
	return m, errors.Join(errs...)
}

const oneObjectPerLine = `want one JSON object on each line, such as {"key":"order-1","body":"paid"}`

// explainJSON puts a decoder's error in terms of the input rather than of Go.
func explainJSON(err error) error {
	if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		if wrong.Field == "" {
			return fmt.Errorf("found a JSON %s; %s", wrong.Value, oneObjectPerLine)
		}
		want := map[reflect.Kind]string{
			reflect.String: "a string in quotes", reflect.Slice: "a base64 string", reflect.Map: "an object of strings",
			reflect.Int: "a whole number",
		}[wrong.Type.Kind()]
		if wrong.Field == "seq" {
			want = "a whole number from 1"
		}
		return fmt.Errorf("%q holds a JSON %s, want %s", wrong.Field, wrong.Value, want)
	}
	if _, ok := errors.AsType[*json.SyntaxError](err); ok || errors.Is(err, io.ErrUnexpectedEOF) {
		return fmt.Errorf("%w; %s", err, oneObjectPerLine)
	}
	if field, ok := strings.CutPrefix(err.Error(), "json: unknown field "); ok {
		return fmt.Errorf("unknown field %s; known are key, body, body_base64, id, tag, seq, headers and time", field)
	}
	return err
}

package ordered

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/orderedmq/orderedmq/backend"
	"github.com/orderedmq/orderedmq/internal/digest"
)

// Source says where in a message to find its key, id or sequence number. Set
// one field. The zero value means the message's own.
type Source struct {
	// Header is the name of a header.
	Header string `yaml:"header"`
	// JSON is the path of a string or number in a JSON body, as in "order.id".
	JSON string `yaml:"json"`
	// Func computes the value. It must be quick and must not modify m.
	Func func(m *Message) (string, error) `yaml:"-"`

	// Broker, for ids only, uses the position in the log, or on RabbitMQ the
	// message_id property. A position recognises redeliveries but not resends.
	Broker bool `yaml:"broker"`
	// ContentHash, for ids only, uses a hash of the key, tag and body. Two
	// messages that are equal in those then count as one.
	ContentHash bool `yaml:"content_hash"`
}

func (s Source) choices() (n int) {
	for _, set := range [...]bool{s.Header != "", s.JSON != "", s.Func != nil, s.Broker, s.ContentHash} {
		if set {
			n++
		}
	}
	return n
}

func (s Source) validate(field string) error {
	switch {
	case s.choices() > 1:
		return invalid("ConsumerConfig.%s has more than one source", field)
	case field != "ID" && (s.Broker || s.ContentHash):
		return invalid("ConsumerConfig.%s cannot use Broker or ContentHash, which are for ids", field)
	}
	return nil
}

// fieldReader reads the sources of one message.
type fieldReader struct {
	msg    *Message
	isJSON bool // known to be
}

// read returns the value, which is not empty, of a source other than Broker.
func (r *fieldReader) read(s *Source) (value string, err error) {
	m := r.msg
	switch {
	case s.Header != "":
		if value = m.Headers[s.Header]; value == "" {
			return "", fmt.Errorf("there is no header %q", s.Header)
		}
		return value, nil
	case s.JSON != "":
		if r.isJSON = r.isJSON || json.Valid(m.Body); !r.isJSON { // gjson would read what it can from anything.
			return "", errors.New("the body is not valid JSON")
		}
		return readJSON(m.Body, s.JSON)
	case s.ContentHash:
		return digest.Of(m.Key, m.Tag, string(m.Body)).String(), nil
	}
	defer catchPanic(&err)
	if value, err = s.Func(m); err == nil && value == "" {
		err = errors.New("the function returned an empty value")
	}
	return value, err
}

func readJSON(body []byte, path string) (string, error) {
	switch field := gjson.GetBytes(body, path); {
	case field.Type == gjson.Number:
		return field.Raw, nil // As written, since a float would round a long id.
	case field.Type == gjson.String && field.Str != "":
		return field.Str, nil
	default:
		return "", fmt.Errorf("the body has no string or number at %q", path)
	}
}

// intake turns records into deliveries.
type intake struct {
	key, id, seq *Source // nil for the message's own
	tags         tagFilter
	sequenced    bool
	// The id of a redriven message starts with one of redrives, and goes on
	// with group if it is meant for this one.
	redrives []string
	group    string
}

func newIntake(t Topic, cfg ConsumerConfig) intake {
	chosen := func(s Source) *Source {
		if s.choices() == 0 {
			return nil
		}
		return &s
	}
	tags, _ := parseTags(cfg.Tags) // Validate has checked it.
	redrives := []string{redrivePrefix(t.Name), redrivePrefix(t.scope())}
	for _, f := range cfg.Also {
		redrives = append(redrives, redrivePrefix(f.Topic.Name))
	}
	return intake{
		key: chosen(cfg.Key), id: chosen(cfg.ID), seq: chosen(cfg.Seq), tags: tags, sequenced: cfg.Sequenced,
		redrives: slices.Compact(redrives), group: shortDigest(cfg.Group),
	}
}

// read fills in d from a record of the named log.
func (in *intake) read(d *Delivery, r *backend.Record, log string) {
	d.Message = r.Message
	in.classify(d)
	if d.ignored = d.ignored || r.Void; d.ignored {
		return
	}
	if log != "" && (d.ID == "" || in.id != nil && in.id.Broker && !d.redriven) {
		d.ID = log + "@" + strconv.FormatInt(r.Pos, 10)
	}
	d.flaw = in.extract(d)
	if d.flaw == nil && d.sequenced && (d.Seq == 0 || d.Key == "") {
		d.flaw = errors.New("the consumer is sequenced and the message has no Seq or no Key")
	}
	d.ignored = d.filtered && d.flaw != nil // It has no place in a sequence to fill.
}

// classify decides how d is to be settled.
func (in *intake) classify(d *Delivery) {
	for _, prefix := range in.redrives {
		if rest, ok := strings.CutPrefix(d.ID, prefix); ok {
			// Its place in the sequence is taken, and other groups had the original.
			d.redriven, d.ignored = true, !strings.HasPrefix(rest, in.group)
			return
		}
	}
	d.sequenced = in.sequenced
	if in.tags.rejects(d.Tag) {
		// A sequenced message has to move its key's counter.
		d.filtered, d.ignored = true, !in.sequenced
	}
}

// extract finds the key first, so that a message with another flaw holds it.
func (in *intake) extract(d *Delivery) error {
	r := fieldReader{msg: &d.Message}
	if in.key != nil {
		key, err := r.read(in.key)
		if err != nil {
			return fmt.Errorf("cannot find the key: %w", err)
		}
		d.Key = key
	}
	if d.redriven {
		return nil
	}
	if in.id != nil && !in.id.Broker && !d.filtered {
		id, err := r.read(in.id)
		if err != nil {
			return fmt.Errorf("cannot find the id: %w", err)
		}
		d.ID = id
	}
	if in.seq != nil {
		text, err := r.read(in.seq)
		if err == nil {
			d.Seq, err = strconv.ParseUint(text, 10, 63)
		}
		if err != nil {
			d.Seq = 0
			return fmt.Errorf("cannot find the sequence number: %w", err)
		}
	}
	return nil
}

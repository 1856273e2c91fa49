// Package codec is the binary form of a message, wherever a broker's own fields
// cannot hold it: parked in a store, waiting in an outbox, or packed with others.
//
// A message is a version byte, then key, id, tag, sequence, time, headers and
// body. Numbers are varints and text has its length before it. Time is in Unix
// milliseconds. Time and body follow a byte that says whether they are present.
package codec

import (
	"encoding/binary"
	"errors"
	"fmt"
	"time"

	"github.com/orderedmq/orderedmq/backend"
	"github.com/orderedmq/orderedmq/internal/arena"
)

const version = 1

var errTruncated = errors.New("stored message is truncated or corrupt")

// Append appends m's encoding to b.
func Append(b []byte, m *backend.Message) []byte {
	b = append(b, version)
	b = appendText(appendText(appendText(b, m.Key), m.ID), m.Tag)
	b = binary.AppendUvarint(b, m.Seq)
	if m.Time.IsZero() {
		b = append(b, 0)
	} else {
		b = binary.AppendUvarint(append(b, 1), uint64(m.Time.UnixMilli()))
	}
	b = binary.AppendUvarint(b, uint64(len(m.Headers)))
	for name, value := range m.Headers {
		b = appendText(appendText(b, name), value)
	}
	if m.Body == nil {
		return append(b, 0)
	}
	return appendText(append(b, 1), m.Body)
}

func appendText[T string | []byte](b []byte, text T) []byte {
	return append(binary.AppendUvarint(b, uint64(len(text))), text...)
}

// Decoder reads messages. Its zero value is ready to use.
type Decoder struct {
	strings arena.Strings
	rest    []byte
	failed  bool
}

// Next decodes the first message in b and returns what follows it. The body
// shares b's memory.
func (d *Decoder) Next(b []byte) (m backend.Message, rest []byte, err error) {
	d.rest, d.failed = b, false
	if v := d.number(); v != version && !d.failed {
		return m, nil, fmt.Errorf("stored message has format %d, and this release reads format %d", v, version)
	}
	m.Key, m.ID, m.Tag, m.Seq = d.text(), d.text(), d.text(), d.number()
	if d.number() != 0 {
		m.Time = time.UnixMilli(int64(d.number()))
	}
	for n := d.number(); n > 0 && !d.failed; n-- {
		if m.Headers == nil {
			m.Headers = map[string]string{}
		}
		name := d.text()
		m.Headers[name] = d.text()
	}
	if d.number() != 0 {
		m.Body = d.bytes()
	}
	if d.failed {
		return backend.Message{}, nil, errTruncated
	}
	return m, d.rest, nil
}

func (d *Decoder) number() uint64 {
	n, size := binary.Uvarint(d.rest)
	if size <= 0 {
		d.failed = true
		return 0
	}
	d.rest = d.rest[size:]
	return n
}

func (d *Decoder) bytes() []byte {
	n := d.number()
	if n > uint64(len(d.rest)) {
		d.failed = true
		return nil
	}
	b := d.rest[:n:n]
	d.rest = d.rest[n:]
	return b
}

func (d *Decoder) text() string { return d.strings.Copy(d.bytes()) }

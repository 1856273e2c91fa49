package records

import (
	"bytes"
	"encoding/binary"
	"hash/crc32"
	"math"
	"slices"
	"strconv"
	"time"

	"github.com/segmentio/kafka-go/compress"

	"github.com/orderedmq/orderedmq/backend"
)

const (
	// Overhead bounds what a record adds to the size of a message that has no
	// headers: its own fields, and the id, tag, sequence and time headers.
	Overhead = 128
	// headerOverhead bounds the two lengths of a header.
	headerOverhead = 8

	// maxSkew is how far from now a message's time may be and still be the
	// record's timestamp. Brokers refuse timestamps in the future, and count
	// retention from old ones, which could delete a message on arrival.
	maxSkew = 10 * time.Minute
)

// MaxSize bounds the size of a batch that holds only m.
func MaxSize(m *backend.Message) int {
	return HeaderSize + Overhead + m.Size() + headerOverhead*len(m.Headers)
}

// Stamp numbers a batch, so that the broker recognises a repeat of it.
type Stamp struct {
	Producer int64
	Epoch    int16
	Sequence int32
}

// Encoder writes batches. It is safe for concurrent use.
type Encoder struct {
	Compression compress.Compression
	// TimeInHeader is for topics where the broker may overwrite timestamps.
	TimeInHeader bool
}

// Append appends a batch of one or more messages to b.
func (e Encoder) Append(b []byte, msgs []backend.Message, stamp Stamp, now time.Time) ([]byte, error) {
	start := len(b)
	b = append(b, make([]byte, HeaderSize)...)
	nowMilli := now.UnixMilli()
	baseTime, maxTime := int64(0), int64(math.MinInt64)
	for i := range msgs {
		m := &msgs[i]
		timestamp := m.Time.UnixMilli()
		if timestamp < nowMilli-maxSkew.Milliseconds() || timestamp > nowMilli+maxSkew.Milliseconds() {
			timestamp = nowMilli
		}
		if i == 0 {
			baseTime = timestamp
		}
		maxTime = max(maxTime, timestamp)
		b = appendRecord(b, m, i, timestamp-baseTime, e.TimeInHeader || timestamp != m.Time.UnixMilli())
	}
	if codec := e.Compression.Codec(); codec != nil {
		var err error
		if b, err = deflate(b, start+HeaderSize, codec); err != nil {
			return nil, err
		}
	}

	batch, be := b[start:], binary.BigEndian
	be.PutUint32(batch[atLength:], uint32(len(batch)-atLeaderEpoch))
	be.PutUint32(batch[atLeaderEpoch:], math.MaxUint32) // The broker fills it in.
	batch[atMagic] = magic
	be.PutUint16(batch[atAttributes:], uint16(e.Compression))
	be.PutUint32(batch[atLastDelta:], uint32(len(msgs)-1))
	be.PutUint64(batch[atBaseTime:], uint64(baseTime))
	be.PutUint64(batch[atMaxTime:], uint64(maxTime))
	be.PutUint64(batch[atProducerID:], uint64(stamp.Producer))
	be.PutUint16(batch[atEpoch:], uint16(stamp.Epoch))
	be.PutUint32(batch[atSequence:], uint32(stamp.Sequence))
	be.PutUint32(batch[atCount:], uint32(len(msgs)))
	be.PutUint32(batch[atChecksum:], crc32.Checksum(batch[atAttributes:], castagnoli))
	return b, nil
}

func appendRecord(b []byte, m *backend.Message, offsetDelta int, timeDelta int64, timeInHeader bool) []byte {
	// The length comes first. Leave it the two bytes that most records need.
	const guess = 2
	start := len(b)
	b = append(b, 0, 0, 0) // The third byte is the record's attributes.
	b = binary.AppendVarint(b, timeDelta)
	b = binary.AppendVarint(b, int64(offsetDelta))
	b = appendField(b, m.Key)
	if m.Body == nil {
		b = binary.AppendVarint(b, -1)
	} else {
		b = appendField(b, m.Body)
	}
	b = appendHeaders(b, m, timeInHeader)

	var scratch [binary.MaxVarintLen64]byte
	length := binary.AppendVarint(scratch[:0], int64(len(b)-start-guess))
	if len(length) != guess {
		return slices.Replace(b, start, start+guess, length...)
	}
	b[start], b[start+1] = length[0], length[1]
	return b
}

func appendHeaders(b []byte, m *backend.Message, timeInHeader bool) []byte {
	count := len(m.Headers)
	for _, present := range [...]bool{m.ID != "", m.Tag != "", m.Seq != 0, timeInHeader} {
		if present {
			count++
		}
	}
	b = binary.AppendVarint(b, int64(count))
	var digits [20]byte
	if m.ID != "" {
		b = appendField(appendField(b, headerID), m.ID)
	}
	if m.Tag != "" {
		b = appendField(appendField(b, headerTag), m.Tag)
	}
	if m.Seq != 0 {
		b = appendField(appendField(b, headerSeq), strconv.AppendUint(digits[:0], m.Seq, 10))
	}
	if timeInHeader {
		b = appendField(appendField(b, headerTime), strconv.AppendInt(digits[:0], m.Time.UnixMilli(), 10))
	}
	if len(m.Headers) > 0 { // Starting a range costs more than this test.
		for name, value := range m.Headers {
			b = appendField(appendField(b, name), value)
		}
	}
	return b
}

func appendField[T string | []byte](b []byte, field T) []byte {
	return append(binary.AppendVarint(b, int64(len(field))), field...)
}

// deflate replaces b[from:] with its compressed form.
func deflate(b []byte, from int, codec compress.Codec) ([]byte, error) {
	out := bytes.NewBuffer(b) // The output follows the input, in the same reusable memory.
	w := codec.NewWriter(out)
	if _, err := w.Write(b[from:]); err != nil {
		return nil, err
	}
	if err := w.Close(); err != nil {
		return nil, err
	}
	return slices.Delete(out.Bytes(), from, len(b)), nil
}

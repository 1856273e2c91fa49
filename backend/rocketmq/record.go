package rocketmq

import (
	"bytes"
	"compress/zlib"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/klauspost/compress/zstd"
	"github.com/pierrec/lz4/v4"

	"github.com/orderedmq/orderedmq/backend"
	"github.com/orderedmq/orderedmq/backend/rocketmq/internal/remoting"
	"github.com/orderedmq/orderedmq/internal/arena"
)

// entryOverhead is the size of a batch's entry without body and properties.
const entryOverhead = 22

// encodeBatch returns the body of a request that stores messages together. A
// lone message is sent as a batch too: a single send would refuse an empty
// body, and mangle properties that are not UTF-8.
func encodeBatch(messages []backend.Message) []byte {
	const usualNames = 64
	size := 0
	for i := range messages {
		size += entryOverhead + usualNames + messages[i].Size()
	}
	be := binary.BigEndian
	b := make([]byte, 0, size)
	for i := range messages {
		m, entry := &messages[i], len(b)
		b = append(b, make([]byte, 16)...) // size; magic, checksum and flag may be 0
		b = append(be.AppendUint32(b, uint32(len(m.Body))), m.Body...)
		properties := len(b) + 2
		b = appendProperties(append(b, 0, 0), m)
		be.PutUint16(b[properties-2:], uint16(len(b)-properties))
		be.PutUint32(b[entry:], uint32(len(b)-entry))
	}
	return b
}

// The format of a stored record.
const (
	recordOverhead = 75 // its size without hosts, body, topic and properties

	magicShortTopic = -626843481
	magicLongTopic  = -626843477

	flagCompressed  = 1 << 0
	flagBornHostV6  = 1 << 4
	flagStoreHostV6 = 1 << 5
	flagInnerBatch  = 1 << 7
	codecMask       = 7 << 8
	codecLZ4        = 1 << 8
	codecZstd       = 2 << 8

	// maxInflated bounds the body that a compressed one may turn into.
	maxInflated = 64 << 20
)

var errBadRecord = errors.New("the broker sent a malformed record")

// decodeRecord reads the first record of a pull's reply into r, and returns the
// others. The client's primitive.DecodeMessage would cost more than the rest of the
// consumer. It also checks no bounds, and leaves LZ4 and Zstandard bodies compressed.
func decodeRecord(r *backend.Record, b []byte, strings *arena.Strings) (rest []byte, err error) {
	all := remoting.Reader{Rest: b}
	in := remoting.Reader{Rest: all.Bytes(all.Int32() - 4)}
	magic := in.Int32()
	in.Bytes(12) // checksum, queue, the application's flag
	offset, logOffset, flags, born := in.Int64(), in.Int64(), in.Int32(), in.Int64()
	in.Bytes(hostSize(flags&flagBornHostV6) + 8) // and the time of storing
	storeHost := in.Bytes(hostSize(flags & flagStoreHostV6))
	in.Bytes(12) // retries, transaction
	body := in.Bytes(in.Int32())
	switch magic {
	case magicShortTopic:
		in.Bytes(in.Uint8())
	case magicLongTopic:
		in.Bytes(in.Int16())
	default:
		return nil, errBadRecord
	}
	properties := in.Bytes(in.Int16())
	if in.Short || offset < 0 {
		return nil, errBadRecord
	}
	if flags&flagInnerBatch != 0 {
		return nil, fmt.Errorf("%w: topics with queue.type=BatchCQ are not supported", backend.ErrConfig)
	}
	if flags&flagCompressed != 0 {
		if body, err = inflate(body, flags); err != nil {
			return nil, fmt.Errorf("decompress the message at offset %d: %w", offset, err)
		}
	}

	*r = backend.Record{Pos: offset, Message: backend.Message{Body: body, Time: time.UnixMilli(born)}}
	setProperties(&r.Message, strings.Copy(properties))
	if r.ID == "" { // RocketMQ's own id, which not even a recreated topic repeats
		r.ID = fmt.Sprintf("%X%016X", storeHost, logOffset)
	}
	return all.Rest, nil
}

// hostSize is the size of an address and its port.
func hostSize(v6 int) int {
	if v6 != 0 {
		return 16 + 4
	}
	return 4 + 4
}

func inflate(body []byte, flags int) ([]byte, error) {
	var r io.Reader = bytes.NewReader(body)
	switch flags & codecMask {
	case codecLZ4:
		r = lz4.NewReader(r)
	case codecZstd:
		decoder, err := zstd.NewReader(r, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxMemory(maxInflated))
		if err != nil {
			return nil, err
		}
		defer decoder.Close()
		r = decoder
	default:
		var err error
		if r, err = zlib.NewReader(r); err != nil {
			return nil, err
		}
	}
	body, err := io.ReadAll(io.LimitReader(r, maxInflated+1))
	if len(body) > maxInflated {
		return nil, fmt.Errorf("the body exceeds %d MiB", maxInflated>>20)
	}
	return body[:len(body):len(body)], err
}

package rabbitmq

import (
	"encoding/binary"
	"errors"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/orderedmq/orderedmq/backend"
	"github.com/orderedmq/orderedmq/internal/codec"
)

const (
	// packType is the content type of a pack: a version byte, the number of
	// messages as a varint, then each message in package codec's form.
	packType    = "application/vnd.ordmq.pack"
	packVersion = 1

	// Packs are small because the broker counts prefetch in packs, and holds
	// what is prefetched in memory.
	packMessages = 1024
	packBytes    = 64 << 10
)

var errBadPack = errors.New("it is corrupt, or of a newer format")

// encodePack returns ms as one AMQP message, whose body it appends to buffer.
func encodePack(ms []backend.Message, buffer []byte) amqp.Publishing {
	buffer = binary.AppendUvarint(append(buffer, packVersion), uint64(len(ms)))
	for i := range ms {
		buffer = codec.Append(buffer, &ms[i])
	}
	return amqp.Publishing{DeliveryMode: amqp.Persistent, ContentType: packType, Body: buffer}
}

// packReader reads a pack one message at a time, which bounds the memory that
// it takes whatever the pack holds.
type packReader struct {
	// left counts the messages to come. It stays above 0 in a pack that is
	// corrupt, so that nothing acknowledges or passes it.
	left    int64
	rest    []byte
	decoder codec.Decoder
}

func (r *packReader) open(body []byte) {
	r.left, r.rest = 1, nil
	if len(body) == 0 || body[0] != packVersion {
		return
	}
	if n, size := binary.Uvarint(body[1:]); size > 0 && 0 < n && n < uint64(len(body)) {
		r.left, r.rest = int64(n), body[1+size:]
	}
}

// read returns the next message, of which one must be left.
func (r *packReader) read() (backend.Message, error) {
	m, rest, err := r.decoder.Next(r.rest)
	if err != nil || (r.left == 1) != (len(rest) == 0) {
		return backend.Message{}, errBadPack
	}
	r.left, r.rest = r.left-1, rest
	return m, nil
}

package kafka

import (
	"bufio"
	"encoding/binary"
	"errors"
	"io"

	"github.com/google/uuid"
	"github.com/segmentio/kafka-go/protocol"
)

// This file serves the three requests that kafka-go does not encode for the
// driver. Its Metadata and Fetch have no topic ids, and its Fetch and Produce
// copy and allocate per record.

// request is a request being encoded.
type request []byte

const atCorrelationID = 8

// newRequest writes a header over buffer. [link.send] completes it.
func newRequest(buffer []byte, key protocol.ApiKey, clientID string) request {
	return request(buffer[:0]).int32(0).int16(int16(key)).int16(versions[key]).int32(0).string(clientID)
}

func (r request) int8(n int8) request   { return append(r, byte(n)) }
func (r request) int16(n int16) request { return binary.BigEndian.AppendUint16(r, uint16(n)) }
func (r request) int32(n int32) request { return binary.BigEndian.AppendUint32(r, uint32(n)) }
func (r request) int64(n int64) request { return binary.BigEndian.AppendUint64(r, uint64(n)) }

func (r request) string(s string) request   { return append(r.int16(int16(len(s))), s...) }
func (r request) uuid(id uuid.UUID) request { return append(r, id[:]...) }

// The following are the forms of flexible versions.

func (r request) length(n int) request           { return binary.AppendUvarint(r, uint64(n)+1) }
func (r request) compactString(s string) request { return append(r.length(len(s)), s...) }
func (r request) noTags() request                { return append(r, 0) }

var errMalformed = errors.New("malformed response")

// response reads a response of a flexible version from the connection. After
// the first error, its methods return zeros.
type response struct {
	in   *bufio.Reader
	left int
	err  error
	word [16]byte
}

// take accounts for n bytes that are about to be read.
func (r *response) take(n int) bool {
	if r.err == nil && n > r.left {
		r.err = errMalformed
	}
	if r.err != nil {
		return false
	}
	r.left -= n
	return true
}

func (r *response) read(b []byte) []byte {
	if r.take(len(b)) {
		_, r.err = io.ReadFull(r.in, b)
	}
	if r.err != nil {
		clear(b)
	}
	return b
}

func (r *response) skip(n int) {
	if r.take(n) {
		_, r.err = r.in.Discard(n)
	}
}

func (r *response) int16() int16    { return int16(binary.BigEndian.Uint16(r.read(r.word[:2]))) }
func (r *response) int32() int32    { return int32(binary.BigEndian.Uint32(r.read(r.word[:4]))) }
func (r *response) int64() int64    { return int64(binary.BigEndian.Uint64(r.read(r.word[:8]))) }
func (r *response) uuid() uuid.UUID { return uuid.UUID(r.read(r.word[:])) }
func (r *response) string() string  { return string(r.read(make([]byte, r.length()))) }

// ReadByte implements [io.ByteReader].
func (r *response) ReadByte() (byte, error) {
	b := r.read(r.word[:1])
	return b[0], r.err
}

// count reads a varint that is at most the number of bytes left, plus slack.
func (r *response) count(slack int) int {
	n, err := binary.ReadUvarint(r)
	if r.err == nil && (err != nil || n > uint64(r.left+slack)) {
		r.err = errMalformed
	}
	if r.err != nil {
		return 0
	}
	return int(n)
}

// length reads the length of a string, bytes or an array. Null is empty.
func (r *response) length() int { return max(0, r.count(1)-1) }

// each reads an array of structures.
func (r *response) each(element func()) {
	for n := r.length(); n > 0 && r.err == nil; n-- {
		element()
		r.tags()
	}
}

// tags skips the tagged fields that end a structure.
func (r *response) tags() {
	for n := r.count(0); n > 0 && r.err == nil; n-- {
		if _, err := binary.ReadUvarint(r); err != nil && r.err == nil {
			r.err = errMalformed
		}
		r.skip(r.count(0))
	}
}

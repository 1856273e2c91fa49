package rabbitmq

import (
	"fmt"
	"os"

	"github.com/orderedmq/orderedmq/backend"
	"github.com/orderedmq/orderedmq/internal/codec"
)

// segmentSize is how much a file grows before the next one starts. A file's
// space comes back only when all of it has been read.
const segmentSize = 64 << 20

// spill keeps messages in temporary files that only this process can reach.
// Nothing depends on them surviving: the broker has every message too.
type spill struct {
	current *segment // nil if the last message written has been freed
	buffer  []byte
	decoder codec.Decoder
}

type segment struct {
	file     *os.File
	size     int64
	messages int
}

// place is where a message is on disk.
type place struct {
	segment *segment
	offset  int64
	size    int
}

func (s *spill) write(m *backend.Message) (place, error) {
	if s.current == nil || s.current.size >= segmentSize {
		file, err := os.CreateTemp("", "ordmq-prefetch-")
		if err != nil {
			return place{}, err
		}
		_ = os.Remove(file.Name()) // Where the system allows it, a crash then leaves nothing.
		s.current = &segment{file: file}
	}
	s.buffer = codec.Append(s.buffer[:0], m)
	p := place{s.current, s.current.size, len(s.buffer)}
	p.segment.messages++
	if _, err := p.segment.file.WriteAt(s.buffer, p.offset); err != nil {
		s.free(p)
		return place{}, err
	}
	p.segment.size += int64(p.size)
	return p, nil
}

func (s *spill) read(p place) (m backend.Message, err error) {
	encoded := make([]byte, p.size)
	if _, err = p.segment.file.ReadAt(encoded, p.offset); err == nil {
		m, _, err = s.decoder.Next(encoded)
	}
	if err != nil {
		return m, fmt.Errorf("reading a prefetched message back from disk: %w", err)
	}
	return m, nil
}

func (s *spill) free(p place) {
	if p.segment.messages--; p.segment.messages > 0 {
		return
	}
	name := p.segment.file.Name()
	_ = p.segment.file.Close()
	_ = os.Remove(name)
	if s.current == p.segment {
		s.current, s.buffer = nil, nil
	}
}

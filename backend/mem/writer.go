package mem

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/orderedmq/orderedmq/backend"
)

type writer struct {
	topic      *topic
	maxMessage int
}

func (w *writer) Limits() backend.Limits {
	return backend.Limits{Messages: 4096, Bytes: 1 << 20, Calls: 1, Atomic: true}
}

func (w *writer) Check(m *backend.Message, spare int) error {
	if size := m.Size() + spare; size > w.maxMessage {
		return fmt.Errorf("%w: the message has %d bytes, and max_message_bytes is %d", backend.ErrRefused, size, w.maxMessage)
	}
	return nil
}

func (*writer) Route(int) int { return 0 }

func (w *writer) Append(_ context.Context, batches []backend.Batch) {
	for i := range batches {
		b := &batches[i]
		if err := w.topic.err(); err != nil {
			b.Err = fmt.Errorf("%w: %w", backend.ErrNotSent, err)
			continue
		}
		msgs, bodyBytes := slices.Clone(b.Messages), 0
		for j := range msgs {
			bodyBytes += len(msgs[j].Body)
		}
		bodies := make([]byte, 0, bodyBytes)
		for j := range msgs {
			bodies = detach(&msgs[j], bodies)
			msgs[j].Time = time.UnixMilli(msgs[j].Time.UnixMilli())
		}
		w.topic.partitions[b.Partition].append(msgs)
		b.Err = nil
	}
}

func (*writer) Close(context.Context) error { return nil }

// detach gives m its own headers and body, and returns bodies with that body appended.
func detach(m *backend.Message, bodies []byte) []byte {
	if len(m.Headers) == 0 {
		m.Headers = nil
	} else {
		m.Headers = maps.Clone(m.Headers)
	}
	if m.Body != nil {
		start := len(bodies)
		bodies = append(bodies, m.Body...)
		m.Body = slices.Clip(bodies[start:])
	}
	return bodies
}

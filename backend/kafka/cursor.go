package kafka

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	kafkago "github.com/segmentio/kafka-go"

	"github.com/orderedmq/orderedmq/backend"
	"github.com/orderedmq/orderedmq/backend/kafka/internal/progress"
	"github.com/orderedmq/orderedmq/backend/kafka/internal/records"
)

// cursor reads one claimed partition. Its commits are in commit.go.
type cursor struct {
	member    *member
	partition int32
	lease     *backend.Lease
	start     progress.Progress
	inbox     *inbox
	returned  atomic.Int64 // The offset after the last record that Fetch returned.

	// Only Fetch uses these.
	decoder *records.Decoder
	chunk   chunk // What the decoder is reading.

	metadataLimit int // Only Commit uses it.
}

func newCursor(m *member, partition int32, lease *backend.Lease, start progress.Progress, resumed bool) *cursor {
	c := &cursor{
		member: m, partition: partition, lease: lease, start: start,
		inbox:         &inbox{partition: partition, next: start.Offset, anchored: resumed, ready: newSignal()},
		decoder:       records.NewDecoder(start),
		metadataLimit: maxMetadata,
	}
	c.returned.Store(start.Offset)
	return c
}

func (c *cursor) wrap(err error) error {
	if err == nil {
		return nil
	}
	if errors.Is(err, records.ErrUnsupported) {
		err = fmt.Errorf("%w: %w", backend.ErrConfig, err)
	}
	return fmt.Errorf("kafka: topic %q, partition %d: %w", c.member.Topic.Name, c.partition, err)
}

// Fetch implements [backend.Cursor].
func (c *cursor) Fetch(ctx context.Context, dst []backend.Record, bytes int) (int, error) {
	for {
		n, err := c.read(dst, bytes)
		if n > 0 || len(dst) == 0 { // An error will come again.
			c.returned.Store(c.decoder.Next())
			return n, nil
		}
		if codeOf(err) == kafkago.OffsetOutOfRange {
			err = c.relocate(ctx)
		}
		if err != nil {
			return 0, c.wrap(err)
		}
		select {
		case <-c.inbox.ready:
		case <-ctx.Done():
			return 0, ctx.Err()
		}
	}
}

// read decodes what has arrived, without waiting.
func (c *cursor) read(dst []backend.Record, room int) (n int, err error) {
	fetcher := c.member.fetcher
	for {
		if n, room, err = c.decoder.Read(dst, n, room); err != nil {
			c.load(chunk{})
			fetcher.rewind(c.inbox, c.decoder.Next(), err)
		} else if !c.decoder.Empty() {
			return n, nil
		}
		next, err := fetcher.take(c.inbox, n == 0)
		if c.load(next); next.batches == nil {
			return n, err
		}
	}
}

func (c *cursor) load(next chunk) {
	c.chunk.free()
	c.chunk = next
	c.decoder.Load(next.batches, next.aborted)
}

// relocate handles a position that is outside the log. That is a loss, unless
// the group is new and simply starts where the log does.
func (c *cursor) relocate(ctx context.Context) error {
	start, err := c.offset(ctx, startOffset)
	if err != nil {
		return err
	}
	end, err := c.offset(ctx, endOffset)
	if err != nil {
		return err
	}
	const advice = "to accept the loss, stop the group and move it with kafka-consumer-groups --reset-offsets"
	switch next, anchored := c.member.fetcher.position(c.inbox); {
	case !anchored:
		c.decoder = records.NewDecoder(progress.Progress{Offset: start})
		c.member.fetcher.rewind(c.inbox, start, nil)
	case next < start:
		return fmt.Errorf("%w: offsets %d to %d were deleted before group %q read them; raise the topic's retention, and %s --to-earliest",
			backend.ErrMessagesLost, next, start-1, c.member.Group, advice)
	case next > end:
		return fmt.Errorf("%w: group %q is at offset %d, but the log ends at %d, as after an unclean leader election; %s",
			backend.ErrMessagesLost, c.member.Group, next, end, advice)
	default:
		c.member.fetcher.rewind(c.inbox, next, nil)
	}
	return nil
}

// Newest implements [backend.Cursor].
func (c *cursor) Newest(ctx context.Context) (int64, error) {
	end, err := c.offset(ctx, stableOffset)
	if err != nil {
		return 0, c.wrap(err)
	}
	// A log that retention has emptied ends after offsets that nobody returns.
	start, err := c.offset(ctx, startOffset)
	if err != nil {
		return 0, c.wrap(err)
	}
	if end <= max(start, c.returned.Load()) {
		return -1, nil
	}
	return end - 1, nil
}

// offset takes turns with the other cursors, so that they share a connection.
func (c *cursor) offset(ctx context.Context, which bound) (int64, error) {
	m := c.member
	select {
	case m.fetcher.turn <- struct{}{}:
		defer func() { <-m.fetcher.turn }()
	case <-ctx.Done():
		return 0, ctx.Err()
	}
	l := m.topic.layout()
	if l.err != nil {
		return 0, l.err
	}
	offsets, err := m.conn.offsets(ctx, l, []int32{c.partition}, which)
	if err != nil {
		m.topic.stale.raise()
	}
	return offsets[c.partition], err
}

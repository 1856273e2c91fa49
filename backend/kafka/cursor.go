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
	"github.com/orderedmq/orderedmq/internal/wait"
)

// cursor reads one claimed partition. Its commits are in commit.go.
type cursor struct {
	member    *member
	partition int32
	lease     *backend.Lease
	inbox     *inbox
	// start is what the claim began with. It is nil until that is committed.
	start    atomic.Pointer[progress.Progress]
	returned atomic.Int64 // The offset after the last record that Fetch returned.

	// Only Fetch uses these.
	decoder *records.Decoder
	chunk   chunk // What the decoder is reading.

	metadataLimit int // Only one commit at a time uses it.
}

func newCursor(m *member, partition int32, lease *backend.Lease) *cursor {
	return &cursor{
		member: m, partition: partition, lease: lease, metadataLimit: maxMetadata,
		inbox: &inbox{partition: partition, ready: wait.NewSignal(), halted: true},
	}
}

func (c *cursor) resume(start progress.Progress) {
	c.decoder = records.NewDecoder(start)
	c.returned.Store(start.Offset)
	c.start.Store(&start)
	c.member.fetcher.seek(c.inbox, start.Offset, nil)
}

// begin starts a new group where the log starts. It commits that at once, or a
// partition that the group has found empty could later lose messages unnoticed.
func (c *cursor) begin(ctx context.Context) error {
	offset, err := c.offset(ctx, startOffset)
	if err != nil {
		return err
	}
	start := progress.Progress{Offset: offset}
	if _, err := c.commit(ctx, start); err != nil {
		return err
	}
	c.resume(start)
	return nil
}

func (c *cursor) wrap(err error) error {
	if err == nil {
		return nil
	}
	if errors.Is(err, records.ErrUnsupported) {
		err = fmt.Errorf("%w: %w", backend.ErrConfig, err)
	}
	return fmt.Errorf("kafka: partition %d: %w", c.partition, err)
}

// Fetch implements [backend.Cursor].
func (c *cursor) Fetch(ctx context.Context, dst []backend.Record, bytes int) (int, error) {
	if c.start.Load() == nil {
		if err := c.begin(ctx); err != nil {
			return 0, c.wrap(err)
		}
	}
	for {
		n, err := c.read(dst, bytes)
		if n > 0 || len(dst) == 0 { // An error will come again.
			c.returned.Store(c.decoder.Next())
			return n, nil
		}
		if codeOf(err) == kafkago.OffsetOutOfRange {
			err = c.checkRange(ctx)
		}
		if err != nil {
			return 0, c.wrap(err)
		}
		select {
		case <-c.inbox.ready:
		case <-c.lease.Lost():
			return 0, c.wrap(errNotOwner)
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
			fetcher.seek(c.inbox, c.decoder.Next(), err)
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

// checkRange explains a position that the leader found outside the log, or
// fetches from it again if it is inside after all.
func (c *cursor) checkRange(ctx context.Context) error {
	start, err := c.offset(ctx, startOffset)
	if err != nil {
		return err
	}
	end, err := c.offset(ctx, endOffset)
	if err != nil {
		return err
	}
	const advice = "to accept the loss, stop the group and move it with kafka-consumer-groups --reset-offsets"
	switch next := c.decoder.Next(); {
	case next < start:
		return fmt.Errorf("%w: offsets %d to %d were deleted before group %q read them; raise the topic's retention, and %s --to-earliest",
			backend.ErrMessagesLost, next, start-1, c.member.Group, advice)
	case next > end:
		return fmt.Errorf("%w: group %q is at offset %d, but the log ends at %d, as after an unclean leader election; %s",
			backend.ErrMessagesLost, c.member.Group, next, end, advice)
	default:
		c.member.fetcher.seek(c.inbox, next, nil)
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
		m.topic.stale.Poke()
	}
	return offsets[c.partition], err
}

package ledger

import (
	"context"
	"errors"
	"time"
)

// ErrFull means that a group has parked as many bytes as the store allows.
var ErrFull = errors.New("the store's room for parked messages is used up")

// Parking keeps a durable queue for each key that cannot go on, and an index of
// those keys. A key with a queue is always in the index, whatever crashes or
// races; a key in the index may have an empty queue.
type Parking interface {
	// Park appends to a key's queue, and files the key under s.Partition. It
	// omits a message whose id is in the queue already, and one that would be
	// found Duplicate, since its marker could expire while it waits. It returns
	// ErrFull, and parks nothing, if the group is at its limit.
	Park(ctx context.Context, s Scope, key string, ms []Parked) error

	// Peek returns the head of a key's queue, ordered by Seq and then by
	// arrival: at most n messages and, after the first, at most bytes of Data.
	// It stops before a message whose Seq is more than one above both the key's
	// counter and the Seq returned before it.
	Peek(ctx context.Context, s Scope, key string, n, bytes int) ([]Parked, error)

	// Unpark removes messages, perhaps none, from a key's queue. If that leaves
	// the queue empty, it removes the key and its note from the index.
	Unpark(ctx context.Context, s Scope, key string, ids []string) error

	// Annotate replaces the note of a key, if the key is in the index.
	Annotate(ctx context.Context, s Scope, key string, note []byte) error

	// Keys returns a page of about n keys from the index of all partitions.
	// The cursor is empty for the first page, and next is empty after the last.
	// A key that is in the index throughout is on at least one page.
	Keys(ctx context.Context, s Scope, cursor string, n int) (keys []Key, next string, err error)
}

// Parked is a message in a key's queue.
type Parked struct {
	ID string
	// Seq is as in Ref.
	Seq uint64
	// Data is the whole message, encoded by the engine.
	Data []byte
}

// Key is an entry of the index.
type Key struct {
	Key       string
	Partition int
	// Messages and Bytes measure the queue.
	Messages, Bytes int64
	// Since is when the key entered the index.
	Since time.Time
	// Counter is the key's counter, and First the lowest Seq in its queue.
	Counter, First uint64
	// Note is what Annotate stored.
	Note []byte
}

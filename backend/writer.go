package backend

import "context"

// Writer appends to the partitions of one topic. It is safe for concurrent use.
type Writer interface {
	// Limits returns the same value throughout the writer's life.
	Limits() Limits

	// Check returns why m, with spare more bytes of headers, could not arrive
	// intact, or nil. It does no I/O and is called for every message.
	Check(m *Message, spare int) error

	// Route does no I/O either. Partitions with the same route may share a
	// call of Append. The answer may change, as when a leader moves.
	Route(partition int) int

	// Append makes one attempt, of bounded duration, to store each batch
	// durably and in order, and records the outcome in it. It keeps nothing
	// that it was given.
	//
	// A partition is in at most one call at a time. If a batch for an Atomic
	// writer has an unknown outcome, the partition's next batch is the same
	// one, so that an idempotent writer can reuse its sequence number.
	Append(ctx context.Context, batches []Batch)

	// Close frees the writer. No call of Append is running.
	Close(ctx context.Context) error
}

// Limits tells the engine how to form batches.
type Limits struct {
	// Messages and Bytes bound one batch. Bytes is compared with the sum of
	// Message.Size, so leave room for the encoding. A larger message that
	// passed Check is sent alone.
	Messages, Bytes int
	// Calls bounds the concurrent calls of Append on one route.
	Calls int
	// Atomic promises that a batch is stored whole or not at all. Without it,
	// a batch holds at most one message of each key.
	Atomic bool
}

// Batch is a run of messages for one partition, and what became of them.
//
// An outcome is nil for stored, an error wrapping [ErrRefused] or [ErrNotSent]
// if certainly not stored, and any other error if unknown. A [Fatal] outcome
// fails the messages; the engine retries the other errors, except refusals.
type Batch struct {
	Partition int
	Messages  []Message

	// Err is the outcome of every message, unless Errs is set. The engine
	// splits a batch that is refused whole to find the culprit.
	Err error
	// Errs holds one outcome for each message. Atomic writers leave it nil.
	Errs []error
}

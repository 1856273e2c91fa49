// Package ledger is what the engine needs from a store: markers that say which
// messages are settled, counters for sequenced keys, and queues for parked
// keys. Applications do not use it; stores implement it.
//
// Keys and ids are arbitrary bytes of any length, compared exactly. A key may be
// empty. Every method is safe for concurrent use, also from several processes,
// and safe to repeat after an error, whose outcome is always unknown.
package ledger

import (
	"context"
	"time"
)

// Ledger is the engine's view of a store.
type Ledger interface {
	Markers
	Parking

	// Traits returns the same value throughout the ledger's life.
	Traits() Traits

	// Forget removes all that the store has for a group and topic.
	Forget(ctx context.Context, s Scope) error
}

// Traits describes a store.
type Traits struct {
	// Durable says that the store may hold the only copy of a message.
	Durable bool
	// Retention is how long after a message was applied a resend of it is
	// still recognised.
	Retention time.Duration
}

// Scope says whose records a call is about. Group and Topic identify them.
type Scope struct {
	Group, Topic string
	// Partition only files a marker for Expire, and a parked key for its
	// owner. It plays no part in finding either.
	Partition int
}

// Ref identifies a message within a scope.
type Ref struct {
	Key, ID string
	// Seq is 0 unless the consumer is sequenced. If it is set, the key's
	// counter takes the place of a marker: the message is next if Seq is one
	// above the counter, and settling it moves the counter, which starts at 0
	// and never expires. Only Dead and Partial leave a marker as well.
	Seq uint64
}

// Markers records which messages are settled.
type Markers interface {
	// Bury settles a message without its effect, unless it is settled already
	// or Early, and competes for the same marker as the effect does. With an
	// empty note, later calls find the message Duplicate. With a note, this
	// call and later ones find it Dead. Only force replaces a Partial marker.
	Bury(ctx context.Context, s Scope, r Ref, note string, force bool) (Outcome, error)

	// Advance raises a key's counter to seq, if it is lower.
	Advance(ctx context.Context, s Scope, key string, seq uint64) error

	// Expire deletes the partition's markers that were written more than age
	// plus the retention ago, by the store's clock, except Partial ones and
	// those of messages that are still parked. The engine calls it periodically,
	// once all that the partition held age ago is committed. Nothing else
	// removes a marker, so no outage outlasts one.
	Expire(ctx context.Context, s Scope, age time.Duration) error
}

// State is what became of a message.
type State uint8

// The states of a message.
const (
	// Applied means that this call settled the message.
	Applied State = iota
	// Duplicate means that an earlier call did.
	Duplicate
	// Dead means that it was given up, and belongs in the dead-letter topic.
	Dead
	// Partial means that only part of its effect is in the store. It is not
	// settled, and it must not run again.
	Partial
	// Early means that its predecessor in the sequence is not settled.
	Early
)

// Outcome is the result of an attempt to settle a message.
type Outcome struct {
	State State
	// Note is what a Dead message was buried with, or why one is Partial.
	Note string
	// Waiting says that a sequenced key has parked messages. It is read
	// atomically with the counter, so that either the one who parks a message
	// or the one who settles its predecessor sees that it can run.
	Waiting bool
}

package dedup

import (
	"context"
	"time"

	"github.com/orderedmq/orderedmq/ordered/ledger"
)

// Store commits an effect together with the marker that keeps it from happening
// again. T is the transaction through which a handler writes. Package storetest
// checks an implementation.
type Store[T any] interface {
	ledger.Ledger

	// Apply settles consecutive messages of one key, and returns an outcome for
	// each. A message that is not settled, Partial or Early is fresh, unless it
	// repeats the id or number of an earlier one in refs, which makes it
	// Duplicate. Messages after a Partial or Early one are Early.
	//
	// If any is fresh, Apply calls effect with their indexes, and commits its
	// writes and their markers together or not at all. It may call effect again
	// after rolling a call back.
	//
	// An error from effect is returned as it is, unless a rival has settled the
	// messages meanwhile. A panic in effect rolls back and reaches the caller.
	// A failure that is the store's rather than the message's, such as a lost
	// connection, wraps [ordered.ErrPostponed], even if effect reported it.
	Apply(ctx context.Context, s ledger.Scope, refs []ledger.Ref,
		effect func(ctx context.Context, tx T, fresh []int) error) ([]ledger.Outcome, error)

	// Lease gives the holder of token a key for ttl, by the store's clock, and
	// reports whether it did: it does not while another token's lease lasts.
	// The holder renews with the same call, and releases with a ttl of 0.
	Lease(ctx context.Context, s ledger.Scope, key, token string, ttl time.Duration) (bool, error)
}

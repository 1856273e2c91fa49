// Package dedup makes a handler's effect happen once, although brokers deliver
// at least once.
//
// [Once] and [OnceBatch] commit the effect and a marker together, in Redis
// (package redisstore) or a SQL database (package sqlstore). [Leased] is for
// effects that no store can commit, such as a call to another service.
//
// Pass the handlers to Consume as they are: see [ordered.Bind].
package dedup

import (
	"context"

	"github.com/orderedmq/orderedmq/ordered"
	"github.com/orderedmq/orderedmq/ordered/ledger"
)

// Once returns a handler that leaves each message's effect in the store exactly
// once, in its key's order.
//
// The effect is what f writes through tx. F itself may run more than once for a
// message, after a failure or in a race with a former owner, so it should change
// nothing else. It is not called for a message that is known to be settled.
func Once[T any](store Store[T], f func(ctx context.Context, tx T, d *ordered.Delivery) error) ordered.Handler {
	return ordered.Bind(store, 1, func(ctx context.Context, s ledger.Scope, ds []*ordered.Delivery) ([]ledger.Outcome, error) {
		return store.Apply(ctx, s, refsOf(ds), func(ctx context.Context, tx T, _ []int) error {
			return f(ctx, tx, ds[0])
		})
	})
}

// OnceBatch is like [Once], but f gets up to size consecutive messages of one
// key, as many as are waiting, and they commit together. Settled messages are
// left out. The slice is never empty, and is valid only during the call.
func OnceBatch[T any](store Store[T], size int, f func(ctx context.Context, tx T, ds []*ordered.Delivery) error) ordered.Handler {
	return ordered.Bind(store, size, func(ctx context.Context, s ledger.Scope, ds []*ordered.Delivery) ([]ledger.Outcome, error) {
		return store.Apply(ctx, s, refsOf(ds), func(ctx context.Context, tx T, fresh []int) error {
			batch := make([]*ordered.Delivery, len(fresh))
			for i, at := range fresh {
				batch[i] = ds[at]
			}
			return f(ctx, tx, batch)
		})
	})
}

func refsOf(ds []*ordered.Delivery) []ledger.Ref {
	refs := make([]ledger.Ref, len(ds))
	for i, d := range ds {
		refs[i] = d.Ref()
	}
	return refs
}

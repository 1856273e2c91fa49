package conformance

import (
	"context"
	"database/sql"
	"net"

	"github.com/orderedmq/orderedmq/conformance/internal/effects"
	"github.com/orderedmq/orderedmq/dedup"
)

// StoreTarget says which store to open. Each consumer opens it for itself.
type StoreTarget struct {
	// URL is Config.Store.
	URL string
	// Name is the same for all consumers of one scenario, and for no others. It
	// has lower-case letters, digits and underscores, and suits a table.
	Name string
	// Dialer, if not nil, should open every network connection.
	Dialer func(ctx context.Context, network, address string) (net.Conn, error)
}

// Effects is an effect that shows when it is repeated or reordered: a list of
// ids for each key, kept under StoreTarget.Name. Keys and ids are short UTF-8
// texts, and are compared exactly.
type Effects[T any] interface {
	// Append adds id to the key's list, as part of tx.
	Append(ctx context.Context, tx T, key, id string) error
	// Read returns a key's list.
	Read(ctx context.Context, key string) ([]string, error)
	// Remove deletes the lists, of which keys names all.
	Remove(ctx context.Context, keys []string) error
	// Close frees the connections, also those of the store.
	Close() error
}

// Store is a store under test.
type Store[T any] struct {
	Store   dedup.Store[T]
	Effects Effects[T]
	// Local says that other processes cannot reach the store.
	Local bool
	// Commit is a word, in any letter case, that a request which commits an
	// effect contains. If it is empty, network faults are not tested.
	Commit string
	// DB is the store's database, if it can hold an outbox.
	DB *sql.DB
}

// RegisterStore makes a store available as [Config.Store], under a lower-case
// URL scheme. Call it from an init function, so that child processes have it
// too. It panics if the scheme is taken.
//
// Importing package conformance/stores registers Redis and the SQL databases.
func RegisterStore[T any](scheme string, open func(context.Context, StoreTarget) (Store[T], error)) {
	effects.Register(scheme, func(ctx context.Context, t effects.Target) (*effects.Store, error) {
		s, err := open(ctx, StoreTarget(t))
		if err != nil {
			return nil, err
		}
		return effects.New(s.Store, s.Effects, effects.Traits{Local: s.Local, Commit: s.Commit, DB: s.DB}, s.Effects.Append), nil
	})
}

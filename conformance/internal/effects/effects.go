// Package effects opens the stores under test, each with an effect that shows
// when it is repeated or reordered: appending a message's id to its key's list.
package effects

import (
	"context"
	"database/sql"
	"fmt"
	"net"
	"strings"
	"sync"

	"github.com/orderedmq/orderedmq/dedup"
	"github.com/orderedmq/orderedmq/ordered"
	"github.com/orderedmq/orderedmq/ordered/ledger"
)

// Target says which store to open.
type Target struct {
	URL string
	// Name is unique to one scenario's run, and has only lower-case letters,
	// digits and underscores. The lists belong under it.
	Name string
	// Dialer, if not nil, opens every network connection.
	Dialer func(ctx context.Context, network, address string) (net.Conn, error)
}

// Lists reads and removes what the effects of a run wrote.
type Lists interface {
	// Read returns a key's list, in the order of commit.
	Read(ctx context.Context, key string) ([]string, error)
	// Remove deletes the lists, of which keys names all.
	Remove(ctx context.Context, keys []string) error
	// Close frees the connections.
	Close() error
}

// Traits says how a store can be tested.
type Traits struct {
	// Local says that other processes cannot reach the store.
	Local bool
	// Commit is text that a request which commits an effect contains.
	Commit string
	// DB is the store's database, if it can hold an outbox.
	DB *sql.DB
}

// Step is a handler, which applies its effect by calling write.
type Step func(ctx context.Context, d *ordered.Delivery, write func() error) error

// Store is an open store, whatever its type of transaction.
type Store struct {
	Lists
	Traits
	Ledger ledger.Ledger
	// Once is dedup.Once on this store.
	Once func(Step) ordered.Handler
}

// New hides the type of a store's transactions.
func New[T any](s dedup.Store[T], lists Lists, traits Traits, add func(ctx context.Context, tx T, key, id string) error) *Store {
	return &Store{Lists: lists, Traits: traits, Ledger: s, Once: func(step Step) ordered.Handler {
		return dedup.Once(s, func(ctx context.Context, tx T, d *ordered.Delivery) error {
			return step(ctx, d, func() error { return add(ctx, tx, d.Key, d.ID) })
		})
	}}
}

// Opener opens a store.
type Opener func(context.Context, Target) (*Store, error)

var (
	openersMu sync.Mutex
	openers   = map[string]Opener{"mem": openMemory}
)

// Register makes a store available under a URL scheme.
func Register(scheme string, open Opener) {
	openersMu.Lock()
	defer openersMu.Unlock()
	if openers[scheme] != nil {
		panic("conformance: RegisterStore called twice for scheme " + scheme)
	}
	openers[scheme] = open
}

// Scheme returns the lower-case scheme of a store's URL, or "" if it has none.
func Scheme(url string) string {
	scheme, _, found := strings.Cut(strings.TrimSpace(url), ":")
	if !found {
		return ""
	}
	return strings.ToLower(scheme)
}

// Open opens the store that t.URL names.
func Open(ctx context.Context, t Target) (*Store, error) {
	openersMu.Lock()
	open := openers[Scheme(t.URL)]
	openersMu.Unlock()
	if open == nil {
		return nil, fmt.Errorf(`%w: no store for the URL scheme %q; for Redis and SQL, add `+
			`import _ "github.com/orderedmq/orderedmq/conformance/stores"`, ordered.ErrConfig, Scheme(t.URL))
	}
	return open(ctx, t)
}

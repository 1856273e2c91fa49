// Package storetest checks that a store keeps the contracts of [dedup.Store]
// and package ledger. Every store in this module passes it.
//
// The suite makes up its own group and log names, so it can share a server with
// other tests. It works with stores that lock and with stores that retry.
package storetest

import (
	"context"
	"crypto/rand"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/orderedmq/orderedmq/dedup"
	"github.com/orderedmq/orderedmq/ordered/ledger"
)

// Config is how a test needs its store set up. No field is zero.
type Config struct {
	// Retention is that of [ledger.Traits]. It may be as short as 20 ms.
	Retention time.Duration
	// ParkedBytes is how many bytes of [ledger.Parked.Data] a group may park.
	ParkedBytes int64
}

// Log names a list of strings, which is the effect that the tests write.
type Log struct {
	// Name identifies the log. It has at most 64 letters and digits.
	Name string
	// Key is the key of the messages that write to it, for a store that must
	// keep a key's data together.
	Key string
}

// Subject is a store, and the means to write an effect through it.
type Subject[T any] struct {
	Store dedup.Store[T]
	// Rival is a second store on the same data, as another process would open
	// it. The default is Store.
	Rival dedup.Store[T]

	// Append adds a value of at most 64 ASCII characters to a log, through tx.
	// It must not be idempotent.
	Append func(ctx context.Context, tx T, log Log, value string) error
	// Len returns the length of a log as tx reads it, before tx has written.
	Len func(ctx context.Context, tx T, log Log) (int, error)
	// List returns the committed values of a log, oldest first.
	List func(ctx context.Context, log Log) ([]string, error)

	// Break, called after Append, makes tx fail halfway through its commit.
	// Only a store that cannot roll back, and reports Partial, has it.
	Break func(tx T, log Log)
}

// Run runs the suite as subtests of t, one at a time. Each calls open once.
func Run[T any](t *testing.T, open func(t *testing.T, config Config) Subject[T]) {
	t.Helper()
	for _, group := range []struct {
		name  string
		tests []test[T]
	}{
		{"Apply", applyTests[T]()},
		{"Bury", buryTests[T]()},
		{"Sequence", sequenceTests[T]()},
		{"Parking", parkingTests[T]()},
		{"Race", raceTests[T]()},
		{"Expire", expireTests[T]()},
		{"Lease", leaseTests[T]()},
	} {
		t.Run(group.name, func(t *testing.T) {
			for _, test := range group.tests {
				t.Run(test.name, func(t *testing.T) { test.run(newFixture(t, open, test.config)) })
			}
		})
	}
}

type test[T any] struct {
	name   string
	config Config
	run    func(f *fixture[T])
}

const (
	// patience bounds every wait. It is generous, for loaded machines.
	patience = time.Minute
	poll     = 5 * time.Millisecond
)

var (
	usual = Config{Retention: time.Hour, ParkedBytes: 1 << 30}
	brief = Config{Retention: 20 * time.Millisecond, ParkedBytes: 1 << 30}

	errEffect = errors.New("the effect failed")
)

// oddNames are distinct, but a careless store would merge or reject some: by
// collation, padding, truncation, encoding, or the meaning of a character.
func oddNames() []string {
	long := string(make([]byte, 70_000))
	return []string{
		"a", "A", "a ", "\u00e1", "a\u0301", "a\x00", "\x00", "\xff", "\xfe", "1", "01", "1.0",
		"{", "}", "{}", "}a", "{a}", "a:b", "*", "%", `'"\`, "\r\n", long + "x", long + "y",
	}
}

// fixture is a test's subject and scope. Its helpers end the test on an error,
// so only those that return the error may be used from other goroutines.
type fixture[T any] struct {
	*testing.T
	Subject[T]
	ctx   context.Context
	scope ledger.Scope
}

func newFixture[T any](t *testing.T, open func(*testing.T, Config) Subject[T], config Config) *fixture[T] {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 2*patience)
	t.Cleanup(cancel)
	f := &fixture[T]{T: t, Subject: open(t, config), ctx: ctx}
	if f.Rival == nil {
		f.Rival = f.Store
	}
	require.Equal(t, config.Retention, f.Store.Traits().Retention)
	return f.in(ledger.Scope{Group: "g" + rand.Text(), Topic: "orders"})
}

// in returns the fixture for another scope.
func (f *fixture[T]) in(s ledger.Scope) *fixture[T] {
	other := *f
	other.scope = s
	f.Cleanup(func() { assert.NoError(f, f.Store.Forget(context.WithoutCancel(f.ctx), s)) })
	return &other
}

func (f *fixture[T]) partition(p int) *fixture[T] {
	other := *f
	other.scope.Partition = p
	return &other
}

// owner returns the fixture for one of several owners, who take turns at the
// two stores.
func (f *fixture[T]) owner(i int) *fixture[T] {
	other := *f
	if i%2 == 1 {
		other.Store = f.Rival
	}
	return &other
}

// Package sqlstore is a [dedup.Store] in PostgreSQL, MySQL or SQLite, through
// database/sql and any driver.
//
// A message's marker is inserted first, in the transaction that the handler then
// writes through. A rival for the same message waits for that transaction, and
// finds a duplicate if it commits.
package sqlstore

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"time"

	"github.com/orderedmq/orderedmq/dedup"
	"github.com/orderedmq/orderedmq/dedup/internal/rules"
	"github.com/orderedmq/orderedmq/internal/sqldb"
	"github.com/orderedmq/orderedmq/ordered"
	"github.com/orderedmq/orderedmq/ordered/ledger"
)

const defaultConnections = 20

// Config configures a [Store]. Its zero value works.
type Config struct {
	// Retention is how long a resend is recognised. The default is 24 hours.
	Retention time.Duration `yaml:"retention"`
	// ParkedBytes is how much a group may park. The default is 1 GiB.
	ParkedBytes int64 `yaml:"parked_bytes"`

	// Connections is the most that the store uses at once; further handlers
	// wait their turn. A fifth is kept for parking and leases. The default is
	// 20, or half of the pool's SetMaxOpenConns if that is less. On SQLite the
	// store writes through one.
	Connections int `yaml:"connections"`

	// GroupCommit puts the messages of many keys in one transaction, which is
	// several times faster for short handlers. They take turns, so a slow one
	// delays the others, and they run again if one of them fails.
	GroupCommit bool `yaml:"group_commit"`
	// Pipeline, with GroupCommit, sends a group's statements together. A handler's
	// ExecContext then returns before its statement has run; reading the result
	// or making a query waits for it. If one fails, the handlers run again
	// without the pipeline, so each still sees its own errors.
	Pipeline Pipeline `yaml:"-"`

	// Isolation is the level of the handlers' transactions. The default is the
	// database's. A transaction that cannot be serialized is run again.
	Isolation sql.IsolationLevel `yaml:"-"`

	// IdleTimeout is how long a process that is frozen or cut off can keep its
	// locks, and so block its successor; then the server ends its transaction.
	// It does not limit how long a handler runs. The default is 5 s, and the
	// least is 1 s.
	IdleTimeout time.Duration `yaml:"idle_timeout"`

	// TablePrefix starts the name of each table. The default is "ordmq_".
	TablePrefix string `yaml:"table_prefix"`
	// ExistingTables makes New fail instead of creating the tables. See [DDL].
	ExistingTables bool `yaml:"existing_tables"`
}

// Store keeps markers, counters, leases and parked messages in tables beside the
// application's own. It runs nothing in the background, and needs no closing.
type Store struct {
	config Config
	db     *sqldb.DB
	// Handlers have their own connections, so that slow ones cannot hold up
	// parking or the renewal of a lease.
	effects, writes, reads *sqldb.Pool
	groups                 *grouper // nil without GroupCommit
}

var _ dedup.Store[Tx] = (*Store)(nil)

// New returns a store in db, and creates its tables if they are missing. The
// context bounds only the call.
func New(ctx context.Context, db *sql.DB, config Config) (*Store, error) {
	s, err := open(ctx, db, config)
	if err != nil {
		return nil, fmt.Errorf("sqlstore: %w", err)
	}
	return s, nil
}

func open(ctx context.Context, db *sql.DB, config Config) (*Store, error) {
	config.Retention = cmp.Or(config.Retention, rules.DefaultRetention)
	config.ParkedBytes = cmp.Or(config.ParkedBytes, rules.DefaultParkedBytes)
	config.IdleTimeout = cmp.Or(config.IdleTimeout, sqldb.DefaultIdleTimeout)
	switch {
	case config.Retention < 0 || config.ParkedBytes < 0 || config.Connections < 0:
		return nil, fmt.Errorf("%w: Retention, ParkedBytes and Connections must not be negative", ordered.ErrConfig)
	case config.Pipeline != nil && !config.GroupCommit:
		return nil, fmt.Errorf("%w: Pipeline needs GroupCommit", ordered.ErrConfig)
	case config.IdleTimeout < time.Second || config.IdleTimeout > 24*time.Hour:
		return nil, fmt.Errorf("%w: IdleTimeout is %v, and must be between 1s and 24h", ordered.ErrConfig, config.IdleTimeout)
	}
	d, err := sqldb.Open(ctx, db, config.TablePrefix, config.IdleTimeout)
	if err != nil {
		return nil, err
	}

	s := &Store{config: config, db: d}
	n := config.Connections
	if n == 0 {
		n = min(defaultConnections, (cmp.Or(db.Stats().MaxOpenConnections, 2*defaultConnections)+1)/2)
	}
	if n == 1 || d.Dialect == sqldb.SQLite {
		s.effects = d.Pool(1, sqldb.Effects)
		s.writes = s.effects.Sharing(sqldb.Bookkeeping)
	} else {
		s.writes = d.Pool(max(n/5, 1), sqldb.Bookkeeping)
		s.effects = d.Pool(n-s.writes.Size(), sqldb.Effects)
	}
	s.reads = s.writes
	if n > 1 && d.Dialect == sqldb.SQLite {
		s.reads = d.Pool(1, sqldb.Bookkeeping)
	}
	if config.Pipeline != nil {
		err := s.writes.WithConn(ctx, func(c *sql.Conn) error {
			_, err := config.Pipeline.run(ctx, c, []Statement{{Query: "SELECT 1"}})
			return err
		})
		if err != nil {
			return nil, fmt.Errorf("try the Pipeline: %w", err)
		}
	}
	if config.GroupCommit {
		s.groups = &grouper{store: s, width: min(maxLanes, s.effects.Size())}
	}
	return s, s.writes.Ensure(ctx, schema, !config.ExistingTables)
}

// Traits implements [ledger.Ledger].
func (s *Store) Traits() ledger.Traits {
	return ledger.Traits{Durable: s.db.Durable, Retention: s.config.Retention}
}

// Advance implements [ledger.Markers].
func (s *Store) Advance(ctx context.Context, scope ledger.Scope, key string, seq uint64) error {
	return s.withKey(ctx, "advance", scope, key, func(q sqldb.Session, k keyRow) error {
		if seq <= k.counter {
			return nil
		}
		_, err := q.Exec(ctx, setCounters, k.id[:], scopeID(scope), int64(seq))
		return err
	})
}

// Expire implements [ledger.Markers]. It deletes in small steps, between which
// others get the connection. It also removes the leases of crashed holders.
func (s *Store) Expire(ctx context.Context, scope ledger.Scope, age time.Duration) error {
	// A message that is still parked will be run through its marker again.
	const old = "scope = ? AND part = ? AND written < {now} - ? " +
		"AND NOT EXISTS (SELECT 1 FROM {_}parked p WHERE p.marker = {_}markers.id)"
	id := scopeID(scope)
	err := s.delete(ctx, "{_}markers", old, id, scope.Partition, age.Milliseconds()+s.config.Retention.Milliseconds())
	if err == nil {
		err = s.delete(ctx, "{_}leases", "scope = ? AND expires < {now}", id)
	}
	return failure("expire", err)
}

// Forget implements [ledger.Ledger]. The scope's consumers must have stopped.
func (s *Store) Forget(ctx context.Context, scope ledger.Scope) error {
	for _, table := range schema.Tables {
		if err := s.delete(ctx, table.Name, "scope = ?", scopeID(scope)); err != nil {
			return failure("forget", err)
		}
	}
	return nil
}

func (s *Store) delete(ctx context.Context, table, where string, args ...any) (err error) {
	for n := int64(sqldb.DeleteStep); n == sqldb.DeleteStep && err == nil; {
		err = s.writes.Do(ctx, func(q sqldb.Session) (err error) {
			n, err = q.Delete(ctx, table, where, args...)
			return err
		})
	}
	return err
}

// Lease implements [dedup.Store].
func (s *Store) Lease(ctx context.Context, scope ledger.Scope, key, token string, ttl time.Duration) (held bool, err error) {
	err = s.writes.Do(ctx, func(q sqldb.Session) (err error) {
		held, err = q.Lease(ctx, "{_}leases", scopeID(scope), keyID(scope, key), sqldb.IDOf(token), ttl)
		return err
	})
	return held, failure("lease", err)
}

// failure reports an error for which no message is to blame.
func failure(operation string, err error) error {
	if err == nil || errors.Is(err, ledger.ErrFull) {
		return err
	}
	return fmt.Errorf("%w: sqlstore: %s: %w", ordered.ErrPostponed, operation, err)
}

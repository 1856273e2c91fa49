// Package sqldb is what the SQL store and the outbox share: the differences
// between PostgreSQL, MySQL and SQLite, versioned tables, leases, and a bounded
// share of the application's connections. It imports no driver.
package sqldb

import (
	"bytes"
	"cmp"
	"context"
	"database/sql"
	"encoding/binary"
	"errors"
	"fmt"
	"regexp"
	"strings"
	"sync"
	"time"

	"github.com/orderedmq/orderedmq/internal/digest"
)

// Dialect is a kind of database.
type Dialect string

// The dialects.
const (
	Postgres Dialect = "postgres"
	MySQL    Dialect = "mysql"
	SQLite   Dialect = "sqlite"
)

// DefaultIdleTimeout is how long a silent client may keep its locks.
const DefaultIdleTimeout = 5 * time.Second

// DB is a database whose dialect is known.
type DB struct {
	Dialect Dialect
	// Durable is false for a SQLite database in memory.
	Durable bool

	db          *sql.DB
	idleTimeout time.Duration
	busyTimeout time.Duration // how long SQLite waits for another writer
	macros      *strings.Replacer
	templates   sync.Map // of *template, by its text
}

// Open asks db what it is. The driver's type would not tell, since tracing
// libraries wrap it. Tables start with prefix, or "ordmq_" if that is empty.
func Open(ctx context.Context, db *sql.DB, prefix string, idleTimeout time.Duration) (*DB, error) {
	if db == nil {
		return nil, errors.New("the *sql.DB is nil")
	}
	d := &DB{db: db, Durable: true, idleTimeout: idleTimeout}
	err := d.detect(ctx)
	if err == nil {
		d.macros, err = macros(d.Dialect, prefix, idleTimeout)
	}
	return d, err
}

func (d *DB) detect(ctx context.Context) error {
	if err := d.db.PingContext(ctx); err != nil {
		return fmt.Errorf("connect: %w", err)
	}
	var version string
	err := d.db.QueryRowContext(ctx, "SELECT version()").Scan(&version)
	switch {
	case strings.HasPrefix(version, "PostgreSQL"):
		d.Dialect = Postgres
	case err == nil && d.db.QueryRowContext(ctx, "SELECT @@innodb_version").Scan(new(string)) == nil &&
		!strings.Contains(version, "MariaDB"):
		d.Dialect = MySQL
	case err == nil:
		return fmt.Errorf("the database is %q, not PostgreSQL, MySQL or SQLite", version)
	case strings.Contains(err.Error(), "no such function"):
		d.Dialect = SQLite
		return d.inspectSQLite(ctx)
	default:
		return fmt.Errorf("ask for the database's version: %w", err)
	}
	return nil
}

func (d *DB) inspectSQLite(ctx context.Context) error {
	var file string
	var busy int64
	err := d.db.QueryRowContext(ctx,
		"SELECT file, timeout FROM pragma_database_list, pragma_busy_timeout WHERE name = 'main'").Scan(&file, &busy)
	if err != nil {
		return fmt.Errorf("read SQLite's settings: %w", err)
	}
	d.Durable = file != ""
	d.busyTimeout = max(d.idleTimeout, time.Duration(busy)*time.Millisecond)
	if !d.Durable && d.db.Stats().MaxOpenConnections != 1 {
		return errors.New("each connection to an in-memory SQLite database has its own data: use a file, or call SetMaxOpenConns(1)")
	}
	return nil
}

// The length leaves room for the longest index name within PostgreSQL's 63.
var validPrefix = regexp.MustCompile(`^[a-z_][a-z0-9_]{0,35}$`)

// macros returns the replacements for the words in braces in a statement:
//
//	{_}             the prefix of table names
//	{digest}        the type of 16 bytes; binary, since collations merge distinct texts
//	{bytes}         the type of any number of bytes
//	{serial}        a primary key that counts up, and never uses a number twice
//	{compact}       ends the definition of a table of small rows
//	{now}           the database's clock, in Unix milliseconds
//	{insert}        with {or skip} at the end, an INSERT that omits rows whose id exists
//	{or update}     starts the assignments for a row whose id exists; the new one is "excluded"
//	{for update}    makes a query lock its rows
//	{limit}         LIMIT ?, for a query that must read an index in order
//	{guard}         an expression that ends the transaction if its client falls silent
func macros(dialect Dialect, prefix string, idleTimeout time.Duration) (*strings.Replacer, error) {
	prefix = cmp.Or(prefix, "ordmq_")
	if !validPrefix.MatchString(prefix) {
		return nil, fmt.Errorf("TablePrefix %q is not a name of up to 36 lower-case letters, digits and underscores", prefix)
	}
	switch dialect {
	case Postgres:
		return strings.NewReplacer("{_}", prefix,
			"{digest}", "BYTEA", "{bytes}", "BYTEA", "{compact}", "",
			"{serial}", "BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY",
			"{now}", "CAST(date_part('epoch', statement_timestamp()) * 1000 AS BIGINT)",
			"{insert}", "INSERT", "{or skip}", "ON CONFLICT DO NOTHING",
			"{or update}", "ON CONFLICT (id) DO UPDATE SET",
			"{for update}", "FOR UPDATE",
			// A queue's statistics are always stale. With a limit that it can see,
			// the planner may expect few rows, and sort the whole queue.
			"{limit}", "LIMIT (SELECT CAST(? AS BIGINT))",
			// Local to the transaction, so that it is safe behind PgBouncer.
			"{guard}", fmt.Sprintf("(SELECT set_config('idle_in_transaction_session_timeout', '%d', true))", idleTimeout.Milliseconds()),
		), nil
	case MySQL:
		return strings.NewReplacer("{_}", prefix,
			"{digest}", "BINARY(16)", "{bytes}", "LONGBLOB", "{compact}", "",
			"{serial}", "BIGINT AUTO_INCREMENT PRIMARY KEY",
			"{now}", "(TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(3)) DIV 1000)",
			// IGNORE also cuts long values short, so it is for fixed-size ones only.
			"{insert}", "INSERT IGNORE", "{or skip}", "",
			"{or update}", "AS excluded ON DUPLICATE KEY UPDATE",
			"{for update}", "FOR UPDATE", "{limit}", "LIMIT ?",
			"{guard}", "0", // A Pool sets the session's wait_timeout instead.
		), nil
	case SQLite:
		return strings.NewReplacer("{_}", prefix,
			"{digest}", "BLOB", "{bytes}", "BLOB", "{compact}", " WITHOUT ROWID",
			"{serial}", "INTEGER PRIMARY KEY AUTOINCREMENT",
			"{now}", "CAST(round((julianday('now') - 2440587.5) * 86400000) AS INTEGER)",
			"{insert}", "INSERT", "{or skip}", "ON CONFLICT DO NOTHING",
			"{or update}", "ON CONFLICT (id) DO UPDATE SET",
			"{for update}", "", "{limit}", "LIMIT ?",
			"{guard}", "0", // There is no server that could end the transaction.
		), nil
	}
	return nil, fmt.Errorf("dialect %q is not %q, %q or %q", dialect, Postgres, MySQL, SQLite)
}

// ID is the digest that is a row's primary key.
type ID digest.Sum

// IDOf returns the id of a list of names.
func IDOf(names ...string) ID { return ID(digest.Of(names...)) }

// Compare orders ids as the databases do.
func (id ID) Compare(other ID) int { return bytes.Compare(id[:], other[:]) }

// Short returns half of id, which is enough to tell a few names apart.
func (id ID) Short() int64 { return int64(binary.BigEndian.Uint64(id[:])) }

// Scan implements [sql.Scanner].
func (id *ID) Scan(src any) error {
	b, ok := src.([]byte)
	if !ok || len(b) != len(id) {
		return fmt.Errorf("a stored id is not %d bytes", len(id))
	}
	*id = ID(b)
	return nil
}

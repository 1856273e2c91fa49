// Package outbox sends messages as part of a SQL transaction, on any broker.
//
// [Add] stores messages in the application's own transaction, in PostgreSQL,
// MySQL or SQLite, and numbers them per key. [Outbox.Relay] sends those that have
// committed, each key's in order. After a crash it may send some again, with the
// same ID and Seq, which a consumer that uses package dedup recognises.
package outbox

import (
	"cmp"
	"context"
	"database/sql"
	"fmt"
	"log/slog"
	"time"

	"github.com/orderedmq/orderedmq/internal/sqldb"
	"github.com/orderedmq/orderedmq/ordered"
)

// Config configures an [Outbox]. Its zero value works.
type Config struct {
	// Poll is the longest that an idle relay waits before it looks for messages
	// from other processes. The default is 50 ms.
	Poll time.Duration `yaml:"poll"`
	// RetryInterval is how long a key is held before a message that the broker
	// refused is tried again. The default is 30 s.
	RetryInterval time.Duration `yaml:"retry_interval"`

	// TablePrefix starts the name of each table. The default is "ordmq_".
	TablePrefix string `yaml:"table_prefix"`
	// ExistingTables makes New fail instead of creating the tables. See [DDL].
	ExistingTables bool `yaml:"existing_tables"`

	// Logger gets a relay's refusals and outages. The default is slog's.
	Logger *slog.Logger `yaml:"-"`
}

// Outbox is a named stream of messages that wait in a database. It is safe for
// concurrent use, and needs no closing.
type Outbox struct {
	name   string
	id     sqldb.ID
	config Config
	db     *sqldb.DB
	pool   *sqldb.Pool
	added  chan struct{} // tells a relay in this process that a commit is near
}

// New returns the outbox of that name in db, and creates the tables, which all
// outboxes share, if they are missing. The context bounds only the call.
//
// Use one outbox for each topic. Its keys' numbers belong to the name, so keep
// that when the topic moves.
func New(ctx context.Context, db *sql.DB, name string, config Config) (*Outbox, error) {
	if name == "" || config.Poll < 0 || config.RetryInterval < 0 {
		return nil, fmt.Errorf("outbox: %w: the name must not be empty, nor Poll or RetryInterval negative", ordered.ErrConfig)
	}
	config.Poll = cmp.Or(config.Poll, 50*time.Millisecond)
	config.RetryInterval = cmp.Or(config.RetryInterval, 30*time.Second)
	config.Logger = cmp.Or(config.Logger, slog.Default()).With("outbox", name)
	o := &Outbox{name: name, id: sqldb.IDOf(name), config: config, added: make(chan struct{}, 1)}
	var err error
	if o.db, err = sqldb.Open(ctx, db, config.TablePrefix, sqldb.DefaultIdleTimeout); err == nil {
		o.pool = o.db.Pool(2, sqldb.Bookkeeping)
		err = o.pool.Ensure(ctx, schema, !config.ExistingTables)
	}
	if err != nil {
		return nil, fmt.Errorf("outbox: %w", err)
	}
	return o, nil
}

func (o *Outbox) keyID(key string) sqldb.ID { return sqldb.IDOf(o.name, key) }

// Pending returns how many committed messages are not known to be sent, those of
// held keys included.
func (o *Outbox) Pending(ctx context.Context) (n int64, err error) {
	err = o.do(ctx, "count", func(q sqldb.Session) error {
		return q.Query(ctx, sqldb.Into(&n), "SELECT (SELECT count(*) FROM {_}outbox WHERE queue = ?) + "+
			"(SELECT count(*) FROM {_}outbox_held h JOIN {_}outbox m ON m.queue = h.id WHERE h.outbox = ?)", o.id[:], o.id[:])
	})
	return n, err
}

func (o *Outbox) do(ctx context.Context, operation string, f func(sqldb.Session) error) error {
	if err := o.pool.Do(ctx, f); err != nil {
		return fmt.Errorf("outbox: %s: %w", operation, err)
	}
	return nil
}

// DDL returns the script that creates the tables, for applications that run their
// own migrations. The dialect is "postgres", "mysql" or "sqlite".
func DDL(dialect string, config Config) (string, error) {
	script, err := schema.DDL(sqldb.Dialect(dialect), config.TablePrefix)
	if err != nil {
		return "", fmt.Errorf("outbox: %w", err)
	}
	return script, nil
}

var schema = sqldb.Schema{Name: "outbox", Version: 1, Tables: []sqldb.Table{
	{
		Name: "{_}outbox", Indexes: []string{"queue, id"},
		Columns: []string{
			// A key's rows are inserted under the lock on its number, so their
			// ids rise in its order. Other keys' rows commit in any order.
			"id {serial}",
			// The outbox's id, or the key's while the row is set aside, which it
			// is only as long as the key is held.
			"queue {digest} NOT NULL",
			"key_id {digest} NOT NULL",
			"data {bytes} NOT NULL",
		},
	},
	{Name: "{_}outbox_keys", Compact: true, Columns: []string{"id {digest} PRIMARY KEY", "seq BIGINT NOT NULL"}},
	{
		Name: "{_}outbox_held", Indexes: []string{"outbox, retry"},
		Columns: []string{
			"id {digest} PRIMARY KEY",
			"outbox {digest} NOT NULL",
			"head BIGINT NOT NULL", // the refused row, all of whose predecessors were sent
			"seq BIGINT NOT NULL",
			"attempts BIGINT NOT NULL",
			"since BIGINT NOT NULL",
			"retry BIGINT NOT NULL",
			"name {bytes}",
			"reason {bytes}",
		},
	},
	sqldb.LeaseTable("{_}outbox_relays"),
}}

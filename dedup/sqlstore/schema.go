package sqlstore

import (
	"fmt"

	"github.com/orderedmq/orderedmq/internal/sqldb"
	"github.com/orderedmq/orderedmq/ordered/ledger"
)

// DDL returns the script that creates the store's tables, for applications that
// run their own migrations. The dialect is "postgres", "mysql" or "sqlite".
func DDL(dialect string, config Config) (string, error) {
	script, err := schema.DDL(sqldb.Dialect(dialect), config.TablePrefix)
	if err != nil {
		return "", fmt.Errorf("sqlstore: %w", err)
	}
	return script, nil
}

// Times are Unix milliseconds by the database's clock. Numbers of a sequence are
// unsigned, stored with the same bits, and compared only outside the database.
var schema = sqldb.Schema{Name: "sqlstore", Version: 1, Tables: []sqldb.Table{
	{
		Name: "{_}parked", Indexes: []string{"scope, key_id, place", "marker"},
		Columns: []string{
			"id {digest} PRIMARY KEY",
			"scope BIGINT NOT NULL",
			"size BIGINT NOT NULL",
			"key_id {digest} NOT NULL",
			"place {digest} NOT NULL", // see placeOf
			"marker {digest} NOT NULL",
			"message_id {bytes}",
			"data {bytes}",
		},
	},
	{
		// A key has a row while it has a counter or a queue. Whoever changes
		// either locks the row first.
		Name: "{_}keys", Indexes: []string{"scope, parked, id"}, Compact: true,
		Columns: []string{
			"id {digest} PRIMARY KEY",
			"scope BIGINT NOT NULL",
			"counter BIGINT NOT NULL DEFAULT 0",
			"messages BIGINT NOT NULL DEFAULT 0",
			"bytes BIGINT NOT NULL DEFAULT 0",
			"arrivals BIGINT NOT NULL DEFAULT 0",
			"since BIGINT",
			"part INTEGER",
			"parked INTEGER NOT NULL DEFAULT 0",
			"name {bytes}",
			"note {bytes}",
		},
	},
	{
		// The bytes that a group has parked are the sum of its rows.
		Name: "{_}usage", Indexes: []string{"grp"}, Compact: true,
		Columns: []string{"id {digest} PRIMARY KEY", "scope BIGINT NOT NULL", "grp BIGINT NOT NULL", "bytes BIGINT NOT NULL"},
	},
	{
		Name: "{_}markers", Indexes: []string{"scope, part, written"}, Compact: true,
		Columns: []string{
			"scope BIGINT NOT NULL", // The widest first, so that PostgreSQL pads nothing.
			"written BIGINT NOT NULL DEFAULT ({now})",
			"part INTEGER NOT NULL",
			"id {digest} PRIMARY KEY",
			"note {bytes}", // set if the message is dead
		},
	},
	sqldb.LeaseTable("{_}leases"),
}}

func scopeID(s ledger.Scope) int64 { return sqldb.IDOf(s.Group, s.Topic).Short() }

func keyID(s ledger.Scope, key string) sqldb.ID { return sqldb.IDOf(s.Group, s.Topic, key) }

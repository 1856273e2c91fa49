package stores

import (
	"context"
	"errors"
	"fmt"

	"github.com/orderedmq/orderedmq/conformance"
	"github.com/orderedmq/orderedmq/dedup/sqlstore"
	"github.com/orderedmq/orderedmq/internal/sqldb"
	"github.com/orderedmq/orderedmq/internal/storeurl"
)

func init() {
	for _, scheme := range []string{"postgres", "postgresql", "mysql", "sqlite"} {
		conformance.RegisterStore(scheme, openSQL)
	}
}

// table keeps the lists as rows that the database numbers. It has no unique
// constraint that could hide a repeat.
type table struct {
	*storeurl.Store
	name string
}

var columns = map[sqldb.Dialect]string{
	sqldb.Postgres: "n BIGSERIAL, k BYTEA, id BYTEA, PRIMARY KEY (k, n)",
	sqldb.MySQL:    "n BIGINT AUTO_INCREMENT PRIMARY KEY, k VARBINARY(255), id VARBINARY(255), INDEX (k)",
	sqldb.SQLite:   "n INTEGER PRIMARY KEY, k BLOB, id BLOB",
}

func openSQL(ctx context.Context, t conformance.StoreTarget) (none conformance.Store[sqlstore.Tx], _ error) {
	s, err := open(ctx, t)
	if err != nil {
		return none, err
	}
	if _, err := s.DB.ExecContext(ctx, fmt.Sprintf("CREATE TABLE IF NOT EXISTS %s (%s)", t.Name, columns[s.Dialect])); err != nil {
		return none, errors.Join(err, s.Close())
	}
	store := conformance.Store[sqlstore.Tx]{Store: s.SQL, Effects: table{s, t.Name}, DB: s.DB}
	if s.Dialect != sqldb.SQLite {
		store.Commit = "commit"
	}
	return store, nil
}

func (t table) Append(ctx context.Context, tx sqlstore.Tx, key, id string) error {
	_, err := tx.ExecContext(ctx, t.Rebind("INSERT INTO "+t.name+" (k, id) VALUES (?, ?)"), []byte(key), []byte(id))
	return err
}

func (t table) Read(ctx context.Context, key string) ([]string, error) {
	rows, err := t.DB.QueryContext(ctx, t.Rebind("SELECT id FROM "+t.name+" WHERE k = ? ORDER BY n"), []byte(key))
	if err != nil {
		return nil, err
	}
	defer rows.Close()
	var ids []string
	for rows.Next() {
		var id string
		if err := rows.Scan(&id); err != nil {
			return nil, err
		}
		ids = append(ids, id)
	}
	return ids, rows.Err()
}

func (t table) Remove(ctx context.Context, _ []string) error {
	_, err := t.DB.ExecContext(ctx, "DROP TABLE "+t.name)
	return err
}

package sqldb

import (
	"context"
	"database/sql"
	"fmt"
	"time"
)

// querier is a database, a connection or a transaction.
type querier interface {
	ExecContext(ctx context.Context, query string, args ...any) (sql.Result, error)
	QueryContext(ctx context.Context, query string, args ...any) (*sql.Rows, error)
}

// Session runs statements that are written once for all dialects: with "?" for
// arguments, macros in braces, and square brackets around a list's item. A long
// list takes several statements.
type Session struct {
	db *DB
	q  querier
}

// On returns a session that runs its statements on q.
func (d *DB) On(q querier) Session { return Session{d, q} }

// Exec runs a statement, and returns how many rows it affected.
func (s Session) Exec(ctx context.Context, text string, args ...any) (affected int64, err error) {
	err = s.db.template(text).each(args, func(query string, args []any) error {
		result, err := s.q.ExecContext(ctx, query, args...)
		if err != nil {
			return err
		}
		n, err := result.RowsAffected()
		affected += n
		return err
	})
	return affected, err
}

// Query runs a statement, and calls scan for each row until that fails.
func (s Session) Query(ctx context.Context, scan func(*sql.Rows) error, text string, args ...any) error {
	return s.db.template(text).each(args, func(query string, args []any) error {
		rows, err := s.q.QueryContext(ctx, query, args...)
		if err != nil {
			return err
		}
		defer rows.Close()
		for rows.Next() {
			if err := scan(rows); err != nil {
				return err
			}
		}
		return rows.Err()
	})
}

// Into returns a function for Query that scans into dest.
func Into(dest ...any) func(*sql.Rows) error {
	return func(rows *sql.Rows) error { return rows.Scan(dest...) }
}

// Upsert describes an INSERT that updates the rows that exist, and so leaves all
// of them locked until the transaction ends.
type Upsert struct{ insert, returning, read string }

// NewUpsert returns an Upsert of the columns of a table, the first of which is id.
func NewUpsert(table, columns, row, assignments, results string) Upsert {
	insert := fmt.Sprintf("INSERT INTO %s (%s) VALUES [%s] {or update} %s", table, columns, row, assignments)
	return Upsert{
		insert:    insert,
		returning: insert + " RETURNING " + results,
		read:      fmt.Sprintf("SELECT %s FROM %s FORCE INDEX (PRIMARY) WHERE id IN ([?]) FOR UPDATE", results, table),
	}
}

// Upsert runs u, and calls scan with the results of each row, in any order.
// Callers sort their rows by id, so that they cannot deadlock with each other.
func (s Session) Upsert(ctx context.Context, scan func(*sql.Rows) error, u Upsert, args ...any) error {
	if s.db.Dialect != MySQL {
		return s.Query(ctx, scan, u.returning, args...)
	}
	if _, err := s.Exec(ctx, u.insert, args...); err != nil {
		return err
	}
	var ids []any
	for i, width := 0, s.db.template(u.insert).width; i < len(args); i += width {
		ids = append(ids, args[i])
	}
	return s.Query(ctx, scan, u.read, ids...)
}

// DeleteStep is the most rows that one statement of Delete removes.
const DeleteStep = 2000

// Delete removes up to DeleteStep rows that meet a condition, and returns how
// many. It passes over rows that others have locked, so it never waits.
func (s Session) Delete(ctx context.Context, table, where string, args ...any) (int64, error) {
	var format string
	switch s.db.Dialect {
	case Postgres:
		format = "DELETE FROM %[1]s WHERE ctid = ANY (ARRAY(SELECT ctid FROM %[1]s WHERE %s LIMIT %d FOR UPDATE SKIP LOCKED))"
	case MySQL:
		// A plain DELETE may scan the table, and wait at every row being inserted.
		format = "DELETE t FROM (SELECT id FROM %[1]s WHERE %s LIMIT %d FOR UPDATE SKIP LOCKED) AS doomed " +
			"STRAIGHT_JOIN %[1]s AS t FORCE INDEX (PRIMARY) ON t.id = doomed.id"
	case SQLite:
		format = "DELETE FROM %[1]s WHERE id IN (SELECT id FROM %[1]s WHERE %s LIMIT %d)"
	}
	return s.Exec(ctx, fmt.Sprintf(format, table, where, DeleteStep), args...)
}

// LeaseTable returns the definition of a table for Lease.
func LeaseTable(name string) Table {
	return Table{Name: name, Compact: true, Columns: []string{
		"id {digest} PRIMARY KEY",
		"scope BIGINT NOT NULL",
		"token {digest} NOT NULL",
		"expires BIGINT NOT NULL",
		"renewals BIGINT NOT NULL DEFAULT 0", // MySQL counts only the rows that change.
	}}
}

// Lease takes or renews the lease id for token, and reports whether it did.
// A ttl of 0 releases it.
func (s Session) Lease(ctx context.Context, table string, scope int64, id, token ID, ttl time.Duration) (bool, error) {
	if ttl <= 0 {
		n, err := s.Exec(ctx, "DELETE FROM "+table+" WHERE id = ? AND token = ?", id[:], token[:])
		if n > 0 || err != nil {
			return n > 0, err
		}
		var rivals int
		err = s.Query(ctx, Into(&rivals), "SELECT count(*) FROM "+table+" WHERE id = ? AND expires > {now}", id[:])
		return err == nil && rivals == 0, err
	}
	millis := int64((ttl + time.Millisecond - 1) / time.Millisecond)
	n, err := s.Exec(ctx, "UPDATE "+table+" SET token = ?, expires = {now} + ?, renewals = renewals + 1 "+
		"WHERE id = ? AND (token = ? OR expires <= {now})", token[:], millis, id[:], token[:])
	if n == 0 && err == nil {
		n, err = s.Exec(ctx, "{insert} INTO "+table+" (id, scope, token, expires) VALUES (?, ?, ?, {now} + ?) {or skip}",
			id[:], scope, token[:], millis)
	}
	return n > 0, err
}

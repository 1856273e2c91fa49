package sqlstore

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/orderedmq/orderedmq/internal/sqldb"
)

// Tx is the transaction in which a handler writes its effect. It has the methods
// that sqlc's DBTX asks for, and is valid until the handler returns.
//
// The store commits it. A handler must not send COMMIT or ROLLBACK itself, nor,
// on MySQL, a statement that commits by implication, such as CREATE TABLE.
type Tx interface {
	ExecContext(ctx context.Context, query string, args ...any) (sql.Result, error)
	PrepareContext(ctx context.Context, query string) (*sql.Stmt, error)
	QueryContext(ctx context.Context, query string, args ...any) (*sql.Rows, error)
	QueryRowContext(ctx context.Context, query string, args ...any) *sql.Row
}

var errRolledBack = errors.New("sqlstore: the handler ignored an error that ended its transaction")

// transaction is the Tx that handlers get. It keeps the server from taking a
// slow handler for a frozen one, and notices errors that end the transaction.
type transaction struct {
	raw     *sql.Tx
	dialect sqldb.Dialect

	mu        sync.Mutex // guards the rest, and is held during statements
	heartbeat *time.Timer
	reclaimed bool
	used      bool        // since the last beat
	rows      []*sql.Rows // that may be open
	prepared  bool        // if so, there may be rows that it has not seen
	queue     *queue      // nil without a pipeline
	ended     error       // why the transaction must not commit
}

// lend prepares raw, which holds the markers, for handlers.
func (s *Store) lend(ctx context.Context, raw *sql.Tx, q *queue) (*transaction, error) {
	t := &transaction{raw: raw, queue: q, dialect: s.db.Dialect}
	if t.dialect == sqldb.MySQL {
		// After a deadlock MySQL begins anew, and would commit what follows
		// without the markers. The savepoint goes wherever they go.
		if _, err := raw.ExecContext(ctx, "SAVEPOINT ordmq_markers"); err != nil {
			return nil, err
		}
	}
	if t.dialect != sqldb.SQLite {
		interval := s.config.IdleTimeout / 5
		t.mu.Lock()
		defer t.mu.Unlock()
		t.heartbeat = time.AfterFunc(interval, func() { t.beat(ctx, interval) })
	}
	return t, nil
}

// beat shows the server that this process lives, if the connection has been free
// for a whole interval. A connection cannot be used while rows are being read.
func (t *transaction) beat(ctx context.Context, interval time.Duration) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.reclaimed {
		return
	}
	t.rows = slices.DeleteFunc(t.rows, isClosed)
	// PostgreSQL's drivers refuse a busy connection and leave it unharmed.
	if !t.used && len(t.rows) == 0 && (!t.prepared || t.dialect == sqldb.Postgres) {
		_, _ = t.raw.ExecContext(ctx, "SELECT 1") // If the connection is lost, commit finds out.
	}
	t.used = false
	t.heartbeat.Reset(interval)
}

func isClosed(rows *sql.Rows) bool {
	_, err := rows.Columns()
	return err != nil
}

// after tidies up after a handler, and returns why not to go on, if anything.
func (t *transaction) after(handlerErr error) error {
	if handlerErr == errOverdue { //nolint:errorlint // It is never wrapped.
		return handlerErr // The handler is still running.
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, rows := range t.rows {
		_ = rows.Close()
	}
	t.rows = t.rows[:0]
	if handlerErr != nil {
		t.flushLocked() // The error stands only if the handler was told the truth.
	}
	if handlerErr == nil || sqldb.IsUnavailable(t.ended) || errors.Is(t.ended, errQueued) {
		return t.ended
	}
	return handlerErr
}

// reclaim stops the heartbeat.
func (t *transaction) reclaim() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.reclaimed = true
	if t.heartbeat != nil {
		t.heartbeat.Stop()
	}
}

func (t *transaction) commit(ctx context.Context) error {
	t.mu.Lock()
	t.flushLocked()
	ended := t.ended
	t.mu.Unlock()
	t.reclaim()
	if ended != nil {
		return ended
	}
	if t.dialect == sqldb.MySQL {
		if _, err := t.raw.ExecContext(ctx, "RELEASE SAVEPOINT ordmq_markers"); err != nil {
			return fmt.Errorf("sqlstore: the transaction ended while the handler ran: %w", err)
		}
	}
	if err := t.raw.Commit(); err != nil {
		return fmt.Errorf("sqlstore: commit: %w", err)
	}
	return nil
}

// noteLocked records a statement's result, since the handler may ignore it.
func (t *transaction) noteLocked(ctx context.Context, err error) {
	t.used = true
	if err == nil {
		return
	}
	if t.ended == nil && sqldb.IsUnavailable(err) {
		t.ended = err
	}
	if t.dialect == sqldb.SQLite {
		// Some errors make SQLite roll back, and commit each later statement.
		// Only then does BEGIN succeed, and it catches those statements.
		if _, beginErr := t.raw.ExecContext(context.WithoutCancel(ctx), "BEGIN"); beginErr == nil && t.ended == nil {
			t.ended = fmt.Errorf("%w: %w", errRolledBack, err)
		}
	}
}

func (t *transaction) ExecContext(ctx context.Context, query string, args ...any) (sql.Result, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if queued := t.enqueueLocked(query, args); queued != nil {
		return queued, nil
	}
	t.flushLocked()
	result, err := t.raw.ExecContext(ctx, query, args...)
	t.noteLocked(ctx, err)
	return result, err
}

func (t *transaction) PrepareContext(ctx context.Context, query string) (*sql.Stmt, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.flushLocked()
	stmt, err := t.raw.PrepareContext(ctx, query)
	t.prepared = true
	t.noteLocked(ctx, err)
	return stmt, err
}

func (t *transaction) QueryContext(ctx context.Context, query string, args ...any) (*sql.Rows, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.flushLocked()
	rows, err := t.raw.QueryContext(ctx, query, args...)
	if err == nil {
		t.rows = append(slices.DeleteFunc(t.rows, isClosed), rows)
	}
	t.noteLocked(ctx, err)
	return rows, err
}

func (t *transaction) QueryRowContext(ctx context.Context, query string, args ...any) *sql.Row {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.flushLocked()
	row := t.raw.QueryRowContext(ctx, query, args...)
	t.noteLocked(ctx, row.Err())
	return row
}

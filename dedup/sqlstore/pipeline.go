package sqlstore

import (
	"bytes"
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"time"
)

// Pipeline runs statements on a driver's connection, as [sql.Conn.Raw] gives it,
// in order and in one round trip. It returns how many rows each affected, or the
// first error. Package pgxpipeline has one for PostgreSQL.
type Pipeline func(ctx context.Context, driverConn any, statements []Statement) (affected []int64, err error)

// Statement is the arguments of a call of ExecContext.
type Statement struct {
	Query string
	Args  []any
}

const (
	// queueBytes lets a socket take a whole queue in one write. The server does
	// not time out a client that freezes in the middle of one.
	queueBytes = 32 << 10
	// wireOverhead is a generous guess at a statement's size without its values.
	wireOverhead = 128
)

// errQueued means that handlers were told of a success that did not come.
var errQueued = errors.New("sqlstore: a queued statement failed")

// queue holds the statements whose handlers have gone on without waiting.
type queue struct {
	send       func([]Statement) ([]int64, error)
	statements []Statement
	results    []*promise
	bytes      int
}

func (p Pipeline) run(ctx context.Context, c *sql.Conn, statements []Statement) (affected []int64, err error) {
	// Raw would close the connection on some errors, which waits for the transaction.
	rawErr := c.Raw(func(driverConn any) error {
		affected, err = p(ctx, driverConn, statements)
		return nil
	})
	return affected, cmp.Or(rawErr, err)
}

// enqueueLocked queues a statement, or returns nil if it must run now.
func (t *transaction) enqueueLocked(query string, args []any) sql.Result {
	// A prepared statement would overtake the queue. A text without arguments
	// may hold several statements, which a pipeline does not take.
	if t.queue == nil || t.prepared || t.reclaimed || t.ended != nil || len(args) == 0 {
		return nil
	}
	args, size := snapshot(args)
	if args == nil || size > queueBytes {
		return nil
	}
	q := t.queue
	if q.bytes+size > queueBytes {
		if t.flushLocked(); t.ended != nil {
			return nil
		}
	}
	p := &promise{tx: t}
	q.statements, q.results, q.bytes = append(q.statements, Statement{query, args}), append(q.results, p), q.bytes+size
	return p
}

// snapshot returns a copy of args that the handler cannot change, and a guess at
// the statement's size. The copy is nil if an argument is not a plain value.
func snapshot(args []any) (copied []any, size int) {
	copied, size = make([]any, len(args)), wireOverhead+16*len(args)
	for i, arg := range args {
		switch value := arg.(type) {
		case nil, bool, int, int16, int32, int64, uint32, uint64, float32, float64, time.Time:
		case string:
			size += len(value)
		case []byte:
			arg, size = bytes.Clone(value), size+len(value)
		default:
			return nil, 0
		}
		copied[i] = arg
	}
	return copied, size
}

// flushLocked runs the queued statements. If one fails, the transaction has ended.
func (t *transaction) flushLocked() {
	q := t.queue
	if q == nil || len(q.statements) == 0 || t.reclaimed {
		return
	}
	affected, err := q.send(q.statements)
	for i, n := range affected {
		q.results[i].affected, q.results[i].kept = n, true
	}
	if err != nil {
		t.ended = fmt.Errorf("%w: %w", errQueued, err)
	}
	q.statements, q.results, q.bytes, t.used = q.statements[:0], q.results[:0], 0, true
}

// promise is the result of a queued statement. Asking for it runs the queue.
type promise struct {
	tx       *transaction
	affected int64
	kept     bool
}

func (p *promise) RowsAffected() (int64, error) {
	p.tx.mu.Lock()
	defer p.tx.mu.Unlock()
	if !p.kept {
		p.tx.flushLocked()
	}
	if !p.kept {
		return 0, errQueued
	}
	return p.affected, nil
}

func (*promise) LastInsertId() (int64, error) {
	return 0, errors.New("sqlstore: a pipeline has no LastInsertId; use RETURNING")
}

package sqldb

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"fmt"
	"math"
	"sync"
	"time"
)

const (
	// A Pool keeps an idle connection for linger, and a busy one for tenure.
	// database/sql keeps only two idle ones by default, so giving each back at
	// once would have a busy consumer reconnect all the time.
	linger = 50 * time.Millisecond
	tenure = 5 * time.Second

	// conflictTries is how often to run a transaction that keeps losing races.
	conflictTries = 5
)

// Purpose is what a Pool's connections are for.
type Purpose int

const (
	// Bookkeeping runs this module's statements, at READ COMMITTED.
	Bookkeeping Purpose = iota
	// Effects runs the application's statements too, always in a transaction.
	Effects
)

// Pool is a bounded share of a database's connections. It needs no closing: an
// unused Pool holds nothing.
type Pool struct {
	db           *DB
	purpose      Purpose
	slots        chan struct{} // holds a token for each connection in use
	enter, leave string        // change a session's settings, and restore them

	mu    sync.Mutex
	idle  []*conn     // longest idle first
	timer *time.Timer // runs reap; nil only if idle is empty
}

type conn struct {
	*sql.Conn
	taken, used time.Time
}

// Pool returns a pool of at most size connections.
func (d *DB) Pool(size int, purpose Purpose) *Pool {
	return d.pool(make(chan struct{}, size), purpose)
}

// Sharing returns a pool whose connections count against p's limit.
func (p *Pool) Sharing(purpose Purpose) *Pool { return p.db.pool(p.slots, purpose) }

func (d *DB) pool(slots chan struct{}, purpose Purpose) *Pool {
	p := &Pool{db: d, purpose: purpose, slots: slots}
	switch d.Dialect {
	case Postgres:
	case MySQL:
		// REPEATABLE READ locks gaps, which makes unrelated keys deadlock.
		name, value := "transaction_isolation", "'READ-COMMITTED'"
		if purpose == Effects {
			// A deadlock ends the transaction. If a handler goes on regardless,
			// its statements must not commit by themselves.
			name, value = "autocommit", "0"
		}
		p.enter = fmt.Sprintf("SET @ordmq_wait = @@SESSION.wait_timeout, @ordmq_other = @@SESSION.%[1]s, "+
			"SESSION %[1]s = %s, SESSION wait_timeout = %.0f", name, value, math.Ceil(d.idleTimeout.Seconds()))
		p.leave = fmt.Sprintf("SET SESSION wait_timeout = @ordmq_wait, SESSION %s = @ordmq_other", name)
	case SQLite:
		p.enter = fmt.Sprintf("PRAGMA busy_timeout = %d", d.busyTimeout.Milliseconds())
	}
	return p
}

// Size returns the most connections that p uses at once.
func (p *Pool) Size() int { return cap(p.slots) }

// WithConn calls f with a connection, on which f must leave no transaction open.
// The error wraps [ErrNoConnection] if there was none, or it did not outlive f.
func (p *Pool) WithConn(ctx context.Context, f func(*sql.Conn) error) error {
	// Under overload, each handler would get its turn just before its deadline,
	// and be blamed for missing it.
	var tooLate <-chan time.Time
	if deadline, ok := ctx.Deadline(); ok && p.purpose == Effects {
		tooLate = time.After(time.Until(deadline) / 2)
	}
	select {
	case p.slots <- struct{}{}:
		defer func() { <-p.slots }()
	case <-tooLate:
		return fmt.Errorf("%w: all %d were busy for half of the call's time", ErrNoConnection, p.Size())
	case <-ctx.Done():
		return fmt.Errorf("%w: %w", ErrNoConnection, ctx.Err())
	}
	c, err := p.take(ctx)
	if err != nil {
		return fmt.Errorf("%w: %w", ErrNoConnection, err)
	}
	sound := false
	defer func() {
		// Once ctx ends, database/sql may still be rolling back on its own.
		if sound && ctx.Err() == nil {
			p.put(c)
		} else {
			p.drop(c)
		}
	}()
	// Drivers report a broken connection in many ways, so ask it instead.
	if err = f(c.Conn); err != nil && ctx.Err() == nil && !p.alive(ctx, c) {
		return fmt.Errorf("%w: %w", ErrNoConnection, err)
	}
	sound = true
	return err
}

// Do calls f with a session whose statements each commit by themselves. It calls
// f again after a conflict.
func (p *Pool) Do(ctx context.Context, f func(Session) error) error {
	return Retry(func() error {
		return p.WithConn(ctx, func(c *sql.Conn) error { return f(p.db.On(c)) })
	})
}

// Transact is like Do, but commits f's statements together, if f succeeds. The
// first must select {guard}. It must not read a table without writing to it, or
// SQLite may refuse the later ones.
func (p *Pool) Transact(ctx context.Context, f func(Session) error) error {
	var options sql.TxOptions
	if p.db.Dialect == Postgres {
		options.Isolation = sql.LevelReadCommitted
	}
	return Retry(func() error {
		return p.WithConn(ctx, func(c *sql.Conn) error {
			tx, err := c.BeginTx(ctx, &options)
			if err != nil {
				return err
			}
			defer tx.Rollback() //nolint:errcheck // WithConn checks the connection.
			if err := f(p.db.On(tx)); err != nil {
				return err
			}
			return tx.Commit()
		})
	})
}

// Retry calls f until it does not end in a conflict, a few times at most.
func Retry(f func() error) (err error) {
	for range conflictTries {
		if err = f(); !IsConflict(err) {
			break
		}
	}
	return err
}

func (p *Pool) alive(ctx context.Context, c *conn) bool {
	ctx, cancel := context.WithTimeout(ctx, p.db.idleTimeout)
	defer cancel()
	return c.PingContext(ctx) == nil
}

func (p *Pool) take(ctx context.Context) (*conn, error) {
	p.mu.Lock()
	if last := len(p.idle) - 1; last >= 0 {
		defer p.mu.Unlock()
		c := p.idle[last]
		p.idle = p.idle[:last]
		return c, nil
	}
	p.mu.Unlock()

	raw, err := p.db.db.Conn(ctx)
	if err != nil {
		return nil, err
	}
	c := &conn{Conn: raw, taken: time.Now()}
	if p.enter != "" {
		if _, err := c.ExecContext(ctx, p.enter); err != nil {
			p.drop(c)
			return nil, err
		}
	}
	return c, nil
}

func (p *Pool) put(c *conn) {
	c.used = time.Now()
	stats := p.db.db.Stats()
	wanted := stats.MaxOpenConnections > 0 && stats.InUse >= stats.MaxOpenConnections
	if wanted || p.db.Dialect == SQLite || c.used.Sub(c.taken) > tenure {
		p.giveBack(c)
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.idle = append(p.idle, c)
	if p.timer == nil {
		p.timer = time.AfterFunc(linger, p.reap)
	}
}

// reap gives back the connections that have been idle for long enough.
func (p *Pool) reap() {
	var stale []*conn
	p.mu.Lock()
	for len(p.idle) > 0 && time.Since(p.idle[0].used) >= linger {
		stale, p.idle = append(stale, p.idle[0]), p.idle[1:]
	}
	if len(p.idle) == 0 {
		p.timer = nil
	} else {
		p.timer.Reset(linger - time.Since(p.idle[0].used))
	}
	p.mu.Unlock()
	for _, c := range stale {
		p.giveBack(c)
	}
}

// giveBack returns a sound connection to the application as it was.
func (p *Pool) giveBack(c *conn) {
	if p.leave != "" {
		ctx, cancel := context.WithTimeout(context.Background(), p.db.idleTimeout)
		defer cancel()
		if _, err := c.ExecContext(ctx, p.leave); err != nil {
			p.drop(c)
			return
		}
	}
	_ = c.Close()
}

// drop lets go of a connection in an unknown state. SQLite's is left to its
// driver, since it may be the whole database.
func (p *Pool) drop(c *conn) {
	if p.db.Dialect != SQLite {
		_ = c.Raw(func(any) error { return driver.ErrBadConn }) // has database/sql close it
	}
	_ = c.Close()
}

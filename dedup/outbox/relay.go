package outbox

import (
	"context"
	"crypto/rand"
	"database/sql"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/orderedmq/orderedmq/backend"
	"github.com/orderedmq/orderedmq/internal/codec"
	"github.com/orderedmq/orderedmq/internal/sqldb"
	"github.com/orderedmq/orderedmq/ordered"
)

const (
	batchRows  = 2 * sqldb.MaxRows
	batchBytes = 8 << 20

	// leaseTTL is how long the others wait for a relay that crashed or is stuck.
	leaseTTL = 5 * time.Second
	// standby is how often they ask, and how soon a failed statement is retried.
	standby = 200 * time.Millisecond
	// upkeep is how often a relay renews its lease and looks at held keys.
	upkeep = time.Second
	// grace is how long a relay that is told to stop may finish its batch.
	grace = 5 * time.Second
	// eager is the first pause of a relay that has run out of messages.
	eager = time.Millisecond
)

// Relay sends the outbox's messages through producer, and deletes each once the
// broker has it. It rides out outages of the database and the broker.
//
// It blocks until ctx ends, finishes its batch, and returns nil. It returns an
// error only if the producer cannot work, as with wrong credentials. A message
// that the broker refuses holds only its key: see [Outbox.Held].
//
// Any number of relays may run, in any processes. One sends, and another takes
// over within 200 ms if that stops, or within 5 s if it crashes or gets stuck.
func (o *Outbox) Relay(ctx context.Context, producer ordered.OrderedProducer) error {
	work, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer cancel()
	defer context.AfterFunc(ctx, func() {
		select {
		case <-time.After(grace):
			cancel()
		case <-work.Done():
		}
	})()

	r := &relay{Outbox: o, producer: producer, token: sqldb.IDOf(rand.Text()), limit: sqldb.MaxRows}
	defer r.resign(ctx)
	var logged time.Time
	for pause := eager; ctx.Err() == nil; {
		busy, err := r.step(work)
		wait, added := standby, o.added
		switch {
		case r.fatal != nil:
			return fmt.Errorf("outbox: relay: %w", r.fatal)
		case err != nil:
			if time.Since(logged) > 10*time.Second && ctx.Err() == nil {
				logged = time.Now()
				o.config.Logger.Warn("the relay cannot use its database, and keeps trying", "error", err)
			}
			added = nil
		case r.renewed.IsZero():
			added = nil
		case busy:
			pause = eager
			continue
		default:
			wait, pause = min(pause, o.config.Poll, upkeep), min(2*pause, upkeep)
		}
		select {
		case <-time.After(wait):
		case <-added:
			pause = eager
		case <-ctx.Done():
		}
	}
	return nil
}

// relay is the state of one call of Relay.
//
// Order does not depend on the lease, which only avoids repeats. Every relay sends
// a key's oldest rows first, and a row is deleted only once the broker has it, so
// whatever a deposed relay still sends is a repeat or rightly next. There is no
// cursor that a late commit could fall behind.
type relay struct {
	*Outbox
	producer ordered.OrderedProducer
	token    sqldb.ID
	decoder  codec.Decoder

	renewed  time.Time // when the lease was last asked for; zero without it
	reviewed time.Time // when no held key was due
	limit    int       // rows to read next; low if they are large
	sent     []any     // ids of rows to delete
	fatal    error     // from the producer
}

// row is a message in the outbox.
type row struct {
	id      int64
	key     sqldb.ID
	message ordered.Message
	corrupt error
}

// step does a round of work, and reports whether there was any.
func (r *relay) step(ctx context.Context) (busy bool, err error) {
	if err := r.deleteSent(ctx); err != nil {
		return false, err
	}
	if time.Since(r.renewed) >= upkeep {
		asked := time.Now()
		if held, err := r.lease(ctx, leaseTTL); !held {
			r.renewed = time.Time{}
			return false, err
		}
		r.renewed = asked
	}
	if time.Since(r.reviewed) >= min(upkeep, r.config.RetryInterval) {
		if busy, err = r.review(ctx); err != nil {
			return false, err
		}
		if !busy {
			r.reviewed = time.Now()
		}
	}

	rows, held, err := r.read(ctx)
	if err == nil {
		err = r.setAside(ctx, held)
	}
	if err == nil {
		err = r.deliver(ctx, rows)
	}
	return busy || len(rows)+len(held) > 0, err
}

func (r *relay) lease(ctx context.Context, ttl time.Duration) (held bool, err error) {
	err = r.do(ctx, "lease", func(q sqldb.Session) (err error) {
		held, err = q.Lease(ctx, "{_}outbox_relays", r.id.Short(), r.id, r.token, ttl)
		return err
	})
	return held, err
}

// resign hands over to another relay. If it fails, the lease runs out, and the
// successor repeats the last batch.
func (r *relay) resign(ctx context.Context) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), grace)
	defer cancel()
	if r.deleteSent(ctx) == nil && !r.renewed.IsZero() {
		_, _ = r.lease(ctx, 0)
	}
}

var (
	errBatchFull = errors.New("the batch is full")
	errLocked    = errors.New("another transaction has locked a row that was sent")
)

// read returns the oldest rows: those to send, and the ids of those whose key is held.
func (r *relay) read(ctx context.Context) (rows []row, held []any, err error) {
	err = r.do(ctx, "read", func(q sqldb.Session) error {
		rows, held = nil, nil
		bytes := 0
		// With "queue = ?" the planner may walk the primary key instead, past all
		// rows that are set aside.
		err := q.Query(ctx, func(result *sql.Rows) error {
			var next row
			var data []byte
			var isHeld bool
			if err := result.Scan(&next.id, &next.key, &data, &isHeld); err != nil {
				return err
			}
			if isHeld {
				held = append(held, next.id)
			} else {
				next.message, _, next.corrupt = r.decoder.Next(data)
				rows = append(rows, next)
			}
			if bytes += len(data); bytes >= batchBytes {
				return errBatchFull
			}
			return nil
		}, "SELECT id, key_id, data, EXISTS (SELECT 1 FROM {_}outbox_held h WHERE h.id = m.key_id) "+
			"FROM {_}outbox m WHERE queue BETWEEN ? AND ? ORDER BY queue, id {limit}", r.id[:], r.id[:], r.limit)
		switch n := len(rows) + len(held); {
		case errors.Is(err, errBatchFull):
			r.limit, err = n, nil
		case n == r.limit:
			r.limit = min(2*n, batchRows)
		}
		return err
	})
	return rows, held, err
}

// deliver sends rows, deletes those that the broker has, and holds the keys of
// those that it refuses.
func (r *relay) deliver(ctx context.Context, rows []row) error {
	if err := r.send(ctx, rows, map[sqldb.ID]bool{}); err != nil {
		return err
	}
	return r.deleteSent(ctx)
}

// send sends the rows whose keys are not blocked. An error does not say which
// message caused it, so the unsent ones are halved until that is found.
func (r *relay) send(ctx context.Context, rows []row, blocked map[sqldb.ID]bool) error {
	rows = slices.DeleteFunc(rows, func(row row) bool { return blocked[row.key] })
	if len(rows) == 0 {
		return nil
	}
	unsent, cause := r.try(ctx, rows)
	switch {
	case len(unsent) == 0:
		return nil
	case ctx.Err() != nil:
		return ctx.Err()
	case backend.Fatal(cause) || errors.Is(cause, ordered.ErrClosed):
		r.fatal = cause
		return cause
	case len(rows) == 1:
		blocked[rows[0].key] = true
		return r.hold(ctx, rows[0], cause)
	}
	half := len(unsent) / 2
	if err := r.send(ctx, unsent[:half], blocked); err != nil {
		return err
	}
	return r.send(ctx, unsent[half:], blocked)
}

// try sends rows once, and returns those that the broker has not confirmed.
func (r *relay) try(ctx context.Context, rows []row) (unsent []row, err error) {
	msgs := make([]ordered.Message, len(rows))
	for i, row := range rows {
		if row.corrupt != nil {
			return rows, row.corrupt
		}
		msgs[i] = row.message
	}
	err = r.producer.Send(ctx, msgs...)
	failed := map[string]uint64{} // each key's first unconfirmed number
	if failure, ok := errors.AsType[*ordered.SendError](err); ok {
		for _, m := range slices.Backward(failure.Messages) {
			failed[m.Key] = m.Seq
		}
	} else if err != nil {
		return rows, err
	}
	for _, row := range rows {
		if first, ok := failed[row.message.Key]; ok && row.message.Seq >= first {
			unsent = append(unsent, row)
		} else {
			r.sent = append(r.sent, row.id)
		}
	}
	return unsent, err
}

// deleteSent fails while one of the rows is left, since that would be sent again
// and again.
func (r *relay) deleteSent(ctx context.Context) error {
	if len(r.sent) == 0 {
		return nil
	}
	err := r.do(ctx, "delete", func(q sqldb.Session) error {
		deleted, err := q.Delete(ctx, "{_}outbox", "id IN ([?])", r.sent...)
		if err != nil || deleted == int64(len(r.sent)) {
			return err
		}
		// The others are locked, or another relay has deleted them.
		return q.Query(ctx, func(*sql.Rows) error { return errLocked }, "SELECT id FROM {_}outbox WHERE id IN ([?])", r.sent...)
	})
	if err == nil {
		r.sent = r.sent[:0]
	}
	return err
}

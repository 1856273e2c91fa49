package outbox

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"time"

	"github.com/orderedmq/orderedmq/internal/sqldb"
)

// ErrNotHeld means that a key has no refused message.
var ErrNotHeld = errors.New("the key is not held")

// HeldKey is a key whose next message could not be sent, as when it is too large
// for the broker. Its later messages wait behind it.
type HeldKey struct {
	// Key and Seq identify the message. They are zero if it cannot be decoded.
	Key string
	Seq uint64
	// Reason is the latest error.
	Reason   string
	Attempts int
	Since    time.Time
}

// Held returns up to limit held keys, the oldest first.
func (o *Outbox) Held(ctx context.Context, limit int) (keys []HeldKey, err error) {
	err = o.do(ctx, "list held keys", func(q sqldb.Session) error {
		keys = nil
		return q.Query(ctx, func(rows *sql.Rows) error {
			var k HeldKey
			var name, reason []byte
			var since int64
			err := rows.Scan(&name, &k.Seq, &reason, &k.Attempts, &since)
			k.Key, k.Reason, k.Since = string(name), string(reason), time.UnixMilli(since)
			keys = append(keys, k)
			return err
		}, "SELECT name, seq, reason, attempts, since FROM {_}outbox_held WHERE outbox = ? ORDER BY since, head LIMIT ?",
			o.id[:], max(limit, 0))
	})
	return keys, err
}

// Retry has a relay try a held key within a second, whatever the RetryInterval.
func (o *Outbox) Retry(ctx context.Context, key string) error {
	return o.resolve(ctx, "retry", key, false)
}

// Skip deletes a held key's refused message, so that the later ones go on. That
// leaves a gap in the key's numbers, which a sequenced consumer must skip too.
func (o *Outbox) Skip(ctx context.Context, key string) error {
	return o.resolve(ctx, "skip", key, true)
}

func (o *Outbox) resolve(ctx context.Context, operation, key string, skip bool) error {
	id := o.keyID(key)
	var head, seq int64
	err := o.do(ctx, fmt.Sprintf("%s %.100q", operation, key), func(q sqldb.Session) error {
		err := q.Query(ctx, sqldb.Into(&head, &seq), "SELECT head, seq FROM {_}outbox_held WHERE id = ?", id[:])
		if err == nil && head == 0 {
			err = ErrNotHeld
		}
		if err == nil && skip {
			_, err = q.Exec(ctx, "DELETE FROM {_}outbox WHERE id = ?", head)
		}
		if err == nil {
			_, err = q.Exec(ctx, "UPDATE {_}outbox_held SET retry = 0 WHERE id = ?", id[:])
		}
		return err
	})
	if err == nil && skip {
		o.config.Logger.Warn("skipped a refused message", "key", key, "seq", seq)
	}
	return err
}

// hold records that a key's oldest unsent row was refused.
func (r *relay) hold(ctx context.Context, refused row, cause error) error {
	m := refused.message
	r.config.Logger.Error("a message cannot be sent, so its key is held", "key", m.Key, "seq", m.Seq, "error", cause)
	return r.do(ctx, "hold", func(q sqldb.Session) error {
		_, err := q.Exec(ctx, "INSERT INTO {_}outbox_held (id, outbox, head, seq, attempts, since, retry, name, reason) "+
			"VALUES (?, ?, ?, ?, 1, {now}, {now} + ?, ?, ?) "+
			"{or update} attempts = {_}outbox_held.attempts + 1, retry = excluded.retry, reason = excluded.reason",
			refused.key[:], r.id[:], refused.id, int64(m.Seq), r.config.RetryInterval.Milliseconds(), []byte(m.Key), []byte(cause.Error()))
		return err
	})
}

// setAside moves rows of held keys out of the way of the others. Locking the
// hold keeps a release from missing them.
func (r *relay) setAside(ctx context.Context, ids []any) error {
	if len(ids) == 0 {
		return nil
	}
	return r.do(ctx, "set aside", func(q sqldb.Session) error {
		_, err := q.Exec(ctx, "UPDATE {_}outbox SET queue = key_id WHERE id IN ([?]) "+
			"AND EXISTS (SELECT 1 FROM {_}outbox_held h WHERE h.id = {_}outbox.key_id {for update})", ids...)
		return err
	})
}

// reviewRows is small, since refused messages tend to be large.
const reviewRows = 8

// review looks at some held keys that are due. It tries their refused messages
// again, and releases those whose message is gone. It reports whether there are
// keys to look at next.
func (r *relay) review(ctx context.Context) (more bool, err error) {
	var heads, gone []row
	err = r.do(ctx, "read held keys", func(q sqldb.Session) error {
		heads, gone = nil, nil
		return q.Query(ctx, func(rows *sql.Rows) error {
			var head row
			var data []byte
			if err := rows.Scan(&head.key, &head.id, &data); err != nil {
				return err
			}
			if data == nil {
				gone = append(gone, head)
			} else {
				head.message, _, head.corrupt = r.decoder.Next(data)
				heads = append(heads, head)
			}
			return nil
		}, "SELECT h.id, h.head, (SELECT data FROM {_}outbox m WHERE m.id = h.head) FROM {_}outbox_held h "+
			"WHERE h.outbox = ? AND h.retry < {now} ORDER BY h.retry LIMIT ?", r.id[:], reviewRows)
	})
	for i := 0; i < len(gone) && err == nil; i++ {
		err = r.release(ctx, gone[i])
	}
	if err != nil {
		return false, err
	}
	return len(heads)+len(gone) > 0, r.deliver(ctx, heads)
}

// release ends a key's hold, and puts its rows back in line in the same step.
func (r *relay) release(ctx context.Context, head row) error {
	err := r.pool.Transact(ctx, func(q sqldb.Session) error {
		var n int64
		_, err := q.Exec(ctx, "SELECT {guard}")
		if err == nil {
			n, err = q.Exec(ctx, "DELETE FROM {_}outbox_held WHERE id = ? AND head = ?", head.key[:], head.id)
		}
		if n > 0 {
			_, err = q.Exec(ctx, "UPDATE {_}outbox SET queue = ? WHERE queue = ?", r.id[:], head.key[:])
		}
		return err
	})
	if err != nil {
		return fmt.Errorf("outbox: release a key: %w", err)
	}
	return nil
}

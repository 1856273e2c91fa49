package outbox

import (
	"context"
	"crypto/rand"
	"database/sql"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/orderedmq/orderedmq/backend"
	"github.com/orderedmq/orderedmq/internal/codec"
	"github.com/orderedmq/orderedmq/internal/sqldb"
	"github.com/orderedmq/orderedmq/ordered"
)

// Tx is a transaction on the outbox's database, such as a [*sql.Tx] or the
// sqlstore.Tx of a handler.
type Tx interface {
	ExecContext(ctx context.Context, query string, args ...any) (sql.Result, error)
	QueryContext(ctx context.Context, query string, args ...any) (*sql.Rows, error)
}

var takeNumbers = sqldb.NewUpsert("{_}outbox_keys", "id, seq", "(?, ?)", "seq = {_}outbox_keys.seq + excluded.seq", "id, seq")

// Add stores messages in tx, to be sent if it commits. It gives each the next Seq
// of its key, from 1, and an ID and a Time unless it has them; msgs is not changed.
// After an error, roll tx back.
//
// The keys stay locked until tx ends, which makes their order that of the commits.
// One call locks its keys in an order that cannot deadlock with another's.
func Add(ctx context.Context, tx Tx, o *Outbox, msgs ...ordered.Message) error {
	if err := o.add(ctx, tx, msgs); err != nil {
		return fmt.Errorf("outbox: add: %w", err)
	}
	select {
	case o.added <- struct{}{}:
	default:
	}
	return nil
}

func (o *Outbox) add(ctx context.Context, tx Tx, msgs []ordered.Message) error {
	switch tx.(type) {
	case nil, *sql.DB, *sql.Conn:
		return fmt.Errorf("%T is not a transaction; pass the result of BeginTx", tx)
	}
	keys := make([]sqldb.ID, len(msgs))
	counts := map[sqldb.ID]int64{}
	for i := range msgs {
		if err := check(&msgs[i]); err != nil {
			return fmt.Errorf("message %d, key %.100q: %w", i+1, msgs[i].Key, err)
		}
		keys[i] = o.keyID(msgs[i].Key)
		counts[keys[i]]++
	}

	q := o.db.On(tx)
	args := make([]any, 0, 3*len(msgs))
	for _, key := range slices.SortedFunc(maps.Keys(counts), sqldb.ID.Compare) {
		args = append(args, key[:], counts[key])
	}
	numbers := make(map[sqldb.ID]int64, len(counts)) // the last given out
	err := q.Upsert(ctx, func(rows *sql.Rows) error {
		var key sqldb.ID
		var last int64
		err := rows.Scan(&key, &last)
		numbers[key] = last - counts[key]
		return err
	}, takeNumbers, args...)
	if err != nil {
		return err
	}

	args = args[:0]
	now := time.Now()
	for i, m := range msgs {
		numbers[keys[i]]++
		m.Seq = uint64(numbers[keys[i]])
		if m.ID == "" {
			m.ID = rand.Text()
		}
		if m.Time.IsZero() {
			m.Time = now
		}
		args = append(args, o.id[:], keys[i][:], codec.Append(make([]byte, 0, m.Size()+32), &m))
	}
	_, err = q.Exec(ctx, "INSERT INTO {_}outbox (queue, key_id, data) VALUES [(?, ?, ?)]", args...)
	return err
}

// check refuses what no broker would take, while the caller can still react.
func check(m *ordered.Message) error {
	switch {
	case m.Key == "":
		return errors.New("the key is empty; set Message.Key to what must stay in order")
	case m.Seq != 0:
		return errors.New("the outbox numbers messages itself; leave Message.Seq at 0")
	}
	for name := range m.Headers {
		if strings.HasPrefix(name, backend.HeaderPrefix) {
			return fmt.Errorf("header %.100q: names starting with %q are reserved", name, backend.HeaderPrefix)
		}
	}
	return nil
}

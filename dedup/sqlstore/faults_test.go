package sqlstore_test

import (
	"context"
	"crypto/rand"
	"errors"
	"log/slog"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	_ "github.com/orderedmq/orderedmq/backend/mem"
	"github.com/orderedmq/orderedmq/conformance/brokers"
	"github.com/orderedmq/orderedmq/dedup"
	"github.com/orderedmq/orderedmq/dedup/sqlstore"
	"github.com/orderedmq/orderedmq/internal/sqldb"
	"github.com/orderedmq/orderedmq/internal/sqltest"
	"github.com/orderedmq/orderedmq/internal/storeurl"
	"github.com/orderedmq/orderedmq/ordered"
	"github.com/orderedmq/orderedmq/ordered/ledger"
)

func TestConnectionCutAtCommit(t *testing.T) {
	eachMode(t, func(t *testing.T, url string, config sqlstore.Config) {
		var network sqltest.Network
		f := openWith(t, url, storeurl.Options{SQL: config, Dialer: network.Dial})
		for id, c := range map[string]struct {
			cut  *atomic.Bool
			then ledger.State
		}{"before": {&network.CutBeforeCommit, ledger.Applied}, "after": {&network.CutAfterCommit, ledger.Duplicate}} {
			c.cut.Store(true)
			_, err := f.apply(id, id, nil)
			require.ErrorIs(t, err, ordered.ErrPostponed)
			f.mustApply(c.then, id, id)
			assert.Equal(t, []string{id}, f.lines(id))
		}
	}, servers...)
}

func TestLostConnectionIsNotTheMessagesFault(t *testing.T) {
	eachMode(t, func(t *testing.T, url string, config sqlstore.Config) {
		var network sqltest.Network
		f := openWith(t, url, storeurl.Options{SQL: config, Dialer: network.Dial})
		_, err := f.apply("k", "1", func(ctx context.Context, tx sqlstore.Tx) error {
			network.Down()
			_, err := tx.ExecContext(ctx, "SELECT 1")
			return errors.New("only the text survives: " + err.Error())
		})
		require.ErrorIs(t, err, ordered.ErrPostponed)
		_, err = f.apply("k", "1", nil)
		require.ErrorIs(t, err, ordered.ErrPostponed)
		network.Up()
		f.mustApply(ledger.Applied, "k", "1")
		assert.Equal(t, []string{"1"}, f.lines("k"))
	}, servers...)
}

func TestFullDatabaseIsNotTheMessagesFault(t *testing.T) {
	eachMode(t, func(t *testing.T, url string, config sqlstore.Config) {
		f := open(t, url, config)
		full := map[sqldb.Dialect]string{
			sqldb.Postgres: "DO $$ BEGIN RAISE disk_full; END $$",
			sqldb.MySQL:    "SIGNAL SQLSTATE 'HY000' SET MYSQL_ERRNO = 1114",
			sqldb.SQLite:   "PRAGMA max_page_count = 1; INSERT INTO effects (line) VALUES (zeroblob(1000000))",
		}[f.Dialect]
		_, err := f.apply("k", "1", func(ctx context.Context, tx sqlstore.Tx) error {
			_, err := tx.ExecContext(ctx, full)
			assert.Error(t, err)
			return assert.AnError
		})
		require.ErrorIs(t, err, ordered.ErrPostponed)
		assert.Empty(t, f.lines("k"))
	})
}

func TestWaitForAConnectionLeavesTheHandlerTime(t *testing.T) {
	t.Parallel()
	f := open(t, sqltest.URL(t, sqldb.SQLite), sqlstore.Config{})
	_, err := f.apply("first", "1", func(ctx context.Context, _ sqlstore.Tx) error {
		ctx, cancel := context.WithTimeout(ctx, 4*time.Second)
		defer cancel()
		_, err := f.SQL.Apply(ctx, scope, []ledger.Ref{{Key: "second", ID: "1"}}, nil)
		return err
	})
	require.ErrorIs(t, err, ordered.ErrPostponed)
	require.ErrorContains(t, err, "busy for half of the call's time")
}

func TestHandlersOwnErrorsCount(t *testing.T) {
	eachMode(t, func(t *testing.T, url string, config sqlstore.Config) {
		f := open(t, url, config)
		for name, more := range map[string]func(context.Context, sqlstore.Tx) error{
			"bad statement": func(ctx context.Context, tx sqlstore.Tx) error {
				_, err := tx.ExecContext(ctx, "INSERT INTO effects (log, line) VALUES ('k', NULL)")
				return err
			},
			"a message that reads like an outage": func(context.Context, sqlstore.Tx) error {
				_, err := strconv.Atoi("disk I/O error; Error 1213 (40001): Deadlock found")
				return ordered.Permanent(err)
			},
			"its own timeout": func(ctx context.Context, tx sqlstore.Tx) error {
				ctx, cancel := context.WithTimeout(ctx, 20*time.Millisecond)
				defer cancel()
				_, err := tx.ExecContext(ctx, map[sqldb.Dialect]string{
					sqldb.Postgres: "SELECT pg_sleep(0.5)", sqldb.MySQL: "SELECT sleep(0.5)",
					sqldb.SQLite: "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT count(*) FROM n",
				}[f.Dialect])
				return errors.Join(err, ctx.Err(), assert.AnError)
			},
		} {
			_, err := f.apply("k", "1", more)
			require.Error(t, err, name)
			require.NotErrorIs(t, err, ordered.ErrPostponed, name)
		}
		f.mustApply(ledger.Applied, "k", "1")
		assert.Equal(t, []string{"1"}, f.lines("k"))
	})
}

func TestFrozenOwnerLosesItsLocks(t *testing.T) {
	eachMode(t, func(t *testing.T, url string, config sqlstore.Config) {
		successor := open(t, url, config)
		config.IdleTimeout = time.Second
		for key, seq := range map[string]uint64{"marker": 0, "counter": 1} {
			var network sqltest.Network
			owner := openWith(t, url, storeurl.Options{SQL: config, Dialer: network.Dial})
			refs := []ledger.Ref{{Key: key, ID: "1", Seq: seq}}
			frozen, result := make(chan func(), 1), make(chan error, 1)
			freeze := sync.OnceFunc(func() { frozen <- network.Freeze() })
			go func() {
				_, err := owner.SQL.Apply(t.Context(), scope, refs, func(ctx context.Context, tx sqlstore.Tx, _ []int) error {
					defer freeze()
					return owner.write(ctx, tx, key, "owner")
				})
				freeze()
				result <- err
			}()
			thaw := <-frozen
			ctx, cancel := context.WithTimeout(t.Context(), patience)
			_, err := successor.SQL.Apply(ctx, scope, refs, func(ctx context.Context, tx sqlstore.Tx, _ []int) error {
				return successor.write(ctx, tx, key, "successor")
			})
			cancel()
			thaw()
			require.NoError(t, err)
			if err := <-result; err != nil { // It may have tried again, and found a duplicate.
				require.ErrorIs(t, err, ordered.ErrPostponed)
			}
			assert.Equal(t, []string{"successor"}, successor.lines(key))
		}
	}, servers...)
}

func TestSlowHandlerIsNotTakenForFrozen(t *testing.T) {
	eachMode(t, func(t *testing.T, url string, config sqlstore.Config) {
		config.IdleTimeout = 2 * time.Second
		f := open(t, url, config)
		slow := func(ctx context.Context, tx sqlstore.Tx) error {
			// A heartbeat must not come between a query and its rows.
			rows, err := tx.QueryContext(ctx, "SELECT 1 UNION SELECT 2")
			if err != nil {
				return err
			}
			for rows.Next() {
				time.Sleep(config.IdleTimeout / 4)
			}
			select {
			case <-time.After(config.IdleTimeout * 5 / 4):
			case <-ctx.Done():
			}
			return errors.Join(rows.Err(), f.write(ctx, tx, "k", "end"))
		}
		// A stalled machine is a frozen one, so this may take another try.
		var err error
		for range 3 {
			if _, err = f.apply("k", "1", slow); !errors.Is(err, ordered.ErrPostponed) {
				break
			}
		}
		require.NoError(t, err)
		assert.Equal(t, []string{"1", "end"}, f.lines("k"))
	}, servers...)
}

func TestConsumerRidesOutACutNetwork(t *testing.T) {
	eachMode(t, func(t *testing.T, url string, config sqlstore.Config) {
		var network sqltest.Network
		f := openWith(t, url, storeurl.Options{SQL: config, Dialer: network.Dial})
		consumeThroughOutage(t, f, network.Down, func() {
			require.Eventually(t, func() bool { return network.Refused() > 20 }, patience, poll)
			network.Up()
		})
	}, servers...)
}

func TestConsumerRidesOutACrashedDatabase(t *testing.T) {
	t.Parallel()
	server := brokers.Private(t, brokers.Postgres, brokers.Options{})
	consumeThroughOutage(t, open(t, server.URL(), sqlstore.Config{}),
		func() { assert.NoError(t, server.Kill()) },
		func() { require.NoError(t, server.Restart(t.Context())) })
}

// consumeThroughOutage sends every message twice, and calls begin in the middle
// of a handler. One failed attempt would make a message a dead letter.
func consumeThroughOutage(t *testing.T, f fixture, begin, end func()) {
	const keys, each = 8, 20
	client, err := ordered.OpenConfig(t.Context(), ordered.Config{URL: "mem://" + rand.Text(), Logger: slog.New(slog.DiscardHandler)})
	require.NoError(t, err)
	defer func() { assert.NoError(t, client.Close(context.Background())) }()
	topic := ordered.Topic{Name: "orders"}
	producer, err := client.Producer(t.Context(), topic, ordered.ProducerConfig{})
	require.NoError(t, err)
	var want []string
	for n := range each {
		want = append(want, strconv.Itoa(n))
		for k := range keys {
			m := ordered.Message{Key: strconv.Itoa(k), ID: want[n]}
			require.NoError(t, producer.Send(t.Context(), m, m))
		}
	}

	consumer, err := client.Consumer(t.Context(), topic, ordered.ConsumerConfig{Group: "billing", MaxAttempts: 1})
	require.NoError(t, err)
	begun, done := make(chan struct{}), make(chan error, 1)
	var calls atomic.Int64
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	go func() {
		done <- consumer.Consume(ctx, dedup.Once(f.SQL, func(ctx context.Context, tx sqlstore.Tx, d *ordered.Delivery) error {
			if calls.Add(1) == keys*each/3 {
				begin()
				close(begun)
			}
			return f.write(ctx, tx, d.Key, d.ID)
		}))
	}()
	<-begun
	end()
	require.Eventually(t, func() bool {
		s := consumer.Stats()
		return s.Applied+s.Duplicates+s.DeadLettered >= 2*keys*each
	}, patience, poll)
	cancel()
	require.NoError(t, <-done)
	assert.Zero(t, consumer.Stats().Failures)
	f.DB.SetMaxIdleConns(0) // Some may date from before the outage.
	for k := range keys {
		assert.Equal(t, want, f.lines(strconv.Itoa(k)))
	}
}

package sqlstore_test

import (
	"context"
	"crypto/rand"
	"database/sql"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/orderedmq/orderedmq/dedup/sqlstore"
	"github.com/orderedmq/orderedmq/internal/sqldb"
	"github.com/orderedmq/orderedmq/internal/sqltest"
	"github.com/orderedmq/orderedmq/internal/storeurl"
	"github.com/orderedmq/orderedmq/ordered/ledger"
)

func TestTables(t *testing.T) {
	t.Parallel()
	sqltest.Each(t, func(t *testing.T, url string) {
		f := open(t, url, sqlstore.Config{})
		assert.True(t, f.Traits().Durable)

		together(6, func(int) {
			_, err := sqlstore.New(t.Context(), f.DB, sqlstore.Config{TablePrefix: "raced_"})
			assert.NoError(t, err, "processes that start at once")
		})

		own := sqlstore.Config{TablePrefix: "own_", ExistingTables: true}
		_, err := sqlstore.New(t.Context(), f.DB, own)
		require.ErrorContains(t, err, "run the script from sqlstore.DDL")
		script, err := sqlstore.DDL(string(f.Dialect), own)
		require.NoError(t, err)
		sqltest.Script(t, f.Store, script)
		f.SQL = newStore(t, f.DB, own)
		f.mustApply(ledger.Applied, "k", "1")
		assert.Equal(t, 1, f.count("own_markers"))

		f.exec("UPDATE ordmq_schema SET version = 2")
		_, err = sqlstore.New(t.Context(), f.DB, sqlstore.Config{})
		require.ErrorContains(t, err, "the tables have format 2, and this release uses format 1")
	})
}

func TestBadConfig(t *testing.T) {
	t.Parallel()
	f := open(t, sqltest.URL(t, sqldb.SQLite), sqlstore.Config{})
	for want, config := range map[string]sqlstore.Config{
		"must not be negative": {Retention: -1},
		"IdleTimeout is 5ns":   {IdleTimeout: 5},
		"needs GroupCommit":    {Pipeline: pipelined.Pipeline},
		"not pgx's own":        pipelined,
		"TablePrefix":          {TablePrefix: "a; b"},
	} {
		_, err := sqlstore.New(t.Context(), f.DB, config)
		require.ErrorContains(t, err, want)
	}
	_, err := sqlstore.New(t.Context(), nil, sqlstore.Config{})
	require.ErrorContains(t, err, "nil")
	_, err = sqlstore.DDL("oracle", sqlstore.Config{})
	require.ErrorContains(t, err, `"oracle" is not "postgres"`)
}

func TestSQLiteInMemory(t *testing.T) {
	t.Parallel()
	db, err := sql.Open("sqlite", ":memory:")
	require.NoError(t, err)
	defer db.Close()
	_, err = sqlstore.New(t.Context(), db, sqlstore.Config{})
	require.ErrorContains(t, err, "SetMaxOpenConns(1)")

	f := open(t, "sqlite::memory:", sqlstore.Config{})
	assert.False(t, f.Traits().Durable)
	f.mustApply(ledger.Applied, "k", "1")
	ctx, cancel := context.WithCancel(t.Context())
	_, err = f.SQL.Apply(ctx, scope, []ledger.Ref{{Key: "k", ID: "2"}}, func(context.Context, sqlstore.Tx, []int) error {
		cancel()
		return nil
	})
	require.ErrorIs(t, err, context.Canceled)
	assert.Equal(t, []string{"1"}, f.lines("k"), "a cancelled call must not close the only connection")
}

// 256 handlers block, and the pool still serves the application and the ledger.
func TestConnectionsAreLimited(t *testing.T) {
	t.Parallel()
	sqltest.Each(t, func(t *testing.T, url string) {
		f := open(t, url, sqlstore.Config{})
		for pool, handlers := range map[int]int{0: 16, 10: 4} {
			f.DB.SetMaxOpenConns(pool)
			f.SQL = newStore(t, f.DB, sqlstore.Config{})
			entered, release, done := make(chan struct{}, 256), make(chan struct{}), make(chan struct{})
			go func() {
				defer close(done)
				together(cap(entered), func(i int) {
					_, err := f.apply(strconv.Itoa(i), strconv.Itoa(pool), func(context.Context, sqlstore.Tx) error {
						entered <- struct{}{}
						<-release
						return nil
					})
					assert.NoError(t, err)
				})
			}()
			assert.Eventually(t, func() bool { return len(entered) >= handlers }, patience, poll)
			ctx, cancel := context.WithTimeout(t.Context(), patience)
			assert.NoError(t, f.DB.PingContext(ctx))
			assert.NoError(t, f.SQL.Park(ctx, scope, "stuck", []ledger.Parked{{ID: "1"}}))
			assert.Len(t, entered, handlers)
			cancel()
			close(release)
			<-done
			require.Eventually(t, func() bool { return f.DB.Stats().InUse == 0 }, patience, poll)
		}
	}, servers...)
}

// database/sql keeps two idle connections, so a burst of eight would open six.
func TestBurstsReuseConnections(t *testing.T) {
	t.Parallel()
	var network sqltest.Network
	f := openWith(t, sqltest.URL(t, sqldb.Postgres), storeurl.Options{Dialer: network.Dial})
	// A stalled machine lets them idle for too long, so one good burst will do.
	require.Eventually(t, func() bool {
		var dials int
		for range 2 {
			dials = network.Dials()
			var inside sync.WaitGroup
			inside.Add(8)
			together(8, func(int) {
				meet := sync.OnceFunc(func() { inside.Done(); inside.Wait() })
				defer meet()
				_, _ = f.apply("k", rand.Text(), func(context.Context, sqlstore.Tx) error { meet(); return nil })
			})
		}
		return network.Dials() == dials
	}, patience, time.Millisecond)
}

func TestSessionsAreReturnedAsTheyWere(t *testing.T) {
	t.Parallel()
	sqltest.Each(t, func(t *testing.T, url string) {
		f := open(t, url, sqlstore.Config{})
		f.DB.SetMaxOpenConns(1)
		f.SQL = newStore(t, f.DB, sqlstore.Config{})
		query, custom := "SELECT concat(pg_backend_pid(), current_setting('idle_in_transaction_session_timeout'))",
			"SET idle_in_transaction_session_timeout = 77000"
		if f.Dialect == sqldb.MySQL {
			query, custom = "SELECT concat_ws(' ', connection_id(), @@wait_timeout, @@autocommit, @@transaction_isolation)", "SET wait_timeout = 77"
		}
		f.exec(custom)
		before := sqltest.Column[string](t, f.Store, query)
		f.mustApply(ledger.Applied, "k", "1")
		require.NoError(t, f.SQL.Advance(t.Context(), scope, "k", 1))
		assert.Equal(t, before, sqltest.Column[string](t, f.Store, query))
	}, servers...)
}

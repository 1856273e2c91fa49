package sqlstore_test

import (
	"context"
	"database/sql"
	"regexp"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/orderedmq/orderedmq/conformance/brokers"
	"github.com/orderedmq/orderedmq/dedup/sqlstore"
	"github.com/orderedmq/orderedmq/dedup/sqlstore/pgxpipeline"
	"github.com/orderedmq/orderedmq/dedup/storetest"
	"github.com/orderedmq/orderedmq/internal/sqldb"
	"github.com/orderedmq/orderedmq/internal/sqltest"
	"github.com/orderedmq/orderedmq/internal/storeurl"
	"github.com/orderedmq/orderedmq/ordered/ledger"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	patience = time.Minute
	poll     = 10 * time.Millisecond
)

var (
	scope     = ledger.Scope{Group: "billing", Topic: "orders"}
	pipelined = sqlstore.Config{GroupCommit: true, Pipeline: pgxpipeline.Send}
	servers   = []sqldb.Dialect{sqldb.Postgres, sqldb.MySQL}
)

// fixture is a store with a table of effects, which are lines in named logs.
type fixture struct {
	*storeurl.Store
	t testing.TB
}

func open(t testing.TB, url string, config sqlstore.Config) fixture {
	t.Helper()
	return openWith(t, url, storeurl.Options{SQL: config})
}

func openWith(t testing.TB, url string, options storeurl.Options) fixture {
	t.Helper()
	f := fixture{sqltest.Open(t, url, options), t}
	switch f.Dialect {
	case sqldb.Postgres:
		f.exec("CREATE TABLE IF NOT EXISTS effects (n SERIAL, log TEXT, line TEXT NOT NULL, PRIMARY KEY (log, n))")
	case sqldb.MySQL:
		f.exec("CREATE TABLE IF NOT EXISTS effects (n SERIAL, log VARBINARY(64), line TEXT NOT NULL, INDEX (log))")
	case sqldb.SQLite:
		f.exec("CREATE TABLE IF NOT EXISTS effects (n INTEGER PRIMARY KEY, log TEXT, line TEXT NOT NULL)")
	}
	return f
}

func (f fixture) exec(statement string, args ...any) {
	f.t.Helper()
	sqltest.Exec(f.t, f.Store, statement, args...)
}

func (f fixture) write(ctx context.Context, tx sqlstore.Tx, log, line string) error {
	_, err := tx.ExecContext(ctx, f.Rebind("INSERT INTO effects (log, line) VALUES (?, ?)"), log, line)
	return err
}

func (f fixture) lines(log string) []string {
	f.t.Helper()
	return sqltest.Column[string](f.t, f.Store, "SELECT line FROM effects WHERE log = ? ORDER BY n", log)
}

func (f fixture) count(table string) int {
	f.t.Helper()
	return sqltest.Column[int](f.t, f.Store, "SELECT count(*) FROM "+table)[0]
}

// apply settles a message whose effect is to write its id to its key's log, and
// then to call more, if that is not nil.
func (f fixture) apply(key, id string, more func(context.Context, sqlstore.Tx) error) (ledger.State, error) {
	outcomes, err := f.SQL.Apply(f.t.Context(), scope, []ledger.Ref{{Key: key, ID: id}},
		func(ctx context.Context, tx sqlstore.Tx, _ []int) error {
			if err := f.write(ctx, tx, key, id); err != nil || more == nil {
				return err
			}
			return more(ctx, tx)
		})
	if err != nil {
		return ledger.Early, err
	}
	return outcomes[0].State, nil
}

func (f fixture) mustApply(want ledger.State, key, id string) {
	f.t.Helper()
	state, err := f.apply(key, id, nil)
	require.NoError(f.t, err)
	require.Equal(f.t, want, state)
}

// together runs n calls at once, and waits for them.
func together(n int, call func(i int)) {
	var calls sync.WaitGroup
	for i := range n {
		calls.Go(func() { call(i) })
	}
	calls.Wait()
}

// eachMode runs test on each database, without and with group commit, and on
// PostgreSQL with a pipeline too.
func eachMode(t *testing.T, test func(t *testing.T, url string, config sqlstore.Config), dialects ...sqldb.Dialect) {
	t.Helper()
	t.Parallel()
	t.Run("pipelined", func(t *testing.T) {
		t.Parallel()
		test(t, sqltest.URL(t, sqldb.Postgres), pipelined)
	})
	for name, grouped := range map[string]bool{"single": false, "grouped": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			sqltest.Each(t, func(t *testing.T, url string) { test(t, url, sqlstore.Config{GroupCommit: grouped}) }, dialects...)
		})
	}
}

// parkingOnly names the suite's slow tests of code that group commit does not touch.
var parkingOnly = regexp.MustCompile(`/(LargeMessagesAndLongQueues|ParkersKeepOrder|QueueIsAlwaysIndexed)$`)

func TestSuite(t *testing.T) {
	eachMode(t, func(t *testing.T, url string, config sqlstore.Config) {
		f, rival := open(t, url, config), open(t, url, config)
		storetest.Run(t, func(t *testing.T, wanted storetest.Config) storetest.Subject[sqlstore.Tx] {
			if config.GroupCommit && parkingOnly.MatchString(t.Name()) {
				brokers.Extended(t)
			}
			config := config
			config.Retention, config.ParkedBytes = wanted.Retention, wanted.ParkedBytes
			return storetest.Subject[sqlstore.Tx]{
				Store: newStore(t, f.DB, config),
				Rival: newStore(t, rival.DB, config),
				Append: func(ctx context.Context, tx sqlstore.Tx, log storetest.Log, value string) error {
					return f.write(ctx, tx, log.Name, value)
				},
				Len: func(ctx context.Context, tx sqlstore.Tx, log storetest.Log) (n int, err error) {
					err = tx.QueryRowContext(ctx, f.Rebind("SELECT count(*) FROM effects WHERE log = ?"), log.Name).Scan(&n)
					return n, err
				},
				List: func(_ context.Context, log storetest.Log) ([]string, error) {
					return fixture{f.Store, t}.lines(log.Name), nil
				},
			}
		})
	})
}

func newStore(t testing.TB, db *sql.DB, config sqlstore.Config) *sqlstore.Store {
	t.Helper()
	store, err := sqlstore.New(t.Context(), db, config)
	require.NoError(t, err)
	return store
}

package sqlstore_test

import (
	"bytes"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/orderedmq/orderedmq/dedup/sqlstore"
	"github.com/orderedmq/orderedmq/internal/sqldb"
	"github.com/orderedmq/orderedmq/internal/sqltest"
	"github.com/orderedmq/orderedmq/internal/storeurl"
	"github.com/orderedmq/orderedmq/ordered"
	"github.com/orderedmq/orderedmq/ordered/ledger"
)

// inserting returns how many sessions are at an INSERT into tables with a prefix.
func (f fixture) inserting(prefix string) (n int) {
	// MySQL's information_schema fails on statements that hold binary values.
	query, statement := "SHOW PROCESSLIST", new(sql.RawBytes)
	columns := append(slices.Repeat([]any{new(any)}, 7), statement)
	if f.Dialect == sqldb.Postgres {
		query, columns = "SELECT query FROM pg_stat_activity WHERE wait_event_type = 'Lock'", []any{statement}
	}
	rows, err := f.DB.QueryContext(f.t.Context(), query)
	require.NoError(f.t, err)
	defer rows.Close()
	for rows.Next() {
		require.NoError(f.t, rows.Scan(columns...))
		if bytes.HasPrefix(*statement, []byte("INSERT INTO "+prefix)) {
			n++
		}
	}
	require.NoError(f.t, rows.Err())
	return n
}

// After a rollback, MySQL deadlocks the two that waited. After a commit,
// PostgreSQL fails them if they are at REPEATABLE READ or above.
func TestRivalsWaitForTheFirstOwner(t *testing.T) {
	t.Parallel()
	for i, level := range []sql.IsolationLevel{sql.LevelReadCommitted, sql.LevelRepeatableRead, sql.LevelSerializable} {
		t.Run(level.String(), func(t *testing.T) {
			t.Parallel()
			sqltest.Each(t, func(t *testing.T, url string) {
				prefix := fmt.Sprintf("rivals%d_", i)
				f := open(t, url, sqlstore.Config{Isolation: level, TablePrefix: prefix})
				for key, result := range map[string]error{"commit": nil, "rollback": assert.AnError} {
					var rivals sync.WaitGroup
					states := make([]ledger.State, 2)
					_, err := f.apply(key, "1", func(context.Context, sqlstore.Tx) error {
						for i := range states {
							rivals.Go(func() {
								var err error
								states[i], err = f.apply(key, "1", nil)
								assert.NoError(t, err)
							})
						}
						for f.inserting(prefix) < len(states) {
							time.Sleep(poll)
						}
						return result
					})
					rivals.Wait()
					require.ErrorIs(t, err, result)
					assert.Contains(t, states, ledger.Duplicate)
					assert.Equal(t, result != nil, slices.Contains(states, ledger.Applied))
					assert.Equal(t, []string{"1"}, f.lines(key))
				}
			}, servers...)
		})
	}
}

func TestMySQLCountingFoundRows(t *testing.T) {
	t.Parallel()
	f := open(t, sqltest.URL(t, sqldb.MySQL)+"&clientFoundRows=true&interpolateParams=false", sqlstore.Config{})
	f.mustApply(ledger.Applied, "k", "1")
	f.mustApply(ledger.Duplicate, "k", "1")
	for _, token := range []string{"first", "second"} {
		held, err := f.SQL.Lease(t.Context(), scope, "k", token, time.Minute)
		require.NoError(t, err)
		assert.Equal(t, token == "first", held)
	}
	require.NoError(t, f.SQL.Park(t.Context(), scope, "k", []ledger.Parked{{ID: "2", Data: []byte("x")}}))
	keys, _, err := f.SQL.Keys(t.Context(), scope, "", 1)
	require.NoError(t, err)
	assert.Len(t, keys, 1)
}

// Two handlers deadlock, ignore that, and write on.
func TestIgnoredDeadlockCommitsNothing(t *testing.T) {
	t.Parallel()
	sqltest.Each(t, func(t *testing.T, url string) {
		f := open(t, url, sqlstore.Config{})
		f.exec("CREATE TABLE wallets (id INTEGER PRIMARY KEY, balance INTEGER)")
		f.exec("INSERT INTO wallets VALUES (0, 0), (1, 0)")
		credit := f.Rebind("UPDATE wallets SET balance = balance + 1 WHERE id = ?")
		for way, exec := range map[string]func(context.Context, sqlstore.Tx, int) error{
			"direct": func(ctx context.Context, tx sqlstore.Tx, id int) error {
				_, err := tx.ExecContext(ctx, credit, id)
				return err
			},
			"prepared": func(ctx context.Context, tx sqlstore.Tx, id int) error { // whose errors the store cannot see
				stmt, err := tx.PrepareContext(ctx, credit)
				if err == nil {
					_, err = stmt.ExecContext(ctx, id)
				}
				return err
			},
		} {
			var locked sync.WaitGroup
			var deadlocks atomic.Int64
			locked.Add(2)
			together(2, func(i int) {
				key, meet := fmt.Sprint(way, i), sync.OnceFunc(func() { locked.Done(); locked.Wait() })
				handler := func(ctx context.Context, tx sqlstore.Tx) error {
					assert.NoError(t, exec(ctx, tx, i))
					meet()
					if exec(ctx, tx, 1-i) != nil {
						deadlocks.Add(1)
					}
					_ = f.write(ctx, tx, key, "after")
					return nil
				}
				_, err := f.apply(key, "1", handler)
				for try := 0; err != nil && way == "prepared" && try < 5; try++ {
					_, err = f.apply(key, "1", handler)
				}
				assert.NoError(t, err)
			})
			assert.Positive(t, deadlocks.Load())
			assert.Equal(t, []string{"1", "after"}, f.lines(way+"0"))
			assert.Equal(t, []string{"1", "after"}, f.lines(way+"1"))
		}
		assert.Equal(t, []int{4, 4}, sqltest.Column[int](t, f.Store, "SELECT balance FROM wallets"))
	}, servers...)
}

func TestIgnoredErrorThatEndsTheTransaction(t *testing.T) {
	eachMode(t, func(t *testing.T, url string, config sqlstore.Config) {
		f := open(t, url, config)
		insert := map[sqldb.Dialect]string{sqldb.Postgres: "INSERT", sqldb.SQLite: "INSERT OR ROLLBACK"}[f.Dialect]
		_, err := f.apply("k", "1", func(ctx context.Context, tx sqlstore.Tx) error {
			for range 2 {
				_, _ = tx.ExecContext(ctx, insert+" INTO effects (log, line) VALUES ('k', NULL)")
				_ = f.write(ctx, tx, "k", "after")
			}
			return nil
		})
		require.Error(t, err)
		require.NotErrorIs(t, err, ordered.ErrPostponed)
		assert.Empty(t, f.lines("k"))
		f.mustApply(ledger.Applied, "k", "1")
	}, sqldb.Postgres, sqldb.SQLite)
}

// A connection opened without options has no busy timeout, and begins its
// transactions as readers.
func TestSQLiteWithoutOptions(t *testing.T) {
	t.Parallel()
	for _, journal := range []string{"DELETE", "WAL"} {
		path := filepath.Join(t.TempDir(), "plain.db")
		f := open(t, "sqlite:"+path+"?_journal_mode="+journal, sqlstore.Config{})
		var owners [2]fixture
		for i := range owners {
			db, err := sql.Open("sqlite", path)
			require.NoError(t, err)
			defer db.Close()
			owners[i] = fixture{&storeurl.Store{SQL: newStore(t, db, sqlstore.Config{IdleTimeout: patience}), Dialect: sqldb.SQLite}, t}
		}
		together(len(owners), func(i int) {
			for n := range 10 {
				_, err := owners[i].apply("k", strconv.Itoa(n), nil)
				assert.NoError(t, err)
			}
		})
		assert.Equal(t, []string{"0", "1", "2", "3", "4", "5", "6", "7", "8", "9"}, f.lines("k"))
	}
}

func TestExpireTakesStepsAndWaitsForNoHandler(t *testing.T) {
	t.Parallel()
	sqltest.Each(t, func(t *testing.T, url string) {
		f := open(t, url, sqlstore.Config{Retention: time.Minute})
		refs := make([]ledger.Ref, sqldb.DeleteStep+100)
		for i := range refs {
			refs[i] = ledger.Ref{Key: "old", ID: strconv.Itoa(i)}
		}
		_, err := f.SQL.Apply(t.Context(), scope, refs, func(context.Context, sqlstore.Tx, []int) error { return nil })
		require.NoError(t, err)
		f.exec("UPDATE ordmq_markers SET written = written - 3600000")

		ctx, cancel := context.WithTimeout(t.Context(), patience)
		defer cancel()
		expire := func(context.Context, sqlstore.Tx) error { return f.SQL.Expire(ctx, scope, 0) }
		if f.Dialect == sqldb.SQLite { // It has one writer.
			require.NoError(t, expire(ctx, nil))
			expire = nil
		}
		_, err = f.apply("new", "1", expire)
		require.NoError(t, errors.Join(err, ctx.Err()))
		assert.Equal(t, 1, f.count("ordmq_markers"))
	})
}

func TestUnparkOfALockedRowKeepsItsKeyInTheIndex(t *testing.T) {
	t.Parallel()
	sqltest.Each(t, func(t *testing.T, url string) {
		f, ctx := open(t, url, sqlstore.Config{}), t.Context()
		require.NoError(t, f.SQL.Park(ctx, scope, "k", []ledger.Parked{{ID: "1"}, {ID: "2"}}))
		reader, err := f.DB.BeginTx(ctx, nil)
		require.NoError(t, err)
		_, err = reader.ExecContext(ctx, "SELECT * FROM ordmq_parked FOR SHARE")
		require.NoError(t, err)
		require.ErrorIs(t, f.SQL.Unpark(ctx, scope, "k", []string{"1"}), ordered.ErrPostponed)
		require.NoError(t, reader.Commit())

		require.NoError(t, f.SQL.Unpark(ctx, scope, "k", []string{"1"}))
		keys, _, err := f.SQL.Keys(ctx, scope, "", 1)
		require.NoError(t, err)
		require.Len(t, keys, 1)
		assert.EqualValues(t, 1, keys[0].Messages)
	}, servers...)
}

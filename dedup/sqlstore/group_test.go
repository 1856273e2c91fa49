package sqlstore_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"runtime"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/orderedmq/orderedmq/dedup/sqlstore"
	"github.com/orderedmq/orderedmq/internal/sqldb"
	"github.com/orderedmq/orderedmq/internal/sqltest"
	"github.com/orderedmq/orderedmq/ordered"
	"github.com/orderedmq/orderedmq/ordered/ledger"
)

// inOneGroup starts n calls, in order, that a store with one lane takes as a group.
func (f fixture) inOneGroup(n int, call func(i int)) {
	var calls sync.WaitGroup
	start := sync.OnceFunc(func() {
		for i := range n {
			calls.Go(func() { call(i) })
			for sqlstore.Waiting(f.SQL) <= i {
				runtime.Gosched()
			}
		}
	})
	_, err := f.apply("blocker", strconv.Itoa(rand.Int()), func(context.Context, sqlstore.Tx) error { start(); return nil })
	assert.NoError(f.t, err)
	calls.Wait()
}

func eachWithOneLane(t *testing.T, test func(t *testing.T, f fixture), dialects ...sqldb.Dialect) {
	t.Helper()
	t.Parallel()
	run := func(t *testing.T, url string, config sqlstore.Config) {
		f := open(t, url, config)
		sqlstore.UseOneLane(f.SQL)
		test(t, f)
	}
	sqltest.Each(t, func(t *testing.T, url string) { run(t, url, sqlstore.Config{GroupCommit: true}) }, dialects...)
	t.Run("pipelined", func(t *testing.T) { run(t, sqltest.URL(t, sqldb.Postgres), pipelined) })
}

func TestGroupSharesATransaction(t *testing.T) {
	eachWithOneLane(t, func(t *testing.T, f fixture) {
		f.inOneGroup(20, func(i int) {
			_, err := f.apply(strconv.Itoa(i), "member", nil)
			assert.NoError(t, err)
		})
		assert.Equal(t, []int{20}, sqltest.Column[int](t, f.Store, "SELECT count(*) FROM effects WHERE line = 'member' GROUP BY xmin::text"))
	}, sqldb.Postgres)
}

func TestGroupIsolatesFailures(t *testing.T) {
	eachWithOneLane(t, func(t *testing.T, f fixture) {
		const members = 24
		for _, every := range []int{members, 2} {
			f.inOneGroup(members, func(i int) {
				key, bad, calls := fmt.Sprint(every, "-", i), i%every == 1, 0
				_, err := f.apply(key, "1", func(context.Context, sqlstore.Tx) error {
					if calls++; bad {
						return assert.AnError
					}
					return nil
				})
				assert.LessOrEqual(t, calls, 4)
				if bad {
					assert.Same(t, assert.AnError, err)
					assert.Empty(t, f.lines(key))
				} else {
					assert.NoError(t, err)
					assert.Equal(t, []string{"1"}, f.lines(key))
				}
			})
		}
	})
}

func TestGroupSurvivesAPanicAndACancellation(t *testing.T) {
	eachWithOneLane(t, func(t *testing.T, f fixture) {
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		f.inOneGroup(4, func(i int) {
			key := strconv.Itoa(i)
			switch i {
			case 1:
				assert.PanicsWithValue(t, "boom", func() {
					_, _ = f.apply(key, "1", func(context.Context, sqlstore.Tx) error { panic("boom") })
				})
			case 2:
				_, err := f.SQL.Apply(ctx, scope, []ledger.Ref{{Key: key, ID: "1"}}, func(context.Context, sqlstore.Tx, []int) error { return nil })
				assert.ErrorIs(t, err, context.Canceled)
			default:
				_, err := f.apply(key, "1", func(context.Context, sqlstore.Tx) error { cancel(); return nil })
				assert.NoError(t, err)
			}
		})
		for key, want := range []ledger.State{ledger.Duplicate, ledger.Applied, ledger.Applied, ledger.Duplicate} {
			f.mustApply(want, strconv.Itoa(key), "1")
			assert.Equal(t, []string{"1"}, f.lines(strconv.Itoa(key)))
		}
	})
}

// A verdict such as Discard must not rest on writes that are then rolled back.
func TestGroupDoesNotBlameAMemberForItsNeighbour(t *testing.T) {
	eachWithOneLane(t, func(t *testing.T, f fixture) {
		errs, calls := make([]error, 2), 0
		f.inOneGroup(2, func(i int) {
			_, errs[i] = f.apply(strconv.Itoa(i), "1", func(ctx context.Context, tx sqlstore.Tx) error {
				if i == 0 { // succeeds only in the call that is rolled back
					if calls++; calls > 1 {
						return assert.AnError
					}
					return nil
				}
				var taken bool
				if err := tx.QueryRowContext(ctx, "SELECT count(*) > 0 FROM effects WHERE log = '0'").Scan(&taken); err != nil || !taken {
					return err
				}
				return ordered.Discard(errors.New("sold out"))
			})
		})
		assert.Equal(t, []error{assert.AnError, nil}, errs)
	})
}

func TestGroupBlamesATimeoutOnlyOnTheSlowMember(t *testing.T) {
	eachWithOneLane(t, func(t *testing.T, f fixture) {
		ctx, expire := context.WithCancel(t.Context())
		defer expire()
		const slow = 1
		f.inOneGroup(3, func(i int) {
			_, err := f.SQL.Apply(ctx, scope, []ledger.Ref{{Key: strconv.Itoa(i), ID: "1"}}, func(context.Context, sqlstore.Tx, []int) error {
				if i == slow {
					expire()
				}
				return nil
			})
			assert.Error(t, err)
			assert.Equal(t, i != slow, errors.Is(err, ordered.ErrPostponed), "member %d: %v", i, err)
		})
	})
}

func TestGroupIsolatesAFailureAtCommit(t *testing.T) {
	eachWithOneLane(t, func(t *testing.T, f fixture) {
		f.exec("CREATE TABLE seats (n INTEGER UNIQUE DEFERRABLE INITIALLY DEFERRED)")
		f.inOneGroup(3, func(i int) {
			_, err := f.apply(strconv.Itoa(i), "1", func(ctx context.Context, tx sqlstore.Tx) error {
				_, err := tx.ExecContext(ctx, "INSERT INTO seats VALUES ($1), ($2)", i, 2-i+10*(1-i))
				return err
			})
			assert.Equal(t, i == 1, err != nil, err)
			assert.NotErrorIs(t, err, ordered.ErrPostponed)
		})
		assert.Equal(t, 4, f.count("seats"))
	}, sqldb.Postgres)
}

func TestGroupLeavesAStuckHandlerBehind(t *testing.T) {
	eachWithOneLane(t, func(t *testing.T, f fixture) {
		var others sync.WaitGroup
		others.Add(2)
		f.inOneGroup(3, func(i int) {
			_, err := f.apply(strconv.Itoa(i), "1", func(context.Context, sqlstore.Tx) error {
				if i == 1 {
					others.Wait()
				}
				return nil
			})
			if i != 1 {
				others.Done()
			}
			assert.NoError(t, err)
			assert.Equal(t, []string{"1"}, f.lines(strconv.Itoa(i)))
		})
	})
}

// The owners' groups have the same messages in different orders. Unsorted
// markers would deadlock, which makes handlers wait for a second each time.
func TestGroupsOfRacingOwners(t *testing.T) {
	t.Parallel()
	sqltest.Each(t, func(t *testing.T, url string) {
		const keys, rounds = 40, 3
		config := sqlstore.Config{GroupCommit: true}
		owners := []fixture{open(t, url, config), open(t, url, config), open(t, url, config)}
		together(len(owners), func(o int) {
			f := owners[o]
			sqlstore.UseOneLane(f.SQL)
			for round := range rounds {
				order := rand.New(rand.NewPCG(uint64(o), uint64(round))).Perm(keys)
				f.inOneGroup(keys, func(i int) {
					_, err := f.apply(strconv.Itoa(order[i]), strconv.Itoa(round), nil)
					assert.NoError(t, err)
				})
			}
		})
		for key := range keys {
			assert.Equal(t, []string{"0", "1", "2"}, owners[0].lines(strconv.Itoa(key)))
		}
	}, servers...)
}

func TestGroupsStopDeadlockingOnSharedRows(t *testing.T) {
	t.Parallel()
	sqltest.Each(t, func(t *testing.T, url string) {
		const workers, rounds, wallets = 64, 8, 5
		f := open(t, url, sqlstore.Config{GroupCommit: true})
		f.exec("CREATE TABLE wallets (id INTEGER PRIMARY KEY, balance INTEGER)")
		for id := range wallets {
			f.exec("INSERT INTO wallets VALUES (?, 0)", id)
		}
		var deadlocks atomic.Int64
		together(workers, func(w int) {
			for round := range rounds {
				_, err := f.apply(strconv.Itoa(w), strconv.Itoa(round), func(ctx context.Context, tx sqlstore.Tx) error {
					_, err := tx.ExecContext(ctx, f.Rebind("UPDATE wallets SET balance = balance + 1 WHERE id = ?"), (w+round)%wallets)
					if sqldb.IsConflict(err) {
						deadlocks.Add(1)
					}
					return err
				})
				assert.NoError(t, err)
			}
		})
		require.Equal(t, []int{workers * rounds}, sqltest.Column[int](t, f.Store, "SELECT sum(balance) FROM wallets"))
		assert.LessOrEqual(t, deadlocks.Load(), int64(8), "about one for each lane")
	}, servers...)
}

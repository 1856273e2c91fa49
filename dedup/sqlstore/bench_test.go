package sqlstore_test

import (
	"context"
	"strconv"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/orderedmq/orderedmq/dedup"
	"github.com/orderedmq/orderedmq/dedup/sqlstore"
	"github.com/orderedmq/orderedmq/internal/sqldb"
	"github.com/orderedmq/orderedmq/internal/sqltest"
	"github.com/orderedmq/orderedmq/ordered"
	"github.com/orderedmq/orderedmq/ordered/ledger"
)

var dialects = []sqldb.Dialect{sqldb.Postgres, sqldb.MySQL, sqldb.SQLite}

// durableURL is a database that flushes every commit.
func durableURL(b *testing.B, dialect sqldb.Dialect) string {
	if dialect == sqldb.SQLite {
		return "sqlite:" + b.TempDir() + "/bench.db"
	}
	return sqltest.URL(b, dialect)
}

// BenchmarkOnce compares a transaction per message with group commit. Each of 256
// handlers has its own key, and updates that key's row.
func BenchmarkOnce(b *testing.B) {
	for _, dialect := range dialects {
		b.Run(string(dialect), func(b *testing.B) {
			var single float64
			b.Run("single", func(b *testing.B) { single = benchmarkOnce(b, dialect, sqlstore.Config{}) })
			compare := func(name string, config sqlstore.Config) {
				b.Run(name, func(b *testing.B) {
					if rate := benchmarkOnce(b, dialect, config); single > 0 {
						b.ReportMetric(rate/single, "x-single")
					}
				})
			}
			compare("grouped", sqlstore.Config{GroupCommit: true})
			if dialect == sqldb.Postgres {
				compare("pipelined", pipelined)
			}
		})
	}
}

func benchmarkOnce(b *testing.B, dialect sqldb.Dialect, config sqlstore.Config) (rate float64) {
	const handlers = 256
	f := open(b, durableURL(b, dialect), config)
	f.exec("CREATE TABLE wallets (id INTEGER PRIMARY KEY, balance BIGINT)")
	for id := range handlers {
		f.exec("INSERT INTO wallets VALUES (?, 0)", id)
	}
	credit := f.Rebind("UPDATE wallets SET balance = balance + 1 WHERE id = ?")
	handler := dedup.Once(f.SQL, func(ctx context.Context, tx sqlstore.Tx, d *ordered.Delivery) error {
		_, err := tx.ExecContext(ctx, credit, d.Partition)
		return err
	})
	var next atomic.Int64
	run := func(until int) {
		together(handlers, func(i int) {
			d := ordered.Delivery{Message: ordered.Message{Key: strconv.Itoa(i)}, Partition: i}
			for n := next.Add(1); n <= int64(until); n = next.Add(1) {
				d.ID = strconv.FormatInt(n, 10)
				if err := handler.Handle(b.Context(), &d); err != nil {
					b.Error(err)
					return
				}
			}
		})
		next.Store(int64(until))
	}
	const warmUp = 4 * handlers // opens the connections
	run(warmUp)
	b.ReportAllocs()
	b.ResetTimer()
	run(warmUp + b.N)
	b.StopTimer()
	assert.Equal(b, []int{warmUp + b.N}, sqltest.Column[int](b, f.Store, "SELECT sum(balance) FROM wallets"))
	rate = float64(b.N) / b.Elapsed().Seconds()
	b.ReportMetric(rate, "msgs/s")
	return rate
}

// BenchmarkMarkerSize reports the bytes of table and indexes for each marker,
// which are spread over eight partitions. Run it with -benchtime=100000x.
func BenchmarkMarkerSize(b *testing.B) {
	for _, dialect := range dialects {
		b.Run(string(dialect), func(b *testing.B) {
			f := open(b, sqltest.URL(b, dialect), sqlstore.Config{GroupCommit: true})
			var next atomic.Int64
			together(256, func(i int) {
				s := ledger.Scope{Partition: i % 8}
				for n := next.Add(1); n <= int64(b.N); n = next.Add(1) {
					refs := []ledger.Ref{{Key: strconv.Itoa(i), ID: strconv.FormatInt(n, 10)}}
					_, err := f.SQL.Apply(b.Context(), s, refs, func(context.Context, sqlstore.Tx, []int) error { return nil })
					assert.NoError(b, err)
				}
			})
			var size string
			switch dialect {
			case sqldb.Postgres:
				size = "SELECT pg_total_relation_size('ordmq_markers')"
			case sqldb.MySQL:
				f.exec("ANALYZE TABLE ordmq_markers")
				size = "SELECT data_length + index_length FROM information_schema.tables WHERE table_schema = database() AND table_name = 'ordmq_markers'"
			case sqldb.SQLite:
				size = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
			}
			b.ReportMetric(sqltest.Column[float64](b, f.Store, size)[0]/float64(b.N), "B/marker")
		})
	}
}

package redisstore_test

import (
	"context"
	"fmt"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/orderedmq/orderedmq/conformance/brokers"
	"github.com/orderedmq/orderedmq/dedup"
	"github.com/orderedmq/orderedmq/dedup/redisstore"
	"github.com/orderedmq/orderedmq/ordered"
)

const workers = 256

// drive has each worker handle the messages of one key, until n are handled.
func drive(tb testing.TB, h ordered.Handler, n int) {
	tb.Helper()
	var next atomic.Int64
	var group errgroup.Group
	for worker := range workers {
		group.Go(func() error {
			d := &ordered.Delivery{Topic: "orders", Partition: worker % 8, Message: ordered.Message{Key: fmt.Sprint("order-", worker)}}
			for id := next.Add(1); id <= int64(n); id = next.Add(1) {
				d.ID = "0198c0de-0000-7000-8000-" + strconv.FormatInt(1e11+id, 10)
				if err := h.Handle(tb.Context(), d); err != nil {
					return err
				}
			}
			return nil
		})
	}
	require.NoError(tb, group.Wait())
}

func usedMemory(tb testing.TB, client redis.UniversalClient) float64 {
	tb.Helper()
	info := redis.NewInfoCmd(tb.Context(), "info", "memory")
	require.NoError(tb, client.Process(tb.Context(), info))
	var used [2]float64
	for i, name := range []string{"used_memory", "mem_clients_normal"} {
		var err error
		used[i], err = strconv.ParseFloat(info.Item("Memory", name), 64)
		require.NoError(tb, err)
	}
	return used[0] - used[1]
}

// BenchmarkEffect compares ways to add to a balance once. Each has the same
// workers, a client with go-redis's default pool, and the same empty server.
func BenchmarkEffect(b *testing.B) {
	for _, logged := range []string{"yes", "no"} {
		b.Run("appendonly="+logged, func(b *testing.B) {
			settings := map[string]string{"appendonly": logged, "auto-aof-rewrite-percentage": "0"}
			compareWays(b, brokers.Private(b, brokers.Redis, brokers.Options{Settings: settings}))
		})
	}
}

func compareWays(b *testing.B, server *brokers.Server) {
	balance := func(d *ordered.Delivery) string { return redisstore.Key(d.Key, "balance") }
	for _, way := range []struct {
		name    string
		handler func(redis.UniversalClient, *redisstore.Store) ordered.Handler
	}{
		{"CheckRunMark", func(client redis.UniversalClient, _ *redisstore.Store) ordered.Handler {
			return ordered.HandlerFunc(func(ctx context.Context, d *ordered.Delivery) error {
				if seen, err := client.Exists(ctx, "seen:"+d.ID).Result(); err != nil || seen == 1 {
					return err
				}
				if err := client.IncrBy(ctx, balance(d), 1).Err(); err != nil {
					return err
				}
				return client.Set(ctx, "seen:"+d.ID, 1, 24*time.Hour).Err()
			})
		}},
		{"Once", func(_ redis.UniversalClient, store *redisstore.Store) ordered.Handler {
			return dedup.Once(store, func(_ context.Context, tx *redisstore.Tx, d *ordered.Delivery) error {
				tx.Queue("INCRBY", balance(d), 1)
				return nil
			})
		}},
		{"OnceReadThenWrite", func(_ redis.UniversalClient, store *redisstore.Store) ordered.Handler {
			return dedup.Once(store, func(ctx context.Context, tx *redisstore.Tx, d *ordered.Delivery) error {
				n, _ := tx.Read().Get(ctx, balance(d)).Int()
				tx.Queue("SET", balance(d), n+1)
				return nil
			})
		}},
		{"Leased", func(client redis.UniversalClient, store *redisstore.Store) ordered.Handler {
			return dedup.Leased(store, dedup.LeaseConfig{}, func(ctx context.Context, d *ordered.Delivery) error {
				return client.IncrBy(ctx, balance(d), 1).Err()
			})
		}},
	} {
		b.Run(way.name, func(b *testing.B) {
			client := connect(b, server.URL())
			require.NoError(b, client.FlushAll(b.Context()).Err())
			handler := way.handler(client, open(b, client, redisstore.Config{}))
			before := usedMemory(b, client)
			b.ReportAllocs()
			b.ResetTimer()
			drive(b, handler, b.N)
			b.StopTimer()
			b.ReportMetric(float64(b.N)/b.Elapsed().Seconds(), "msgs/s")
			b.ReportMetric((usedMemory(b, client)-before)/float64(b.N), "server-B/msg")

			total := 0
			for worker := range workers {
				n, _ := client.Get(b.Context(), redisstore.Key(fmt.Sprint("order-", worker), "balance")).Int()
				total += n
			}
			require.Equal(b, b.N, total)
		})
	}
}

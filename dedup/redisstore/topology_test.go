package redisstore_test

import (
	"context"
	"net"
	"slices"
	"testing"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/orderedmq/orderedmq/conformance/brokers"
	"github.com/orderedmq/orderedmq/dedup/redisstore"
	"github.com/orderedmq/orderedmq/ordered"
	"github.com/orderedmq/orderedmq/ordered/ledger"
)

var oddKeys = []string{"", "a", "{", "}", "{}", "}a", "{a}", "a}:b", "{a}:b", "a:b", "\x00\xff", "123456789"}

func TestKeysDiffer(t *testing.T) {
	t.Parallel()
	assert.Equal(t, "{order-1}:balance", redisstore.Key("order-1", "balance"))
	seen := map[string]bool{}
	// The digest that stands in for an odd key is itself a possible key.
	for _, key := range append(slices.Clone(oddKeys), redisstore.Key("", "")[1:33]) {
		for _, name := range oddKeys {
			require.NotContains(t, seen, redisstore.Key(key, name))
			seen[redisstore.Key(key, name)] = true
		}
	}
}

func TestCluster(t *testing.T) {
	t.Parallel()
	server := brokers.Private(t, brokers.Redis, brokers.Options{Nodes: 3})
	client := connect(t, server.URL())

	t.Run("Suite", func(t *testing.T) { runSuite(t, server.URL()) })

	t.Run("EffectKeysMustShareTheSlot", func(t *testing.T) {
		f := newFixture(t, client, redisstore.Config{})
		f.key = "order-1"
		for _, words := range [][]any{
			{"INCR", "total"},
			{"MSET", f.name("x"), 1, "total", 2},
			{"ZUNIONSTORE", f.name("x"), 2, f.name("y"), "total"},
			{"XGROUP", "CREATE", "total", "readers", "$", "MKSTREAM"},
		} {
			_, err := f.queue("a", []any{"INCR", f.name("n")}, words)
			assert.ErrorContains(t, err, `"total" is not in the cluster slot of message key "order-1"; name it with redisstore.Key`)
			assert.NotErrorIs(t, err, ordered.ErrPostponed)
		}
		got, err := f.apply("a", func(ctx context.Context, tx *redisstore.Tx) error {
			assert.Equal(t, redis.Nil, tx.Read().Get(ctx, "total").Err(), "reads may go anywhere")
			tx.Queue("MSET", "balance:{order-1}", 1, f.name("x"), "total")
			tx.Queue("ZUNIONSTORE", f.name("y"), 1, f.name("z"))
			return nil
		})
		require.NoError(t, err)
		assert.Equal(t, ledger.Applied, got.State)
		assert.Empty(t, f.get("n"))

		for _, f.key = range oddKeys {
			f.count("b", ledger.Applied)
		}
	})

	t.Run("SlotOnTheMove", func(t *testing.T) { slotOnTheMove(newFixture(t, client, redisstore.Config{}), server) })

	t.Run("WrongClientOrNode", func(t *testing.T) {
		refuses(t, connect(t, "redis://"+server.Node(0).Addr()), redisstore.Config{}, "use redis.NewClusterClient")
		stale := redis.NewClusterClient(&redis.ClusterOptions{Addrs: []string{server.Node(0).Addr()}, RouteByLatency: true})
		defer stale.Close()
		refuses(t, stale, redisstore.Config{}, "reads from replicas")

		last := connect(t, "redis://"+server.Node(2).Addr())
		require.NoError(t, last.ConfigSet(t.Context(), "appendonly", "no").Err())
		assert.False(t, open(t, client, redisstore.Config{}).Traits().Durable)
		require.NoError(t, last.ConfigSet(t.Context(), "maxmemory-policy", "allkeys-lru").Err())
		refuses(t, client, redisstore.Config{}, server.Node(2).Addr())
	})
}

// slotOnTheMove applies a message while its marker's slot and its effect's key
// are on different nodes.
func slotOnTheMove(f *fixture, server *brokers.Server) {
	ctx := f.Context()
	f.count("a", ledger.Applied)
	slot := int(f.client.ClusterKeySlot(ctx, f.name("n")).Val())
	var nodes []redis.UniversalClient
	for _, node := range server.Nodes() {
		nodes = append(nodes, connect(f, "redis://"+node.Addr()))
	}
	owner := slices.IndexFunc(nodes, func(node redis.UniversalClient) bool { return node.Get(ctx, f.name("n")).Err() == nil })
	from, to := nodes[owner], nodes[(owner+1)%len(nodes)]
	setSlot := func(on redis.UniversalClient, state string, node redis.UniversalClient) {
		require.NoError(f, on.Do(ctx, "cluster", "setslot", slot, state, node.ClusterMyID(ctx).Val()).Err())
	}
	host, port, err := net.SplitHostPort(server.Node((owner + 1) % len(nodes)).Addr())
	require.NoError(f, err)
	move := func(key string) { require.NoError(f, from.Do(ctx, "migrate", host, port, key, 0, 30_000).Err()) }

	setSlot(to, "importing", from)
	setSlot(from, "migrating", to)
	move(f.name("n"))
	f.count("a", ledger.Duplicate)
	_, err = f.queue("b", []any{"INCR", f.name("n")})
	require.ErrorIs(f, err, ordered.ErrPostponed)

	for _, key := range from.ClusterGetKeysInSlot(ctx, slot, 1000).Val() {
		move(key)
	}
	setSlot(to, "node", to)
	for _, node := range nodes {
		setSlot(node, "node", to)
	}
	f.count("a", ledger.Duplicate)
	f.count("b", ledger.Applied)
	assert.Equal(f, "2", f.get("n"))
}

func TestSentinel(t *testing.T) {
	t.Parallel()
	server := brokers.Private(t, brokers.Redis, brokers.Options{Sentinel: true})
	failOverAfter := func(ms string) {
		for i := range 3 {
			_, err := server.Sentinel(i).Control(t.Context(), "sentinel", "set", brokers.SentinelMaster, "down-after-milliseconds", ms)
			require.NoError(t, err)
		}
	}
	failOverAfter("600000") // A primary that is only slow must stay, or writes are lost.

	t.Run("Suite", func(t *testing.T) { runSuite(t, server.URL()) })

	t.Run("WrongNode", func(t *testing.T) {
		refuses(t, connect(t, "redis://"+server.Sentinel(0).Addr()), redisstore.Config{}, "use redis.NewFailoverClient")
		refuses(t, connect(t, "redis://"+server.Node(1).Addr()), redisstore.Config{}, "is a replica")
	})

	t.Run("Failover", func(t *testing.T) {
		f := newFixture(t, connect(t, server.URL()), redisstore.Config{})
		replica := connect(t, "redis://"+server.Node(1).Addr())
		f.count("a", ledger.Applied)
		require.Eventually(t, func() bool { return replica.Get(t.Context(), f.name("n")).Val() == "1" }, patience, poll)
		require.NoError(t, server.Node(0).Kill())
		failOverAfter("2000")
		require.Eventually(t, func() bool {
			_, err := f.queue("b", []any{"INCR", f.name("n")})
			return err == nil || !assert.ErrorIs(t, err, ordered.ErrPostponed)
		}, patience, poll)
		f.count("a", ledger.Duplicate)
		assert.Equal(t, "2", f.get("n"))
	})
}

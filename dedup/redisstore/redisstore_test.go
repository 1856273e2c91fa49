package redisstore_test

import (
	"context"
	"crypto/rand"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/logging"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/orderedmq/orderedmq/conformance/brokers"
	"github.com/orderedmq/orderedmq/dedup/redisstore"
	"github.com/orderedmq/orderedmq/dedup/storetest"
	"github.com/orderedmq/orderedmq/ordered/ledger"
)

const (
	patience = time.Minute
	poll     = 10 * time.Millisecond
)

func TestMain(m *testing.M) {
	logging.Disable()
	goleak.VerifyTestMain(m)
}

// connect opens the kind of client that a URL from package brokers calls for.
func connect(t testing.TB, address string) redis.UniversalClient {
	t.Helper()
	hosts, query, _ := strings.Cut(strings.TrimPrefix(address, "redis://"), "?")
	params, err := url.ParseQuery(query)
	require.NoError(t, err)
	var client redis.UniversalClient
	if strings.Contains(hosts, ",") {
		client = redis.NewUniversalClient(&redis.UniversalOptions{
			Addrs: strings.Split(hosts, ","), MasterName: params.Get("master_name"), ReadTimeout: patience,
		})
	} else {
		options, err := redis.ParseURL(address)
		require.NoError(t, err)
		options.ReadTimeout = patience
		client = redis.NewClient(options)
	}
	t.Cleanup(func() { assert.NoError(t, client.Close()) })
	return client
}

func open(t testing.TB, client redis.UniversalClient, config redisstore.Config) *redisstore.Store {
	t.Helper()
	store, err := redisstore.New(t.Context(), client, config)
	require.NoError(t, err)
	return store
}

// fixture is a store, and a scope and a message key that are the test's own.
type fixture struct {
	*testing.T
	client redis.UniversalClient
	store  *redisstore.Store
	prefix string
	scope  ledger.Scope
	key    string
}

func newFixture(t *testing.T, client redis.UniversalClient, config redisstore.Config) *fixture {
	t.Helper()
	config.Prefix = "t" + rand.Text()[:8] + ":"
	return &fixture{t, client, open(t, client, config), config.Prefix, ledger.Scope{Group: "billing", Topic: "orders"}, rand.Text()}
}

func shared(t *testing.T) *fixture {
	t.Helper()
	return newFixture(t, connect(t, brokers.URL(t, brokers.Redis)), redisstore.Config{})
}

func (f *fixture) name(name string) string { return redisstore.Key(f.key, name) }

func (f *fixture) get(name string) string { return f.client.Get(f.Context(), f.name(name)).Val() }

func (f *fixture) apply(id string, effect func(ctx context.Context, tx *redisstore.Tx) error) (ledger.Outcome, error) {
	outcomes, err := f.store.Apply(f.Context(), f.scope, []ledger.Ref{{Key: f.key, ID: id}},
		func(ctx context.Context, tx *redisstore.Tx, _ []int) error { return effect(ctx, tx) })
	if err != nil {
		return ledger.Outcome{}, err
	}
	return outcomes[0], nil
}

func (f *fixture) queue(id string, commands ...[]any) (ledger.Outcome, error) {
	return f.apply(id, func(_ context.Context, tx *redisstore.Tx) error {
		for _, words := range commands {
			tx.Queue(words...)
		}
		return nil
	})
}

// count applies a message that adds one to "n".
func (f *fixture) count(id string, want ledger.State) {
	f.Helper()
	got, err := f.queue(id, []any{"INCR", f.name("n")})
	require.NoError(f, err)
	require.Equal(f, want, got.State)
}

func runSuite(t *testing.T, address string) {
	t.Helper()
	client, other := connect(t, address), connect(t, address)
	list := func(log storetest.Log) string { return redisstore.Key(log.Key, log.Name) }
	stores := map[storetest.Config][]*redisstore.Store{}
	storetest.Run(t, func(t *testing.T, c storetest.Config) storetest.Subject[*redisstore.Tx] {
		if stores[c] == nil {
			config := redisstore.Config{Prefix: "[suite]*:", Retention: c.Retention, ParkedBytes: c.ParkedBytes}
			stores[c] = []*redisstore.Store{open(t, client, config), open(t, other, config)}
		}
		return storetest.Subject[*redisstore.Tx]{
			Store: stores[c][0],
			Rival: stores[c][1],
			Append: func(_ context.Context, tx *redisstore.Tx, log storetest.Log, value string) error {
				tx.Queue("RPUSH", list(log), value)
				return nil
			},
			Len: func(ctx context.Context, tx *redisstore.Tx, log storetest.Log) (int, error) {
				n, err := tx.Read().LLen(ctx, list(log)).Result()
				return int(n), err
			},
			List: func(ctx context.Context, log storetest.Log) ([]string, error) {
				return client.LRange(ctx, list(log), 0, -1).Result()
			},
			Break: func(tx *redisstore.Tx, log storetest.Log) { tx.Queue("INCR", list(log)) },
		}
	})
}

func TestSingleServer(t *testing.T) {
	t.Parallel()
	runSuite(t, brokers.URL(t, brokers.Redis))
}

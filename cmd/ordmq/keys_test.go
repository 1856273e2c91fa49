package main

import (
	"context"
	"fmt"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/orderedmq/orderedmq/conformance/brokers"
	"github.com/orderedmq/orderedmq/dedup"
	"github.com/orderedmq/orderedmq/dedup/redisstore"
	"github.com/orderedmq/orderedmq/dedup/sqlstore"
	"github.com/orderedmq/orderedmq/internal/storeurl"
	"github.com/orderedmq/orderedmq/ordered"
	"github.com/orderedmq/orderedmq/ordered/admin"
)

// billing is a running consumer on SQLite that declines every message until it is mended.
type billing struct {
	*ordered.Consumer
	mended atomic.Bool
	config string // the flag that names a file which describes it
	store  string // the flag that names its store
	admin  string // the flag that names its admin handler
}

func newBilling(s *shell, cfg ordered.ConsumerConfig) *billing {
	s.Helper()
	dir := s.TempDir()
	url := "sqlite:" + filepath.Join(dir, "shop.db")
	store, err := storeurl.Open(s.Context(), url, storeurl.Options{SQL: sqlstore.Config{TablePrefix: "shop_"}})
	require.NoError(s, err)
	s.Cleanup(func() { assert.NoError(s, store.Close()) })

	b := &billing{}
	b.Consumer, _ = s.consume(cfg, dedup.Once(store.SQL, func(context.Context, sqlstore.Tx, *ordered.Delivery) error {
		if b.mended.Load() {
			return nil
		}
		return ordered.Permanent(errDeclined)
	}))
	server := httptest.NewServer(admin.Handler(admin.Config{Actions: true}, b.Consumer))
	s.Cleanup(server.Close)

	file := filepath.Join(dir, "ordmq.yaml")
	require.NoError(s, os.WriteFile(file, fmt.Appendf(nil,
		"store: {url: %q, sql: {table_prefix: shop_}}\ntopics: {%s: }\nconsumers: {%s: {topic: %[2]s}}", url, s.topic, s.group), 0o600))
	b.config, b.store, b.admin = "--config="+file, "--store="+url, "--admin="+server.URL
	return b
}

func TestStuckKeyIsFoundUnderstoodAndReleased(t *testing.T) {
	for _, through := range []string{"store", "admin"} {
		t.Run(through, func(t *testing.T) {
			t.Parallel()
			s := newShell(t, "mem://")
			b := newBilling(s, ordered.ConsumerConfig{Parking: ordered.ParkingOn})
			source := map[string]string{"store": b.config, "admin": b.admin}[through]
			const key = `"k\xff\a"`
			for id := range 3 {
				s.ok(fmt.Sprintf(`{"key_base64":"a/8H","id":"m%d","body":"cents"}`, id), "produce TOPIC")
			}
			awaitStuckOn := func(id string, backlog int64) {
				s.await("the key to be parked on "+id, func() bool {
					keys := decodeLines[admin.StuckKey](s, s.ok("", "keys list TOPIC --json", source))
					return len(keys) == 1 && keys[0].Parked && keys[0].Held && keys[0].ID == id && keys[0].Backlog == backlog
				})
			}
			awaitStuckOn("m0", 3)

			assert.Regexp(t, `\n"k\\xff\\a" +held +\d+s +\d +3 +"permanent: card \\x1b\[2Jdeclined"\n$`, s.ok("", "keys list TOPIC", source))
			shown := s.ok("", "keys show TOPIC", key, source)
			assert.Contains(t, shown, "Message id:  m0\n")
			assert.Equal(t, through == "store", strings.Contains(shown, `"body":"cents"`))
			assert.Regexp(t, `total +\d +1 +3\n$`, s.ok("", "lag TOPIC", b.config))
			assert.Equal(t, exitFailure, s.run("", "keys list TOPIC --group GROUP", b.store).code, "the prefix is missing")
			assert.Contains(t, s.ok("", "keys list TOPIC --group GROUP", b.store+"?prefix=shop_"), key)
			assert.Contains(t, s.run("", "keys skip TOPIC other", source).stderr, `key "other" is not stuck`)

			s.ok("", "keys skip TOPIC --id m0", key, source)
			awaitStuckOn("m1", 2)
			assert.Contains(t, s.run("", "keys skip TOPIC --id m0", key, source).stderr, "skipped nothing")

			b.mended.Store(true)
			s.ok("", "keys retry TOPIC", key, source)
			s.await("the key to drain", func() bool { return b.Stats().Applied == 2 && s.ok("", "keys list TOPIC", source) == "" })
			assert.EqualValues(t, 1, b.Stats().Skipped)
		})
	}
}

func TestGapsAreSkippedAndKeysAdopted(t *testing.T) {
	t.Parallel()
	s := newShell(t, "mem://")
	b := newBilling(s, ordered.ConsumerConfig{Sequenced: true, Parking: ordered.ParkingOn})
	b.mended.Store(true)
	s.ok(`{"key":"gap","seq":2}`+"\n"+`{"key":"old","seq":41}`, "produce TOPIC")
	s.await("two gaps", func() bool {
		return strings.Count(s.ok("", "keys list TOPIC", b.config), "message 1 has not arrived") == 2
	})

	assert.Contains(t, s.run("", "keys retry TOPIC gap", b.config).stderr, "nothing to retry")
	s.ok("", "keys skip TOPIC gap", b.config)
	s.ok("", "keys adopt TOPIC old 40", b.config)
	s.await("both keys to go on", func() bool { return b.Stats().Applied == 2 })
}

func TestKeysOnEveryStoreServer(t *testing.T) {
	for _, kind := range []brokers.Kind{brokers.Redis, brokers.Postgres, brokers.MySQL} {
		t.Run(string(kind), func(t *testing.T) {
			t.Parallel()
			url := brokers.URL(t, kind)
			store, err := storeurl.Open(t.Context(), url, storeurl.Options{})
			require.NoError(t, err)
			t.Cleanup(func() { assert.NoError(t, store.Close()) })
			var mended atomic.Bool
			effect := func() error {
				if mended.Load() {
					return nil
				}
				return ordered.Permanent(errDeclined)
			}
			var h ordered.Handler
			if kind == brokers.Redis {
				h = dedup.Once(store.Redis, func(context.Context, *redisstore.Tx, *ordered.Delivery) error { return effect() })
			} else {
				h = dedup.Once(store.SQL, func(context.Context, sqlstore.Tx, *ordered.Delivery) error { return effect() })
			}
			s := newShell(t, "mem://")
			consumer, _ := s.consume(ordered.ConsumerConfig{Parking: ordered.ParkingOn}, h)
			keys := func(verb string, more ...string) string {
				return s.ok("", "keys "+verb+" TOPIC --group GROUP --store="+url, more...)
			}
			awaitStuckOn := func(id string, backlog int64) {
				s.await("the key to be parked on "+id, func() bool {
					stuck := decodeLines[admin.StuckKey](s, keys("list", "--json"))
					return len(stuck) == 1 && stuck[0].Held && stuck[0].ID == id && stuck[0].Backlog == backlog
				})
			}
			s.ok(`{"key":"k","id":"m0","body":"cents"}`+"\n"+`{"key":"k","id":"m1"}`, "produce TOPIC")
			awaitStuckOn("m0", 2)
			assert.Contains(t, keys("show", "k"), `"body":"cents"`)
			keys("skip", "k", "--id=m0")
			awaitStuckOn("m1", 1)
			mended.Store(true)
			keys("retry", "k")
			s.await("the key to drain", func() bool { return consumer.Stats().Applied == 1 && keys("list") == "" })
		})
	}
}

func TestMistypedStoreIsNotCreated(t *testing.T) {
	file := filepath.Join(t.TempDir(), "typo.db")
	o := newShell(t, "mem://").run("", "keys list TOPIC --group GROUP", "--store=sqlite:"+file)
	assert.Equal(t, exitFailure, o.code)
	assert.Contains(t, o.stderr, "unable to open database file")
	assert.NoFileExists(t, file)
}

package storeurl_test

import (
	"context"
	"crypto/rand"
	"net"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/orderedmq/orderedmq/conformance/brokers"
	"github.com/orderedmq/orderedmq/internal/sqldb"
	"github.com/orderedmq/orderedmq/internal/sqltest"
	"github.com/orderedmq/orderedmq/internal/storeurl"
	"github.com/orderedmq/orderedmq/ordered/ledger"
)

// check opens two stores with different prefixes, which must not share a lease.
func check(t *testing.T, url string) {
	t.Helper()
	separator := "?"
	if strings.Contains(url, "?") {
		separator = "&"
	}
	scope := ledger.Scope{Group: rand.Text()}
	for _, prefix := range []string{"one_", "two_"} {
		var network sqltest.Network
		s := sqltest.Open(t, url+separator+"prefix="+prefix, storeurl.Options{Dialer: network.Dial})
		lease := s.SQL.Lease
		if s.Redis != nil {
			lease = s.Redis.Lease
		}
		held, err := lease(t.Context(), scope, "k", prefix, time.Minute)
		require.NoError(t, err)
		assert.True(t, held)
		assert.Positive(t, s.Traits().Retention)
		assert.Equal(t, !strings.HasPrefix(url, "sqlite:"), network.Dials() > 0, "the dialer was used")
	}
}

func TestSQL(t *testing.T) { sqltest.Each(t, check) }

func TestPostgresParametersArriveAsWritten(t *testing.T) {
	s := sqltest.Open(t, sqltest.URL(t, sqldb.Postgres)+"&prefix=own_&application_name=a%20b+c", storeurl.Options{})
	assert.Equal(t, []string{"a b+c"}, sqltest.Column[string](t, s, "SHOW application_name"))
}

func TestRedis(t *testing.T) {
	t.Run("single", func(t *testing.T) { check(t, brokers.URL(t, brokers.Redis)+"/1") })
	for name, options := range map[string]brokers.Options{"cluster": {Nodes: 3}, "sentinel": {Sentinel: true}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			check(t, brokers.Private(t, brokers.Redis, options).URL())
		})
	}
}

func TestSQLitePathIsTakenAsItIs(t *testing.T) {
	for _, scheme := range []string{"sqlite:", "sqlite://", " SQLite:"} {
		path := filepath.Join(t.TempDir(), "50% of #1 é.db")
		sqltest.Open(t, scheme+path+"\r\n", storeurl.Options{})
		assert.FileExists(t, path)
	}
}

func TestErrorsHideCredentials(t *testing.T) {
	refuse := func(context.Context, string, string) (net.Conn, error) { return nil, assert.AnError }
	for url, want := range map[string]string{
		"user:s3cret@tcp(127.0.0.1)/db":                      "must start with",
		"host=127.0.0.1 password=s3cret":                     "must start with",
		"oracle://user:s3cret@127.0.0.1":                     "must start with",
		"postgres://user:s3cret/x@127.0.0.1/db":              "percent-encode",
		"postgres://user:1?s3cret@127.0.0.1/db":              "percent-encode",
		"postgres://user:s3cret%@127.0.0.1/db":               "percent-encode",
		"postgres://127.0.0.1/db?password=s3cret&sslmode=no": "sslmode",
		"postgres://user:s3cret@127.0.0.1/db?sslmode=maybe":  "sslmode",
		"postgres://user:s3cret@127.0.0.1:port/db":           "port",
		"postgres://user:s3cret@127.0.0.1/db":                assert.AnError.Error(),
		"postgres://user:a@s3cret@127.0.0.1/db":              assert.AnError.Error(),
		"mysql://user:s3cret@127.0.0.1":                      "one host and a database",
		"mysql://user:s3cret@127.0.0.1/db?parseTime=maybe":   "maybe",
		"mysql://user:s3cret@127.0.0.1/db":                   assert.AnError.Error(),
		"redis://:s3cret@127.0.0.1:port":                     "host:port",
		"redis://:s3cret@127.0.0.1?colour=red":               "colour",
		"redis://:s3cret@":                                   "no host",
		"sqlite:":                                            "takes a file",
	} {
		_, err := storeurl.Open(t.Context(), url, storeurl.Options{Dialer: refuse})
		require.ErrorContains(t, err, want, url)
		assert.NotContains(t, err.Error(), "s3cret", url)
	}
}

// Package sqltest gives a test a database of its own, of each kind.
package sqltest

import (
	"context"
	"crypto/rand"
	"net/url"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/orderedmq/orderedmq/conformance/brokers"
	"github.com/orderedmq/orderedmq/internal/sqldb"
	"github.com/orderedmq/orderedmq/internal/storeurl"
)

// Each runs test in parallel for each dialect, or for all if none is named, with
// the URL of an empty database.
func Each(t *testing.T, test func(t *testing.T, url string), dialects ...sqldb.Dialect) {
	t.Helper()
	if len(dialects) == 0 {
		dialects = []sqldb.Dialect{sqldb.Postgres, sqldb.MySQL, sqldb.SQLite}
	}
	for _, dialect := range dialects {
		t.Run(string(dialect), func(t *testing.T) {
			t.Parallel()
			test(t, URL(t, dialect))
		})
	}
}

// URL returns the URL of an empty database, which is dropped after the test. It
// has a query, so more parameters can follow an "&".
func URL(t testing.TB, dialect sqldb.Dialect) string {
	t.Helper()
	if dialect == sqldb.SQLite {
		return "sqlite:" + filepath.Join(t.TempDir(), "test.db") + "?_synchronous=OFF"
	}
	kind, cascade := brokers.MySQL, ""
	if dialect == sqldb.Postgres {
		kind, cascade = brokers.Postgres, " CASCADE"
	}
	server := brokers.URL(t, kind)
	admin := Open(t, server, storeurl.Options{}).DB
	name := "test_" + strings.ToLower(rand.Text())
	_, err := admin.ExecContext(t.Context(), "CREATE SCHEMA "+name)
	require.NoError(t, err)
	t.Cleanup(func() {
		_, err := admin.ExecContext(context.Background(), "DROP SCHEMA "+name+cascade)
		require.NoError(t, err)
	})

	u, err := url.Parse(server)
	require.NoError(t, err)
	query := u.Query()
	if dialect == sqldb.Postgres {
		query.Set("search_path", name)
	} else {
		u.Path = name
		query.Set("timeout", "1m")
	}
	u.RawQuery = query.Encode()
	return u.String()
}

// Open opens a store until the test ends.
func Open(t testing.TB, url string, options storeurl.Options) *storeurl.Store {
	t.Helper()
	s, err := storeurl.Open(t.Context(), url, options)
	require.NoError(t, err)
	t.Cleanup(func() { _ = s.Close() }) // A connection that the test has cut fails to close.
	return s
}

// Exec runs a statement whose placeholders are "?".
func Exec(t testing.TB, s *storeurl.Store, statement string, args ...any) {
	t.Helper()
	_, err := s.DB.ExecContext(t.Context(), s.Rebind(statement), args...)
	require.NoError(t, err)
}

// Column returns the one column of a query whose placeholders are "?".
func Column[T any](t testing.TB, s *storeurl.Store, query string, args ...any) []T {
	t.Helper()
	rows, err := s.DB.QueryContext(t.Context(), s.Rebind(query), args...)
	require.NoError(t, err)
	defer rows.Close()
	var values []T
	for rows.Next() {
		var value T
		require.NoError(t, rows.Scan(&value))
		values = append(values, value)
	}
	require.NoError(t, rows.Err())
	return values
}

// Script runs statements that each end a line with a semicolon.
func Script(t testing.TB, s *storeurl.Store, script string) {
	t.Helper()
	for statement := range strings.SplitSeq(strings.TrimSuffix(script, ";\n"), ";\n") {
		Exec(t, s, statement)
	}
}

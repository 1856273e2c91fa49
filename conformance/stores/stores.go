// Package stores lets the conformance suite test the Redis and SQL stores.
// Importing it links their clients, and registers these URLs for
// [conformance.Config]:
//
//	redis://:password@host/0                 rediss:// for TLS
//	postgres://user:password@host/database
//	mysql://user:password@host/database
//	sqlite:PATH
package stores

import (
	"context"

	"github.com/orderedmq/orderedmq/conformance"
	"github.com/orderedmq/orderedmq/dedup/sqlstore"
	"github.com/orderedmq/orderedmq/internal/storeurl"
)

// connections is small because a dozen consumers share a server, which by
// default takes 100.
const connections = 4

func open(ctx context.Context, t conformance.StoreTarget) (*storeurl.Store, error) {
	return storeurl.Open(ctx, t.URL, storeurl.Options{Dialer: t.Dialer, SQL: sqlstore.Config{Connections: connections}})
}

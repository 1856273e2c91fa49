// Package kafka is the driver for Apache Kafka 3.1 and later. Import it for its
// side effect, which is to register the kafka:// scheme:
//
//	import _ "github.com/orderedmq/orderedmq/backend/kafka"
//
// docs/kafka.md lists the URL parameters, the wire format and the broker
// settings that the guarantees depend on.
//
// The driver uses kafka-go's protocol, SASL and compression packages, and not
// the clients built on them. Writer reorders a delayed request. Reader delivers
// aborted records and skips lost ones in silence. ConsumerGroup stops
// heartbeating while it drains. Transport keeps a cancelled request's socket
// open, and answers from stale metadata after a wrong password.
package kafka

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"sync"
	"time"

	"github.com/segmentio/kafka-go/compress"

	"github.com/orderedmq/orderedmq/backend"
)

func init() { backend.Register("kafka", open) }

// conn is a handle on one cluster.
type conn struct {
	pool *pool
	log  *slog.Logger

	seeds       []string
	session     time.Duration
	replicas    int // 0 picks by the size of the cluster.
	compression compress.Compression

	mu      sync.Mutex
	brokers []string // As of the last metadata.
	answers string   // The broker to ask first about the cluster.
}

func open(ctx context.Context, t backend.Target) (backend.Conn, error) {
	c := &conn{
		pool:     newPool(t, t.Params.String("client_id", "orderedmq")),
		log:      t.Logger,
		session:  t.Params.Duration("session_timeout", 10*time.Second, 500*time.Millisecond),
		replicas: t.Params.Int("replication_factor", 0, 1, math.MaxInt16),
	}
	codec := t.Params.Choice("compression", "none", "gzip", "snappy", "lz4", "zstd")
	mechanism := t.Params.Choice("sasl", saslAuto, saslPlain, saslScram256, saslScram512)
	var err error
	c.seeds, err = t.Addresses("9092")
	if err := errors.Join(err, t.Params.Err(), c.compression.UnmarshalText([]byte(codec)), c.validate(t)); err != nil {
		return nil, prefixed(err)
	}

	err = c.askAny(ctx, func(address string) error { return c.pool.negotiate(ctx, address, mechanism) })
	if err == nil {
		_, err = c.metadata(ctx)
	}
	if err != nil {
		c.pool.close()
		return nil, prefixed(err)
	}
	return c, nil
}

func (c *conn) validate(t backend.Target) error {
	switch {
	case t.Path != "":
		return fmt.Errorf("%w: a kafka:// URL has no path; name the topic in the Topic", backend.ErrConfig)
	case len(c.pool.clientID) > maxNameLength:
		return fmt.Errorf("%w: client_id is over %d bytes", backend.ErrConfig, maxNameLength)
	case c.session > rebalanceTimeout:
		return fmt.Errorf("%w: session_timeout is over %v", backend.ErrConfig, rebalanceTimeout)
	}
	return nil
}

// Close implements [backend.Conn].
func (c *conn) Close(context.Context) error {
	c.pool.close()
	return nil
}

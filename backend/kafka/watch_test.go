package kafka

import (
	"context"
	"encoding/binary"
	"io"
	"net"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/uuid"
	"github.com/segmentio/kafka-go/protocol"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/orderedmq/orderedmq/backend"
)

// serveView plays one of the brokers a:1 and b:1, nodes 1 and 2, for which the
// only partition of "topic" has the given leader.
func serveView(conn net.Conn, view leader) {
	for {
		var size uint32
		if binary.Read(conn, binary.BigEndian, &size) != nil {
			return
		}
		req := make([]byte, size)
		if _, err := io.ReadFull(conn, req); err != nil {
			return
		}
		res := request{}.int32(int32(binary.BigEndian.Uint32(req[4:])))
		if protocol.ApiKey(binary.BigEndian.Uint16(req)) == protocol.ApiVersions {
			res = res.int16(0).int32(0).int32(0)
		} else {
			res = res.noTags().int32(0).length(2).
				int32(1).compactString("a").int32(1).length(0).noTags().
				int32(2).compactString("b").int32(1).length(0).noTags().
				length(0).int32(1).length(1).int16(0).compactString("topic").uuid(uuid.Max).int8(0).
				length(1).int16(0).int32(0).int32(view.node).int32(view.epoch).length(0).length(0).length(0).noTags().
				int32(0).noTags().noTags()
		}
		if _, err := conn.Write(append(request{}.int32(int32(len(res))), res...)); err != nil {
			return
		}
	}
}

// Broker a is cut off from its cluster, which has made b the leader.
func TestWatcherFollowsTheLatestView(t *testing.T) {
	views := map[string]leader{"a:1": {node: 1, epoch: 0}, "b:1": {node: 2, epoch: 1}}
	for seed := range views {
		synctest.Test(t, func(t *testing.T) {
			target := backend.Target{Dialer: func(_ context.Context, _, address string) (net.Conn, error) {
				client, broker := net.Pipe()
				go serveView(broker, views[address])
				return client, nil
			}}
			c := &conn{pool: newPool(target, "test"), seeds: []string{seed}}
			defer c.pool.close()
			w, err := c.watch(t.Context(), backend.Topic{Name: "topic", Partitions: 1})
			require.NoError(t, err)
			require.Equal(t, seed, w.layout().leaders[0].address)

			ctx, stop := context.WithCancel(t.Context())
			var running sync.WaitGroup
			defer running.Wait()
			defer stop()
			running.Go(func() { w.run(ctx, func(err error) { assert.NoError(t, err) }) })
			for range 3 {
				time.Sleep(crossCheckInterval + watchInterval*3/2)
				assert.Equal(t, "b:1", w.layout().leaders[0].address, "seed %s", seed)
			}
		})
	}
}

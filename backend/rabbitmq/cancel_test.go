package rabbitmq_test

import (
	"bytes"
	"context"
	"log/slog"
	"net"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/orderedmq/orderedmq/backend"
)

// cancellingSocket tells the client, once due is set, that the broker has
// cancelled its consumer of a queue.
type cancellingSocket struct {
	net.Conn
	queue  string
	due    *atomic.Bool
	notice atomic.Pointer[[]byte]
}

func (s *cancellingSocket) Write(p []byte) (int, error) {
	consume := append([]byte{0, 60, 0, 20, 0, 0, byte(len(s.queue))}, s.queue...)
	if before, after, found := bytes.Cut(p, consume); found {
		typeAndChannel, tag := before[len(before)-7:][:3], after[:1+after[0]]
		cancel := slices.Concat(typeAndChannel, []byte{0, 0, 0, byte(len(tag) + 5), 0, 60, 0, 30}, tag, []byte{1, 0xCE})
		s.notice.Store(&cancel)
	}
	return s.Conn.Write(p)
}

// Read relies on an idle connection, where each read starts a frame.
func (s *cancellingSocket) Read(p []byte) (int, error) {
	if notice := s.notice.Load(); notice != nil && s.due.CompareAndSwap(true, false) {
		return copy(p, *notice), nil
	}
	return s.Conn.Read(p)
}

// From 4.3 on, a quorum queue cancels a consumer that times out. The tested
// brokers do not, so the socket supplies that one frame.
func TestCancelledClaimIsOfferedAgain(t *testing.T) {
	t.Parallel()
	d := connect(t, shared(t))
	topic := newTopic(t, d, 1)
	store(t, newWriter(t, d, topic), 0, numbered(0, 5))

	var due atomic.Bool
	target, err := backend.ParseURL(shared(t))
	require.NoError(t, err)
	target.Logger = slog.New(slog.DiscardHandler)
	target.Dialer = func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(ctx, network, address)
		return &cancellingSocket{Conn: conn, queue: topic.Name + ".billing.0", due: &due}, err
	}
	conn, err := backend.Open(bounded(t), target)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, conn.Close(context.Background())) })

	m := join(t, &driver{Conn: conn}, topic)
	c := m.claim(t)
	c.fetch(t, 5)
	c.commit(t, 2, 3, 4)
	due.Store(true)
	again := m.claim(t)
	assert.False(t, c.Lease.Valid())
	assert.Equal(t, numbered(2, 5), again.fetch(t, 3))
}

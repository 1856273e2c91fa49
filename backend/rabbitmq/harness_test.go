package rabbitmq_test

import (
	"context"
	"crypto/rand"
	"fmt"
	"log/slog"
	"net"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/orderedmq/orderedmq/backend"
	_ "github.com/orderedmq/orderedmq/backend/rabbitmq"
	"github.com/orderedmq/orderedmq/conformance/brokers"
)

// patience bounds every wait. It is only ever reached by a failing test.
const patience = 2 * time.Minute

const billing = "billing"

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func shared(t *testing.T) string { return brokers.URL(t, brokers.RabbitMQ) }

func with(url string, params ...string) string {
	for _, param := range params {
		if strings.Contains(url, "?") {
			url += "&" + param
		} else {
			url += "?" + param
		}
	}
	return url
}

// eachQueueType runs test with the shared server's URL for each type of queue.
func eachQueueType(t *testing.T, test func(t *testing.T, url string)) {
	t.Parallel()
	for _, kind := range []string{"quorum", "classic"} {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			test(t, with(shared(t), "queue="+kind))
		})
	}
}

func bounded(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	t.Cleanup(cancel)
	return ctx
}

func receive[T any](t testing.TB, c <-chan T) T {
	t.Helper()
	select {
	case v := <-c:
		return v
	case <-time.After(patience):
		require.FailNow(t, "timed out")
		panic("unreachable")
	}
}

func eventually(t *testing.T, what string, condition func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !condition(); time.Sleep(20 * time.Millisecond) {
		require.True(t, time.Now().Before(deadline), "timed out waiting until %s", what)
	}
}

func uniqueName() string { return "test-" + rand.Text()[:10] }

// driver is a connection whose network the test controls.
type driver struct {
	backend.Conn
	mu      sync.Mutex
	sockets []*faultySocket
	log     strings.Builder
}

func (d *driver) Write(p []byte) (int, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.log.Write(p)
}

// logged returns how often the driver has logged those words.
func (d *driver) logged(words string) int {
	d.mu.Lock()
	defer d.mu.Unlock()
	return strings.Count(d.log.String(), words)
}

type faultySocket struct {
	net.Conn
	deaf atomic.Bool // nothing passes, not even a hang-up
	gone chan struct{}
	once sync.Once
}

func (s *faultySocket) Read(p []byte) (int, error) {
	for {
		n, err := s.Conn.Read(p)
		timeout, _ := err.(net.Error) //nolint:errorlint // Sockets do not wrap it.
		switch {
		case !s.deaf.Load() || timeout != nil && timeout.Timeout():
			return n, err
		case err != nil:
			<-s.gone
			return 0, err
		}
	}
}

func (s *faultySocket) Write(p []byte) (int, error) {
	if s.deaf.Load() {
		return len(p), nil
	}
	return s.Conn.Write(p)
}

func (s *faultySocket) Close() error {
	s.once.Do(func() { close(s.gone) })
	if s.deaf.Load() {
		return s.SetReadDeadline(time.Now())
	}
	return s.Conn.Close()
}

func tryConnect(t *testing.T, url string) (*driver, error) {
	target, err := backend.ParseURL(url)
	require.NoError(t, err)
	d := &driver{}
	target.Logger = slog.New(slog.NewTextHandler(d, nil))
	target.Dialer = func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(ctx, network, address)
		if err != nil {
			return nil, err
		}
		d.mu.Lock()
		defer d.mu.Unlock()
		d.sockets = append(d.sockets, &faultySocket{Conn: conn, gone: make(chan struct{})})
		return d.sockets[len(d.sockets)-1], nil
	}
	if d.Conn, err = backend.Open(bounded(t), target); err != nil {
		return nil, err
	}
	t.Cleanup(func() {
		require.NoError(t, d.Close(context.Background()))
		d.reset()
	})
	return d, nil
}

func connect(t *testing.T, url string) *driver {
	t.Helper()
	d, err := tryConnect(t, url)
	require.NoError(t, err)
	return d
}

// silence makes the open connections lose everything from now on.
func (d *driver) silence() { d.eachSocket(func(s *faultySocket) { s.deaf.Store(true) }) }

// reset ends the open connections. If they are silenced, only the broker notices.
func (d *driver) reset() { d.eachSocket(func(s *faultySocket) { _ = s.Conn.Close() }) }

func (d *driver) eachSocket(f func(*faultySocket)) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, s := range d.sockets {
		f(s)
	}
}

// newTopic declares a topic for the group billing, and deletes it after the test.
func newTopic(t *testing.T, d *driver, partitions int) backend.Topic {
	t.Helper()
	topic := backend.Topic{Name: uniqueName(), Partitions: partitions, Groups: []string{billing}}
	declare(t, d, topic)
	return topic
}

func declare(t *testing.T, d *driver, topic backend.Topic) {
	t.Helper()
	n, err := d.Declare(bounded(t), topic)
	require.NoError(t, err)
	require.Equal(t, topic.Partitions, n)
	if !topic.Existing {
		t.Cleanup(func() { require.NoError(t, d.Delete(bounded(t), topic)) })
	}
}

func newWriter(t *testing.T, d *driver, topic backend.Topic) backend.Writer {
	t.Helper()
	w, err := d.Writer(bounded(t), topic)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, w.Close(context.Background())) })
	return w
}

// numbered returns messages with the keys and ids from, from+1, ... to-1.
func numbered(from, to int) []backend.Message {
	var ms []backend.Message
	for i := from; i < to; i++ {
		ms = append(ms, backend.Message{Key: fmt.Sprint("key-", i), ID: strconv.Itoa(i), Body: []byte("body")})
	}
	return ms
}

func ids(ms []backend.Message) []string {
	var ids []string
	for _, m := range ms {
		ids = append(ids, m.ID)
	}
	return ids
}

// attempt appends one batch, and returns each message's outcome.
func attempt(ctx context.Context, w backend.Writer, partition int, ms []backend.Message) []error {
	batches := []backend.Batch{{Partition: partition, Messages: ms}}
	w.Append(ctx, batches)
	errs := batches[0].Errs
	for len(errs) < len(ms) {
		errs = append(errs, batches[0].Err)
	}
	return errs
}

func store(t *testing.T, w backend.Writer, partition int, ms []backend.Message) {
	t.Helper()
	for _, err := range attempt(bounded(t), w, partition, ms) {
		require.NoError(t, err)
	}
}

// member is a running call of Join.
type member struct {
	claims chan *claim
	result chan error
	cancel context.CancelFunc
	done   chan struct{}
	mu     sync.Mutex
	owned  map[int]bool
}

// claim lasts until its lease is revoked or lost.
type claim struct {
	backend.Claim
	last int64 // the last position fetched
}

func join(t *testing.T, d *driver, topic backend.Topic) *member {
	ctx, cancel := context.WithCancel(context.Background())
	m := &member{
		claims: make(chan *claim, 1000), result: make(chan error, 1), cancel: cancel, done: make(chan struct{}),
		owned: map[int]bool{},
	}
	own := func(c backend.Claim) {
		m.mu.Lock()
		m.owned[c.Partition] = true
		m.mu.Unlock()
		m.claims <- &claim{Claim: c}
		select {
		case <-c.Lease.Revoked():
		case <-c.Lease.Lost():
		}
		m.mu.Lock()
		delete(m.owned, c.Partition)
		m.mu.Unlock()
	}
	go func() {
		defer close(m.done)
		m.result <- d.Join(ctx, backend.Member{Topic: topic, Group: billing, Joined: func(bool) {}, Own: own})
	}()
	t.Cleanup(m.leave)
	return m
}

func (m *member) leave() {
	m.cancel()
	<-m.done
}

func (m *member) count() int {
	m.mu.Lock()
	defer m.mu.Unlock()
	return len(m.owned)
}

func (m *member) claim(t *testing.T) *claim {
	t.Helper()
	select {
	case c := <-m.claims:
		return c
	case err := <-m.result:
		require.FailNow(t, "Join returned", "%v", err)
	case <-time.After(patience):
		require.FailNow(t, "no claim")
	}
	return nil
}

func (c *claim) records(t *testing.T, n int) []backend.Record {
	t.Helper()
	ctx, records := bounded(t), make([]backend.Record, n)
	for got := 0; got < n; {
		more, err := c.Cursor.Fetch(ctx, records[got:], 1<<20)
		require.NoError(t, err, "after %d of %d records", got, n)
		got += more
	}
	c.last = records[n-1].Pos
	return records
}

func (c *claim) fetch(t *testing.T, n int) []backend.Message {
	t.Helper()
	var ms []backend.Message
	for _, r := range c.records(t, n) {
		ms = append(ms, r.Message)
	}
	return ms
}

// commit settles all that was fetched but the given positions.
func (c *claim) commit(t *testing.T, except ...int64) bool {
	t.Helper()
	exact, err := c.Cursor.Commit(bounded(t), c.last, except)
	require.NoError(t, err)
	return exact
}

// plain returns a channel of a plain client.
func plain(t *testing.T, url string) *amqp.Channel {
	t.Helper()
	url, _, _ = strings.Cut(url, "?")
	conn, err := amqp.Dial(url)
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	ch, err := conn.Channel()
	require.NoError(t, err)
	require.NoError(t, ch.Confirm(false))
	return ch
}

func publish(t *testing.T, ch *amqp.Channel, exchange, key string, p amqp.Publishing) {
	t.Helper()
	confirm, err := ch.PublishWithDeferredConfirm(exchange, key, false, false, p)
	require.NoError(t, err)
	require.True(t, confirm.Wait())
}

// plainQueue declares a queue as a third party would.
func plainQueue(t *testing.T, ch *amqp.Channel, args amqp.Table) string {
	t.Helper()
	name := uniqueName()
	_, err := ch.QueueDeclare(name, true, false, false, false, args)
	require.NoError(t, err)
	t.Cleanup(func() { _, _ = ch.QueueDelete(name, false, false, false) })
	return name
}

func existing(queues ...string) backend.Topic {
	return backend.Topic{Name: "theirs", Partitions: len(queues), Existing: true, Queues: queues}
}

// closedAddress returns an address of the test's own that hangs up on everybody.
func closedAddress(t *testing.T) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			_ = conn.Close()
		}
	}()
	return listener.Addr().String()
}

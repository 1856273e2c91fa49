package kafka_test

import (
	"context"
	"crypto/rand"
	"log/slog"
	"net"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	kafkago "github.com/segmentio/kafka-go"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/orderedmq/orderedmq/backend"
	_ "github.com/orderedmq/orderedmq/backend/kafka"
	"github.com/orderedmq/orderedmq/conformance/brokers"
)

// patience bounds every wait, generously, so that load fails no test.
const patience = 90 * time.Second

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func testContext(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	t.Cleanup(cancel)
	return ctx
}

func receive[T any](t testing.TB, c <-chan T) (v T) {
	t.Helper()
	select {
	case v = <-c:
	case <-time.After(patience):
		require.FailNow(t, "nothing arrived in time")
	}
	return v
}

func withParams(url, params string) string {
	if strings.Contains(url, "?") {
		return url + "&" + params
	}
	return url + "?" + params
}

type dialer = func(ctx context.Context, network, address string) (net.Conn, error)

func tryOpen(t testing.TB, url string, dial dialer) (backend.Conn, error) {
	target, err := backend.ParseURL(url)
	if err != nil {
		return nil, err
	}
	target.Dialer, target.Logger = dial, slog.New(slog.NewTextHandler(t.Output(), nil))
	conn, err := backend.Open(testContext(t), target)
	if err == nil {
		t.Cleanup(func() { require.NoError(t, conn.Close(context.Background())) })
	}
	return conn, err
}

// fixture is a topic and a group of a test's own, and a connection to them.
type fixture struct {
	testing.TB
	url   string
	conn  backend.Conn
	topic backend.Topic
	group string
}

// shared makes a fixture on the shared broker, for a test that runs in parallel.
func shared(t *testing.T, partitions int, settings ...string) *fixture {
	t.Helper()
	url := brokers.URL(t, brokers.Kafka)
	t.Parallel()
	f := newFixture(t, url, partitions, settings...)
	t.Cleanup(func() { require.NoError(t, f.conn.Delete(context.Background(), f.topic)) })
	return f
}

// newFixture declares a topic. Given settings, each "name=value", a plain client
// creates it first.
func newFixture(t testing.TB, url string, partitions int, settings ...string) *fixture {
	t.Helper()
	name := "test-" + rand.Text()
	f := (&fixture{TB: t, url: url, topic: backend.Topic{Name: name, Partitions: partitions}, group: "group-" + name}).via("", nil)
	if len(settings) > 0 {
		config := kafkago.TopicConfig{Topic: name, NumPartitions: partitions, ReplicationFactor: -1}
		for _, setting := range settings {
			name, value, _ := strings.Cut(setting, "=")
			config.ConfigEntries = append(config.ConfigEntries, kafkago.ConfigEntry{ConfigName: name, ConfigValue: value})
		}
		res, err := f.plain().CreateTopics(testContext(t), &kafkago.CreateTopicsRequest{Topics: []kafkago.TopicConfig{config}})
		require.NoError(t, err)
		require.NoError(t, res.Errors[name])
	}
	f.declare()
	f.lag() // It waits for the leaders and the coordinator.
	return f
}

// via returns the fixture on a new connection, with more URL parameters.
func (f fixture) via(params string, dial dialer) *fixture {
	f.Helper()
	var err error
	f.conn, err = tryOpen(f, withParams(f.url, params), dial)
	require.NoError(f, err)
	return &f
}

func (f *fixture) declare() {
	f.Helper()
	partitions, err := f.conn.Declare(testContext(f), f.topic)
	require.NoError(f, err)
	require.Equal(f, f.topic.Partitions, partitions)
}

func (f *fixture) hosts() []string {
	target, err := backend.ParseURL(f.url)
	require.NoError(f, err)
	return target.Hosts
}

// plain returns kafka-go's own client.
func (f *fixture) plain() *kafkago.Client {
	transport := &kafkago.Transport{MetadataTopics: []string{f.topic.Name}}
	f.Cleanup(transport.CloseIdleConnections)
	return &kafkago.Client{Addr: kafkago.TCP(f.hosts()...), Transport: transport}
}

func (f *fixture) lag() (total int64) {
	f.Helper()
	lags, err := f.conn.Lag(testContext(f), f.topic, f.group)
	require.NoError(f, err)
	require.Len(f, lags, f.topic.Partitions)
	for _, lag := range lags {
		total += lag.Messages
	}
	return total
}

func (f *fixture) writer() backend.Writer {
	f.Helper()
	w, err := f.conn.Writer(testContext(f), f.topic)
	require.NoError(f, err)
	f.Cleanup(func() { require.NoError(f, w.Close(context.Background())) })
	return w
}

// numbered returns messages whose ids and bodies are from, from+1 and so on.
func numbered(from, count int) []backend.Message {
	msgs := make([]backend.Message, count)
	for i := range msgs {
		id := strconv.Itoa(from + i)
		msgs[i] = backend.Message{Key: "key", ID: id, Body: []byte(id), Time: time.UnixMilli(time.Now().UnixMilli())}
	}
	return msgs
}

func appendTo(ctx context.Context, w backend.Writer, partition int, msgs []backend.Message) error {
	batches := []backend.Batch{{Partition: partition, Messages: msgs}}
	w.Append(ctx, batches)
	return batches[0].Err
}

func (f *fixture) store(w backend.Writer, partition int, msgs ...backend.Message) {
	f.Helper()
	require.NoError(f, appendTo(testContext(f), w, partition, msgs))
}

// claim is held until the test releases it, as by a handler that takes its time.
type claim struct {
	backend.Claim
	release func()
}

// member is a running Join.
type member struct {
	testing.TB
	claims chan claim
	joined chan struct{}
	stop   context.CancelFunc
	result chan error
}

// join starts a member. One that is prompt releases a claim as soon as it is
// revoked or lost.
func (f *fixture) join(prompt bool) *member {
	ctx, stop := context.WithCancel(context.Background())
	m := &member{TB: f.TB, claims: make(chan claim, 1024), joined: make(chan struct{}), stop: stop, result: make(chan error, 1)}
	joined := sync.OnceFunc(func() { close(m.joined) })
	var running sync.WaitGroup
	running.Go(func() {
		m.result <- f.conn.Join(ctx, backend.Member{
			Topic: f.topic, Group: f.group,
			Joined: func(in bool) {
				if in {
					joined()
				}
			},
			Own: func(c backend.Claim) {
				held, release := context.WithCancel(f.Context())
				defer release()
				m.claims <- claim{c, release}
				if !prompt {
					<-held.Done()
					return
				}
				select {
				case <-held.Done():
				case <-c.Lease.Revoked():
				case <-c.Lease.Lost():
				}
			},
		})
	})
	f.Cleanup(func() {
		stop()
		running.Wait()
	})
	return m
}

// take waits for n claims, on different partitions.
func (m *member) take(n int) map[int]claim {
	m.Helper()
	claims := map[int]claim{}
	for range n {
		c := receive(m, m.claims)
		require.NotContains(m, claims, c.Partition)
		claims[c.Partition] = c
	}
	return claims
}

func (m *member) leave() {
	m.Helper()
	m.stop()
	require.NoError(m, receive(m, m.result))
}

// only starts a member and returns its claim on a topic of one partition.
func (f *fixture) only() (*member, claim) {
	f.Helper()
	m := f.join(true)
	return m, receive(f, m.claims)
}

// read returns the next n messages of a claim. Like the engine, it tries again
// after an error that is not fatal.
func (f *fixture) read(c claim, n int) []backend.Record {
	f.Helper()
	ctx := testContext(f)
	var got []backend.Record
	for len(got) < n {
		page := make([]backend.Record, min(n-len(got), 500))
		filled, err := c.Cursor.Fetch(ctx, page, 1<<20)
		require.False(f, backend.Fatal(err) || ctx.Err() != nil, "after %d of %d messages: %v", len(got), n, err)
		if err != nil {
			time.Sleep(20 * time.Millisecond)
		}
		for _, r := range page[:filled] {
			if !r.Void {
				got = append(got, r)
			}
		}
	}
	return got
}

// idle starts a claim's reading without taking a record.
func (f *fixture) idle(c claim) {
	f.Helper()
	_, err := c.Cursor.Fetch(testContext(f), nil, 0)
	require.NoError(f, err)
}

// fatal calls try until its error is fatal, and returns that.
func (f *fixture) fatal(try func(context.Context) error) error {
	f.Helper()
	ctx := testContext(f)
	for {
		err := try(ctx)
		if backend.Fatal(err) {
			return err
		}
		require.NoError(f, ctx.Err(), "the last error was: %v", err)
		time.Sleep(20 * time.Millisecond)
	}
}

func (f *fixture) commit(c claim, through int64, except ...int64) (exact bool) {
	f.Helper()
	exact, err := c.Cursor.Commit(testContext(f), through, except)
	require.NoError(f, err)
	return exact
}

// bodies joins the records' bodies with spaces.
func bodies(records []backend.Record) string {
	texts := make([]string, len(records))
	for i, r := range records {
		texts[i] = string(r.Body)
	}
	return strings.Join(texts, " ")
}

// eventually polls for a state of the broker that no event announces.
func (f *fixture) eventually(reached func() bool) {
	f.Helper()
	for ctx := testContext(f); !reached(); time.Sleep(50 * time.Millisecond) {
		require.NoError(f, ctx.Err())
	}
}

// setting returns one of the topic's settings.
func (f *fixture) setting(name string) string {
	f.Helper()
	res, err := f.plain().DescribeConfigs(testContext(f), &kafkago.DescribeConfigsRequest{Resources: []kafkago.DescribeConfigRequestResource{
		{ResourceType: kafkago.ResourceTypeTopic, ResourceName: f.topic.Name, ConfigNames: []string{name}},
	}})
	require.NoError(f, err)
	require.NoError(f, res.Resources[0].Error)
	return res.Resources[0].ConfigEntries[0].ConfigValue
}

func (f *fixture) configure(name, value string) {
	f.Helper()
	_, err := f.plain().IncrementalAlterConfigs(testContext(f), &kafkago.IncrementalAlterConfigsRequest{
		Resources: []kafkago.IncrementalAlterConfigsRequestResource{{
			ResourceType: kafkago.ResourceTypeTopic, ResourceName: f.topic.Name,
			Configs: []kafkago.IncrementalAlterConfigsRequestConfig{{Name: name, Value: value}},
		}},
	})
	require.NoError(f, err)
	f.eventually(func() bool { return f.setting(name) == value })
}

package kafka_test

import (
	"context"
	"errors"
	"log/slog"
	"strings"
	"testing"

	kafkago "github.com/segmentio/kafka-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/orderedmq/orderedmq/backend"
	"github.com/orderedmq/orderedmq/conformance/brokers"
	"github.com/orderedmq/orderedmq/internal/drivertest"
	"github.com/orderedmq/orderedmq/ordered"
)

// client returns a client of the public API, and the fixture's topic.
func (f *fixture) client() (*ordered.Client, ordered.Topic) {
	f.Helper()
	client, err := ordered.OpenConfig(testContext(f), ordered.Config{URL: f.url, Logger: slog.New(slog.NewTextHandler(f.Output(), nil))})
	require.NoError(f, err)
	f.Cleanup(func() { require.NoError(f, client.Close(context.Background())) })
	return client, ordered.Topic{Name: f.topic.Name, Partitions: f.topic.Partitions}
}

// underTraffic runs the faults in turn, and waits for every key to flow after
// each. The log must end up with each message once.
func (f *fixture) underTraffic(faults ...func()) {
	f.Helper()
	client, topic := f.client()
	producer, err := client.Producer(testContext(f), topic, ordered.ProducerConfig{})
	require.NoError(f, err)
	consumers := make([]*ordered.Consumer, 2)
	for i := range consumers {
		consumers[i], err = client.Consumer(testContext(f), topic, ordered.ConsumerConfig{Group: f.group})
		require.NoError(f, err)
	}
	traffic := drivertest.StartTraffic(producer, 32, consumers...)
	defer func() {
		sent, repeats, err := traffic.Finish(testContext(f))
		require.NoError(f, err)
		f.Logf("%d messages, %d handled again", sent, repeats)
		assert.Zero(f, f.lag())
		unread := *f
		unread.group += "-new"
		assert.EqualValues(f, sent, unread.lag(), "records in the log")
	}()
	require.NoError(f, traffic.Flowing(testContext(f)))
	for _, fault := range faults {
		fault()
		require.NoError(f, traffic.Flowing(testContext(f)))
	}
}

func (f *fixture) restart(n *brokers.Node) func() {
	return func() { require.NoError(f, n.Restart(f.Context())) }
}

func (f *fixture) crash(n *brokers.Node) func() {
	return func() {
		require.NoError(f, n.Kill())
		f.restart(n)()
	}
}

func TestBrokerKillAndRestart(t *testing.T) {
	t.Parallel()
	server := brokers.Private(t, brokers.Kafka, brokers.Options{})
	f := newFixture(t, server.URL(), 4)
	f.underTraffic(f.crash(server.Node(0)))
}

func TestKafka39(t *testing.T) {
	brokers.Extended(t)
	server := brokers.Private(t, brokers.Kafka, brokers.Options{Version: "3.9"})
	f := newFixture(t, server.URL(), 4)
	f.underTraffic(f.crash(server.Node(0)))

	f = newFixture(t, server.URL(), 1)
	m, c := f.only()
	f.assertRoundTrip(c, f.via("compression=zstd", nil).writer())
	require.NoError(t, f.conn.Delete(testContext(t), f.topic))
	assert.ErrorIs(t, receive(t, m.result), backend.ErrTopicRecreated)
}

func (f *fixture) partition0() kafkago.Partition {
	f.Helper()
	res, err := f.plain().Metadata(testContext(f), &kafkago.MetadataRequest{Topics: []string{f.topic.Name}})
	require.NoError(f, err)
	return res.Topics[0].Partitions[0]
}

func (f *fixture) coordinatorID() int {
	f.Helper()
	res, err := f.plain().FindCoordinator(testContext(f), &kafkago.FindCoordinatorRequest{Key: f.group})
	require.NoError(f, err)
	require.NoError(f, res.Error)
	return res.Coordinator.NodeID
}

// belowMinISR sends to a topic that needs all three replicas while one is down.
// Once that is back, the function that it returns checks the log.
func (f *fixture) belowMinISR(w backend.Writer, producer *ordered.Producer) (check func()) {
	f.eventually(func() bool { return len(f.partition0().Isr) == 2 })
	var err error
	f.eventually(func() bool { // A leader that hears late of the loss stores the probe.
		err = appendTo(testContext(f), w, 0, []backend.Message{{Key: "key", ID: "probe", Body: []byte("probe")}})
		return errors.Is(err, kafkago.NotEnoughReplicas)
	})
	assert.ErrorIs(f, err, backend.ErrNotSent)
	assert.ErrorContains(f, err, "min.insync.replicas")

	for _, m := range numbered(0, 3) {
		retries := producer.Stats().Retries
		require.NoError(f, producer.SendAsync(f.Context(), ordered.Message{Key: m.Key, Body: m.Body}))
		f.eventually(func() bool { return producer.Stats().Retries > retries })
	}
	return func() {
		require.NoError(f, producer.Flush(testContext(f)))
		m, c := f.only()
		defer m.leave()
		assert.Equal(f, "0 1 2", strings.TrimPrefix(bodies(f.read(c, int(f.lag()))), "probe "))
	}
}

func TestCluster(t *testing.T) {
	brokers.Extended(t)
	// The broker's defaults are unsafe, so that only the driver's can pass.
	server := brokers.Private(t, brokers.Kafka, brokers.Options{Nodes: 3, Settings: map[string]string{
		"default.replication.factor": "1", "min.insync.replicas": "1",
	}})
	single, f := newFixture(t, server.URL(), 1), newFixture(t, server.URL(), 6)
	assert.Len(t, f.partition0().Replicas, 3)
	assert.Equal(t, "2", f.setting("min.insync.replicas"))

	strict := newFixture(t, server.URL(), 1)
	strict.configure("min.insync.replicas", "3")
	client, topic := strict.client()
	producer, err := client.Producer(testContext(t), topic, ordered.ProducerConfig{})
	require.NoError(t, err)
	w := strict.writer()
	var checkStrict func()

	var down *brokers.Node
	take := func(id func() int, end func(*brokers.Node) error) func() {
		return func() {
			down = server.Node(id() - 1)
			require.NoError(t, end(down))
		}
	}
	restore := func() {
		f.restart(down)()
		f.eventually(func() bool { return len(f.partition0().Isr) == 3 && len(single.partition0().Isr) == 3 })
	}
	leaderID := func() int { return f.partition0().Leader.ID }
	f.underTraffic(
		take(leaderID, (*brokers.Node).Kill),
		func() { assert.Len(t, newFixture(t, server.URL(), 1).partition0().Replicas, 3, "with a broker down") },
		func() { checkStrict = strict.belowMinISR(w, producer) },
		restore,
		func() { checkStrict() },
		take(f.coordinatorID, (*brokers.Node).Kill), restore,
		take(func() int { return single.partition0().Leader.ID }, (*brokers.Node).Stop), restore,
	)

	// That partition has changed leaders, after which a wrong leader epoch in a
	// commit would send Java back.
	single.javaResumes()
}

package rabbitmq_test

import (
	"context"
	"fmt"
	"log/slog"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/orderedmq/orderedmq/conformance/brokers"
	"github.com/orderedmq/orderedmq/ordered"
)

const trafficKeys = 20

// traffic sends and handles numbered messages through the public API, and
// checks that none is handled before its predecessor has been.
type traffic struct {
	t        *testing.T
	producer *ordered.Producer

	mu      sync.Mutex
	sent    uint64 // for each key
	handled map[string]uint64
}

func openClient(t testing.TB, url string) *ordered.Client {
	client, err := ordered.OpenConfig(bounded(t), ordered.Config{URL: url, Logger: slog.New(slog.DiscardHandler)})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, client.Close(bounded(t))) })
	return client
}

func newTraffic(t *testing.T, url string, topic ordered.Topic) *traffic {
	producer, err := openClient(t, url).Producer(bounded(t), topic, ordered.ProducerConfig{})
	require.NoError(t, err)
	return &traffic{t: t, producer: producer, handled: map[string]uint64{}}
}

func (tr *traffic) consume(url string, topic ordered.Topic) {
	consumer, err := openClient(tr.t, url).Consumer(bounded(tr.t), topic, ordered.ConsumerConfig{Group: billing})
	require.NoError(tr.t, err)
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { assert.NoError(tr.t, consumer.Consume(ctx, tr)) })
	tr.t.Cleanup(func() {
		cancel()
		running.Wait()
	})
}

func (tr *traffic) Handle(_ context.Context, d *ordered.Delivery) error {
	tr.mu.Lock()
	defer tr.mu.Unlock()
	if last := tr.handled[d.Key]; d.Seq > last { // Others are repeats.
		assert.Equal(tr.t, last+1, d.Seq, "key %s", d.Key)
		tr.handled[d.Key] = d.Seq
	}
	return nil
}

// send queues n more messages for each key.
func (tr *traffic) send(n int) {
	for range n {
		tr.sent++
		for key := range trafficKeys {
			require.NoError(tr.t, tr.producer.SendAsync(bounded(tr.t), ordered.Message{Key: fmt.Sprint(key), Seq: tr.sent}))
		}
	}
}

// await waits until everything is stored and handled.
func (tr *traffic) await() {
	tr.t.Helper()
	require.NoError(tr.t, tr.producer.Flush(bounded(tr.t)))
	eventually(tr.t, "everything is handled", func() bool {
		tr.mu.Lock()
		defer tr.mu.Unlock()
		for key := range trafficKeys {
			if tr.handled[fmt.Sprint(key)] < tr.sent {
				return false
			}
		}
		return true
	})
}

// startTraffic runs a stream with two consumers for each set of URL parameters.
func startTraffic(t *testing.T, url string, params ...string) []*traffic {
	var streams []*traffic
	for _, param := range params {
		url, topic := with(url, param), ordered.Topic{Name: uniqueName(), Partitions: 4, Groups: []string{billing}}
		tr := newTraffic(t, url, topic)
		tr.consume(url, topic)
		tr.consume(url, topic)
		tr.send(5)
		tr.await()
		streams = append(streams, tr)
	}
	return streams
}

// through brings about a fault while messages are under way.
func through(streams []*traffic, fault func()) {
	for _, tr := range streams {
		tr.send(100)
	}
	fault()
	for _, tr := range streams {
		tr.send(20)
	}
	for _, tr := range streams {
		tr.await()
	}
}

func testRestarts(t *testing.T, server *brokers.Server) {
	streams := startTraffic(t, server.URL(), "queue=quorum", "pack=true", "queue=classic")
	for _, end := range []func() error{server.Kill, server.Stop} {
		through(streams, func() {
			require.NoError(t, end())
			require.NoError(t, server.Restart(bounded(t)))
		})
	}
}

// A queue that is full refuses some messages and takes later ones.
func testFullQueue(t *testing.T, server *brokers.Server) {
	control(t, server.Node(0), "set_policy", "short", `^short-.*\.billing\.\d+$`, `{"max-length":3}`)
	for _, param := range []string{"queue=quorum", "pack=true", "queue=classic&pack=true"} {
		t.Run(param, func(t *testing.T) {
			t.Parallel()
			url := with(server.URL(), param)
			topic := ordered.Topic{Name: "short-" + uniqueName(), Partitions: 1, Groups: []string{billing}}
			tr := newTraffic(t, url, topic)
			eventually(t, "the queue refuses", func() bool {
				tr.send(2)
				return tr.producer.Stats().Retries > 0
			})
			tr.send(5)
			tr.consume(url, topic)
			tr.await()
		})
	}
}

package rabbitmq_test

import (
	"context"
	"fmt"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/orderedmq/orderedmq/conformance/brokers"
	"github.com/orderedmq/orderedmq/ordered"
)

// BenchmarkPacking sends and handles 256-byte messages, end to end.
func BenchmarkPacking(b *testing.B) {
	for _, keys := range []int{1, 10_000} {
		for _, pack := range []string{"pack=false", "pack=true"} {
			b.Run(fmt.Sprintf("keys=%d/%s", keys, pack), func(b *testing.B) {
				benchmarkEndToEnd(b, with(brokers.URL(b, brokers.RabbitMQ), pack), keys)
			})
		}
	}
}

func benchmarkEndToEnd(b *testing.B, url string, keyCount int) {
	ctx, cancel := context.WithCancel(context.Background())
	client := openClient(b, url)
	topic := ordered.Topic{Name: uniqueName(), Groups: []string{billing}}
	producer, err := client.Producer(ctx, topic, ordered.ProducerConfig{})
	require.NoError(b, err)
	consumer, err := client.Consumer(ctx, topic, ordered.ConsumerConfig{Group: billing})
	require.NoError(b, err)

	var (
		running sync.WaitGroup
		left    atomic.Int64
		done    = make(chan struct{}, 1)
	)
	running.Go(func() {
		assert.NoError(b, consumer.Consume(ctx, ordered.HandlerFunc(func(context.Context, *ordered.Delivery) error {
			if left.Add(-1) == 0 {
				done <- struct{}{}
			}
			return nil
		})))
	})
	defer func() {
		cancel()
		running.Wait()
		assert.NoError(b, client.DeleteTopic(bounded(b), topic))
	}()

	keys, body := make([]string, keyCount), make([]byte, 256)
	for i := range keys {
		keys[i] = strconv.Itoa(i)
	}
	pass := func(n int) {
		left.Store(int64(n))
		for i := range n {
			if err := producer.SendAsync(ctx, ordered.Message{Key: keys[i%len(keys)], Body: body}); err != nil {
				b.Fatal(err)
			}
		}
		receive(b, done)
	}
	pass(100) // until the partitions are claimed
	b.ReportAllocs()
	b.ResetTimer()
	pass(b.N)
	b.StopTimer()
	stats := producer.Stats()
	b.ReportMetric(float64(b.N)/b.Elapsed().Seconds(), "msgs/s")
	b.ReportMetric(float64(stats.Sent)/float64(stats.Batches), "msgs/batch")
}

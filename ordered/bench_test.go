package ordered_test

import (
	"context"
	"crypto/rand"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/orderedmq/orderedmq/ordered"
)

// These measure the engine alone, on mem://. The bench module has real brokers.

func benchProducer(b *testing.B) (*ordered.Client, ordered.Topic, *ordered.Producer) {
	client, err := ordered.Open(b.Context(), "mem://"+rand.Text())
	require.NoError(b, err)
	topic := ordered.Topic{Name: "bench"}
	p, err := client.Producer(b.Context(), topic, ordered.ProducerConfig{})
	require.NoError(b, err)
	b.Cleanup(func() {
		require.NoError(b, client.DeleteTopic(context.Background(), topic))
		require.NoError(b, client.Close(context.Background()))
	})
	b.ReportAllocs()
	return client, topic, p
}

func benchKeys(n int) []string {
	keys := make([]string, n)
	for i := range keys {
		keys[i] = fmt.Sprint("order-", i)
	}
	return keys
}

func sendBacklog(b *testing.B, p *ordered.Producer, keys []string) {
	body := make([]byte, 16)
	for i := range b.N {
		if err := p.SendAsync(b.Context(), ordered.Message{Key: keys[i%len(keys)], Body: body}); err != nil {
			b.Fatal(err)
		}
	}
	require.NoError(b, p.Flush(b.Context()))
}

func BenchmarkSendAsync(b *testing.B) {
	_, _, p := benchProducer(b)
	keys := benchKeys(10_000)
	b.ResetTimer()
	sendBacklog(b, p, keys)
}

func BenchmarkSend(b *testing.B) {
	for _, senders := range []int{1, 256} {
		b.Run(fmt.Sprint("senders=", senders), func(b *testing.B) {
			_, _, p := benchProducer(b)
			keys, body := benchKeys(10_000), make([]byte, 16)
			var wg sync.WaitGroup
			b.ResetTimer()
			for s := range senders {
				wg.Go(func() {
					for i := s; i < b.N; i += senders {
						if err := p.Send(b.Context(), ordered.Message{Key: keys[i%len(keys)], Body: body}); err != nil {
							b.Error(err)
							return
						}
					}
				})
			}
			wg.Wait()
		})
	}
}

func BenchmarkConsume(b *testing.B) {
	for _, keys := range []int{1, 10_000, 1_000_000} {
		b.Run(fmt.Sprint("keys=", keys), func(b *testing.B) {
			client, topic, p := benchProducer(b)
			sendBacklog(b, p, benchKeys(keys))
			c, err := client.Consumer(b.Context(), topic, ordered.ConsumerConfig{Group: "bench"})
			require.NoError(b, err)
			ctx, stop := context.WithCancel(b.Context())
			defer stop()
			var handled atomic.Int64
			b.ResetTimer()
			require.NoError(b, c.Consume(ctx, ordered.HandlerFunc(func(context.Context, *ordered.Delivery) error {
				if handled.Add(1) == int64(b.N) {
					stop()
				}
				return nil
			})))
		})
	}
}

package rabbitmq_test

import (
	"context"
	"fmt"
	"sync"
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/orderedmq/orderedmq/dedup"
	"github.com/orderedmq/orderedmq/dedup/memstore"
	"github.com/orderedmq/orderedmq/ordered"
)

func TestThirdPartysQueuesAreRegroupedByKey(t *testing.T) {
	t.Parallel()
	const orders, steps = 20, 3
	url, ch := shared(t), plain(t, shared(t))
	topic := ordered.Topic{Name: "theirs", Existing: true}
	for step := steps; step > 0; step-- { // Each step has a queue, and the last comes first.
		queue := plainQueue(t, ch, nil)
		topic.Queues = append(topic.Queues, queue)
		for order := range orders {
			body := fmt.Appendf(nil, `{"order":%d,"event":"%[1]d-%d","step":%[2]d}`, order, step)
			publish(t, ch, "", queue, amqp.Publishing{Body: body})
			publish(t, ch, "", queue, amqp.Publishing{Body: body}) // A resend.
		}
	}
	consumer, err := openClient(t, url).Consumer(bounded(t), topic, ordered.ConsumerConfig{
		Group: billing, Sequenced: true, Parking: ordered.ParkingOn,
		Key: ordered.Source{JSON: "order"}, ID: ordered.Source{JSON: "event"}, Seq: ordered.Source{JSON: "step"},
	})
	require.NoError(t, err)
	store := memstore.New(memstore.Config{})

	var (
		mu      sync.Mutex
		last    = map[string]uint64{}
		applied int
	)
	ctx, cancel := context.WithCancel(bounded(t))
	defer cancel()
	require.NoError(t, consumer.Consume(ctx, dedup.Once(store, func(_ context.Context, _ *memstore.Tx, d *ordered.Delivery) error {
		mu.Lock()
		defer mu.Unlock()
		assert.Equal(t, last[d.Key]+1, d.Seq, "order %s", d.Key)
		last[d.Key] = d.Seq
		if applied++; applied == orders*steps {
			cancel()
		}
		return nil
	})))
	assert.Equal(t, orders*steps, applied)
}

func TestMessageWithoutItsKeyIsHeldAndStays(t *testing.T) {
	t.Parallel()
	url, ch := shared(t), plain(t, shared(t))
	queue := plainQueue(t, ch, nil)
	for _, body := range []string{`{"order":1}`, `{"customer":2}`, `{"order":3}`} {
		publish(t, ch, "", queue, amqp.Publishing{Body: []byte(body)})
	}
	consumer, err := openClient(t, url).Consumer(bounded(t), ordered.Topic{Name: "theirs", Existing: true, Queues: []string{queue}},
		ordered.ConsumerConfig{Group: billing, Key: ordered.Source{JSON: "order"}})
	require.NoError(t, err)

	ctx, cancel := context.WithCancel(bounded(t))
	defer cancel()
	handled, result := make(chan string, 3), make(chan error, 1)
	go func() {
		result <- consumer.Consume(ctx, ordered.HandlerFunc(func(_ context.Context, d *ordered.Delivery) error {
			handled <- d.Key
			return nil
		}))
	}()
	assert.ElementsMatch(t, []string{"1", "3"}, []string{receive(t, handled), receive(t, handled)})
	eventually(t, "the message is reported", func() bool { return len(consumer.Stuck()) == 1 })
	assert.Contains(t, consumer.Stuck()[0].Error, `"order"`)
	cancel()
	require.NoError(t, receive(t, result))

	left, ok, err := ch.Get(queue, true)
	require.NoError(t, err)
	require.True(t, ok)
	assert.JSONEq(t, `{"customer":2}`, string(left.Body))
	assert.Zero(t, left.MessageCount)
}

func TestSendingIntoAnExistingExchangeWithJavasHash(t *testing.T) {
	t.Parallel()
	url, ch := shared(t), plain(t, shared(t))
	topic := ordered.Topic{
		Name: uniqueName(), Existing: true, RoutingKeys: []string{"order.0", "order.1", "order.2"}, Partitioner: ordered.JavaHash,
	}
	require.NoError(t, ch.ExchangeDeclare(topic.Name, amqp.ExchangeDirect, true, true, false, false, nil))
	queue := plainQueue(t, ch, nil)
	for _, key := range topic.RoutingKeys {
		require.NoError(t, ch.QueueBind(queue, key, topic.Name, false, nil))
	}

	producer := newProducer(t, url, topic)
	// In Java, the hash codes are 97, 98, 99 and Integer.MIN_VALUE.
	for key, want := range map[string]string{"a": "order.1", "b": "order.2", "c": "order.0", "polygenelubricants": "order.2"} {
		require.NoError(t, producer.Send(bounded(t), ordered.Message{Key: key}))
		got, ok, err := ch.Get(queue, true)
		require.NoError(t, err)
		require.True(t, ok)
		assert.Equal(t, want, got.RoutingKey, key)
	}
}

package main

import (
	"context"
	"fmt"
	neturl "net/url"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/orderedmq/orderedmq/conformance/brokers"
	"github.com/orderedmq/orderedmq/ordered"
)

// deadLetterAll leaves n events in the dead-letter topic, and their consumer running.
func deadLetterAll(s *shell, n int) (_ *ordered.Consumer, stop func()) {
	consumer, stop := s.consume(ordered.ConsumerConfig{MaxAttempts: 1, DeadLetter: ordered.Topic{Partitions: 2}},
		ordered.HandlerFunc(func(context.Context, *ordered.Delivery) error { return errDeclined }))
	s.ok(events(n), "produce TOPIC")
	s.await("dead letters", func() bool { return consumer.Stats().DeadLettered == uint64(n) })
	return consumer, stop
}

func TestDeadLettersAreListedAndRedrivenInKeyOrder(t *testing.T) {
	onEveryBroker(t, func(s *shell) {
		_, stop := deadLetterAll(s, 50)
		stop()

		want, listed, redriven := map[string][]string{}, map[string][]string{}, map[string][]string{}
		for i := range 50 {
			key := fmt.Sprint("k", i%10)
			want[key] = append(want[key], fmt.Sprintf(`{"n":%d}`, i))
		}
		for _, l := range decodeLines[deadLine](s, s.ok("", "dead list TOPIC --group GROUP --json")) {
			listed[l.Key] = append(listed[l.Key], *l.Body)
			assert.Equal(s, errDeclined.Error(), l.Error)
		}
		assert.Equal(s, want, listed)

		assert.JSONEq(s, `{"redriven":50}`, s.ok("", "dead redrive TOPIC --group GROUP --json"))
		var mu sync.Mutex
		consumer, stop := s.consume(ordered.ConsumerConfig{}, ordered.HandlerFunc(func(_ context.Context, d *ordered.Delivery) error {
			mu.Lock()
			defer mu.Unlock()
			redriven[d.Key] = append(redriven[d.Key], string(d.Body))
			return nil
		}))
		assert.Equal(s, outcome{stderr: "0 dead letters\n"}, s.run("", "dead list TOPIC --group GROUP"))
		s.await("the redriven messages", func() bool { return consumer.Stats().Applied >= 50 })
		stop()
		assert.Equal(s, want, redriven)
	})
}

func TestDeadLettersBeyondRabbitMQsPrefetch(t *testing.T) {
	t.Parallel()
	s := newShell(t, brokers.URL(t, brokers.RabbitMQ))
	url, err := neturl.Parse(s.url)
	require.NoError(t, err)
	url.RawQuery = strings.TrimPrefix(url.RawQuery+"&prefetch=16", "&")
	_, stop := deadLetterAll(s, 100)
	stop()

	s.url = url.String()
	o := s.run("", "dead list TOPIC --group GROUP --json")
	assert.Equal(t, exitFailure, o.code)
	assert.Contains(t, o.stderr, "the list is incomplete")
	assert.Equal(t, 2*16, strings.Count(o.stdout, "\n"))
	assert.JSONEq(t, `{"redriven":100}`, s.ok("", "dead redrive TOPIC --group GROUP --json"))
}

func TestRedriveEndsThoughItsLettersDieAgain(t *testing.T) {
	const n = 3 * scanRecords
	s := newShell(t, "mem://")
	consumer, _ := deadLetterAll(s, n)
	assert.JSONEq(t, `{"redriven":0}`, s.ok("", "dead redrive TOPIC --group other --json"))
	require.JSONEq(t, fmt.Sprintf(`{"redriven":%d}`, n), s.ok("", "dead redrive TOPIC --group GROUP --json"))
	s.await("dead letters", func() bool { return consumer.Stats().DeadLettered == 2*n })
	assert.Equal(t, n, strings.Count(s.ok("", "dead list TOPIC --group GROUP"), `"card \x1b[2Jdeclined"`))
}

func TestRedriveKeepsEachKeyInItsPartition(t *testing.T) {
	s := newShell(t, "mem://")
	consumer, stop := s.consume(ordered.ConsumerConfig{MaxAttempts: 1},
		ordered.HandlerFunc(func(context.Context, *ordered.Delivery) error { return errDeclined }))
	producer, err := s.client.Producer(t.Context(),
		ordered.Topic{Name: s.topic, Partitions: 2, Partitioner: ordered.Numeric}, ordered.ProducerConfig{})
	require.NoError(t, err)
	want, got := map[string]int{}, map[string]int{}
	for i := range 20 {
		want[decimal(i)] = i % 2
		require.NoError(t, producer.Send(t.Context(), ordered.Message{Key: decimal(i)}))
	}
	s.await("dead letters", func() bool { return consumer.Stats().DeadLettered == 20 })
	stop()

	s.ok("", "dead redrive TOPIC --group GROUP")
	for _, l := range decodeLines[line[*string]](s, s.ok("", "consume TOPIC --group GROUP --count 20")) {
		got[l.Key] = *l.Partition
	}
	assert.Equal(t, want, got)
}

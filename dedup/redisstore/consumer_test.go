package redisstore_test

import (
	"context"
	"crypto/rand"
	"fmt"
	"log/slog"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	_ "github.com/orderedmq/orderedmq/backend/mem"
	"github.com/orderedmq/orderedmq/dedup"
	"github.com/orderedmq/orderedmq/dedup/redisstore"
	"github.com/orderedmq/orderedmq/ordered"
)

// pipeline is a topic in memory whose messages are numbered by key, and whose
// effect is a list of those numbers.
type pipeline struct {
	*fixture
	broker *ordered.Client
	topic  ordered.Topic
}

func newPipeline(f *fixture, params string) *pipeline {
	broker, err := ordered.OpenConfig(f.Context(), ordered.Config{URL: "mem://" + rand.Text() + params, Logger: slog.New(slog.DiscardHandler)})
	require.NoError(f, err)
	f.Cleanup(func() { assert.NoError(f, broker.Close(context.Background())) })
	return &pipeline{f, broker, ordered.Topic{Name: "orders", Partitions: 1, Groups: []string{"billing"}}}
}

func (p *pipeline) send(from, to int, keys ...string) {
	producer, err := p.broker.Producer(p.Context(), p.topic, ordered.ProducerConfig{})
	require.NoError(p, err)
	for n := from; n <= to; n++ {
		for _, key := range keys {
			require.NoError(p, producer.Send(p.Context(), ordered.Message{Key: key, ID: strconv.Itoa(n)}))
		}
	}
	require.NoError(p, producer.Close(p.Context()))
}

// consume runs a consumer with the usual effect, which before can prevent.
func (p *pipeline) consume(config ordered.ConsumerConfig, before func(*ordered.Delivery) error) (_ *ordered.Consumer, stop func() error) {
	return p.run(config, func(ctx context.Context, tx *redisstore.Tx, d *ordered.Delivery) error {
		if err := before(d); err != nil {
			return err
		}
		n, err := tx.Read().LLen(ctx, redisstore.Key(d.Key, "log")).Result()
		tx.Queue("RPUSH", redisstore.Key(d.Key, "log"), fmt.Sprint(d.ID, "=", n+1))
		return err
	})
}

func (p *pipeline) run(config ordered.ConsumerConfig, effect func(context.Context, *redisstore.Tx, *ordered.Delivery) error,
) (_ *ordered.Consumer, stop func() error) {
	config.Group = "billing"
	consumer, err := p.broker.Consumer(p.Context(), p.topic, config)
	require.NoError(p, err)
	ctx, cancel := context.WithCancel(p.Context())
	result := make(chan error, 1)
	go func() { result <- consumer.Consume(ctx, dedup.Once(p.store, effect)) }()
	stop = sync.OnceValue(func() error {
		cancel()
		return <-result
	})
	p.Cleanup(func() { _ = stop() })
	return consumer, stop
}

// await waits for each key's nth effect, and checks that it has only those.
func (p *pipeline) await(n int, keys ...string) {
	p.Helper()
	var want []string
	for i := range n {
		want = append(want, fmt.Sprint(i+1, "=", i+1))
	}
	for _, key := range keys {
		log := redisstore.Key(key, "log")
		require.Eventually(p, func() bool { return p.client.LLen(p.Context(), log).Val() >= int64(n) }, patience, poll)
		require.Equal(p, want, p.client.LRange(p.Context(), log, 0, -1).Val())
	}
}

func (p *pipeline) awaitDrained() {
	p.Helper()
	require.Eventually(p, func() bool {
		drained, err := p.broker.Drained(p.Context(), p.topic, "billing")
		return drained && err == nil
	}, patience, poll)
}

func TestOutagePausesHandlingAndLosesNothing(t *testing.T) {
	t.Parallel()
	f, server := private(t, redisstore.Config{}, map[string]string{"appendfsync": "always"})
	p, keys := newPipeline(f, ""), []string{"a", "b", "c", "d", "e", "f", "g", "h"}
	var down atomic.Bool
	var calls, callsBefore, tripsWhileDown atomic.Int64
	f.client.AddHook(beforeTrip(func([]redis.Cmder) error {
		if down.Load() {
			tripsWhileDown.Add(1)
		}
		return nil
	}))
	p.send(1, 50, keys...)
	p.send(1, 50, keys...)
	// If the outage counted as an attempt, messages would be dead-lettered.
	_, stop := p.consume(ordered.ConsumerConfig{MaxAttempts: 1}, func(*ordered.Delivery) error {
		if calls.Add(1) == 150 {
			assert.NoError(t, server.Kill())
			callsBefore.Store(calls.Load())
			down.Store(true)
		}
		return nil
	})
	require.Eventually(t, func() bool { return tripsWhileDown.Load() > 12 }, patience, poll)
	assert.LessOrEqual(t, calls.Load(), callsBefore.Load()+int64(len(keys)), "handlers ran without the store")

	require.NoError(t, server.Restart(t.Context()))
	p.awaitDrained()
	require.NoError(t, stop())
	p.await(50, keys...)
}

func TestRedeliveryLongAfterTheRetentionRepeatsNothing(t *testing.T) {
	t.Parallel()
	const retention = 100 * time.Millisecond
	f, _ := private(t, redisstore.Config{Retention: retention}, nil)
	// This broker stores one offset, so all after a stuck message comes again.
	p := newPipeline(f, "?commit=offset")
	p.send(1, 1, "stuck")
	p.send(1, 20, "a", "b")
	config := ordered.ConsumerConfig{Parking: ordered.ParkingOff, DrainTimeout: retention}
	var healed atomic.Bool
	handle := func(d *ordered.Delivery) error {
		if d.Key == "stuck" && !healed.Load() {
			return assert.AnError
		}
		return nil
	}
	_, stop := p.consume(config, handle)
	p.await(20, "a", "b")
	time.Sleep(5 * retention)
	require.ErrorIs(t, stop(), ordered.ErrDrainIncomplete)
	time.Sleep(5 * retention)

	healed.Store(true)
	consumer, stop := p.consume(config, handle)
	p.awaitDrained()
	assert.EqualValues(t, 40, consumer.Stats().Duplicates)
	require.Eventually(t, func() bool { return len(f.own())+f.journaled() == 0 }, patience, poll, "markers stayed")
	require.NoError(t, stop())
	p.await(20, "a", "b")
	p.await(1, "stuck")
}

func TestParkedKeySurvivesAKilledServer(t *testing.T) {
	t.Parallel()
	f, server := private(t, redisstore.Config{}, map[string]string{"appendfsync": "always"})
	p := newPipeline(f, "")
	p.send(1, 100, "stuck", "a")
	_, stop := p.consume(ordered.ConsumerConfig{}, func(d *ordered.Delivery) error {
		if d.Key == "stuck" {
			return assert.AnError
		}
		return nil
	})
	p.awaitDrained()
	require.NoError(t, stop())
	require.NoError(t, server.Kill())
	require.NoError(t, server.Restart(t.Context()))

	p.consume(ordered.ConsumerConfig{}, func(*ordered.Delivery) error { return nil })
	p.await(100, "stuck", "a")
}

func TestPartialMessageHoldsItsKeyUntilItIsSkipped(t *testing.T) {
	t.Parallel()
	p := newPipeline(shared(t), "")
	require.NoError(t, p.client.Set(t.Context(), p.name("list"), "of the wrong type", 0).Err())
	p.send(1, 2, p.key)
	consumer, _ := p.run(ordered.ConsumerConfig{}, func(_ context.Context, tx *redisstore.Tx, d *ordered.Delivery) error {
		tx.Queue("APPEND", p.name("ids"), d.ID)
		tx.Queue("RPUSH", p.name("list"), d.ID)
		return nil
	})
	require.Eventually(t, func() bool { return strings.Contains(fmt.Sprint(consumer.Stuck()), "(RPUSH): WRONGTYPE") }, patience, poll)
	assert.Equal(t, "1", p.get("ids"))

	require.NoError(t, p.client.Del(t.Context(), p.name("list")).Err())
	require.NoError(t, consumer.Skip(t.Context(), p.key, "1"))
	require.Eventually(t, func() bool { return p.get("ids") != "1" }, patience, poll)
	assert.Equal(t, "12", p.get("ids"))
}

package main

import (
	"context"
	"errors"
	"net/url"
	"time"

	_ "github.com/orderedmq/orderedmq/backend/all"
	"github.com/orderedmq/orderedmq/internal/netfault"
	"github.com/orderedmq/orderedmq/ordered"
)

func (j *job) topic() ordered.Topic {
	return ordered.Topic{Name: j.Topic, Partitions: j.Partitions, Groups: []string{j.Group}}
}

func (j *job) open(ctx context.Context) (*ordered.Client, error) {
	cfg := ordered.Config{URL: j.URL}
	if j.Pack {
		u, err := url.Parse(j.URL)
		if err != nil {
			return nil, errors.New("the broker's URL is not valid")
		}
		query := u.Query()
		query.Set("pack", "true")
		u.RawQuery = query.Encode()
		cfg.URL = u.String()
	}
	if j.Lag > 0 {
		network := new(netfault.Network)
		network.Delay(j.Lag, func() {})
		cfg.Dialer = network.Dial
	}
	return ordered.OpenConfig(ctx, cfg)
}

func (j *job) message(key uint32, body []byte) ordered.Message {
	m := ordered.Message{Key: keyName(key), Body: body}
	if j.Numbered {
		m.Seq = uint64(stampOf(body).seq)
	}
	return m
}

// openProducer returns a producer that ends with the process.
func (j *job) openProducer(ctx context.Context) (*ordered.Producer, error) {
	client, err := j.open(ctx)
	if err != nil {
		return nil, err
	}
	return client.Producer(ctx, j.topic(), ordered.ProducerConfig{})
}

func ourSend(ctx context.Context, j *job) (sender, error) {
	p, err := j.openProducer(ctx)
	return sender{send: func(ctx context.Context, key uint32, body []byte) error {
		return p.Send(ctx, j.message(key, body))
	}}, err
}

func ourSendAsync(ctx context.Context, j *job) (sender, error) {
	p, err := j.openProducer(ctx)
	return j.asyncSender(p), err
}

func (j *job) asyncSender(p *ordered.Producer) sender {
	return sender{flush: p.Flush, send: func(ctx context.Context, key uint32, body []byte) error {
		return p.SendAsync(ctx, j.message(key, body))
	}}
}

// consume runs a consumer until the tally has finished and then has returned,
// and shuts it down in full.
func (j *job) consume(ctx context.Context, h ordered.Handler, then func(*ordered.Consumer) error) error {
	opened := time.Now()
	client, err := j.open(ctx)
	if err != nil {
		return err
	}
	cfg := ordered.ConsumerConfig{Group: j.Group, Concurrency: j.Concurrency, Sequenced: j.Numbered}
	consumer, err := client.Consumer(ctx, j.topic(), cfg)
	if err != nil {
		return errors.Join(err, client.Close(ctx))
	}
	running, stop := context.WithCancel(ctx)
	defer stop()
	stopped := make(chan struct{})
	go func() {
		defer close(stopped)
		j.tally.fail(consumer.Consume(running, h))
	}()
	if err = j.tally.wait(ctx); err == nil {
		j.sample.StartMillis = millis(j.tally.first.time.Sub(opened))
		if then != nil {
			err = then(consumer)
		}
	}
	stopping := time.Now()
	stop()
	<-stopped
	err = errors.Join(err, j.tally.failure(), client.Close(ctx))
	j.sample.StopMillis = millis(time.Since(stopping))
	return err
}

func (j *job) handler() ordered.Handler {
	return ordered.HandlerFunc(func(_ context.Context, d *ordered.Delivery) error {
		j.tally.handle(d.Body)
		return nil
	})
}

func ourConsumer(ctx context.Context, j *job) error { return j.consume(ctx, j.handler(), nil) }

func ourBatchConsumer(ctx context.Context, j *job) error {
	return j.consume(ctx, ordered.Batch(100, func(_ context.Context, ds []*ordered.Delivery) error {
		for i, d := range ds {
			s := stampOf(d.Body)
			j.tally.enter(s)
			if i == 0 {
				time.Sleep(j.Delay)
			}
			j.tally.leave(s)
		}
		return nil
	}), nil)
}

func ourIdleConsumer(ctx context.Context, j *job) error {
	return j.consume(ctx, j.handler(), func(*ordered.Consumer) error {
		// A span that follows the size keeps a small run short.
		span := time.Duration(j.Messages) * time.Millisecond
		time.Sleep(span / 4) // for the last commits
		from := now()
		time.Sleep(span)
		to := now()
		j.sample.IdlePercent = 100 * (to.cpu - from.cpu).Seconds() / to.time.Sub(from.time).Seconds()
		return nil
	})
}

package main

import (
	"context"
	"errors"
	"fmt"
	"strings"

	amqp "github.com/rabbitmq/amqp091-go"
	"golang.org/x/sync/errgroup"
)

func dialAMQP(url string) (*amqp.Connection, error) {
	address, _, _ := strings.Cut(url, "?") // The parameters are our driver's.
	return amqp.Dial(address)
}

// amqpChannels opens a channel for each partition.
func amqpChannels(j *job, setUp func(*amqp.Channel) error) ([]*amqp.Channel, error) {
	conn, err := dialAMQP(j.URL)
	if err != nil {
		return nil, err
	}
	channels := make([]*amqp.Channel, j.Partitions)
	for p := range channels {
		if channels[p], err = conn.Channel(); err != nil {
			return nil, err
		}
		if err := setUp(channels[p]); err != nil {
			return nil, err
		}
	}
	return channels, nil
}

// amqpConsume reads each queue on its own goroutine. An ackEvery above 1 uses
// multiple-acks, which suit only the inline dispatcher.
func amqpConsume(prefetch int, ackEvery uint64) source {
	return func(ctx context.Context, j *job, emit func(delivery)) error {
		channels, err := amqpChannels(j, func(ch *amqp.Channel) error { return ch.Qos(prefetch, 0, false) })
		if err != nil {
			return err
		}
		readers, ctx := errgroup.WithContext(ctx)
		for p, ch := range channels {
			readers.Go(func() error {
				queue, err := ch.ConsumeWithContext(ctx, fmt.Sprintf("%s.%s.%d", j.Topic, j.Group, p), "", false, false, false, false, nil)
				if err != nil {
					return err
				}
				for m := range queue {
					d := delivery{partition: p, body: m.Body}
					if tag := m.DeliveryTag; tag%ackEvery == 0 {
						d.ack = func() error { return ch.Ack(tag, ackEvery > 1) }
					}
					emit(d)
				}
				return errors.New("the broker ended the subscription")
			})
		}
		return readers.Wait()
	}
}

type amqpPublisher struct {
	topic    string
	channels []*amqp.Channel
	routes   []string
}

func newAMQPPublisher(j *job) (p amqpPublisher, err error) {
	p.topic = j.Topic
	for partition := range j.Partitions {
		p.routes = append(p.routes, fmt.Sprintf("%d-of-%d", partition, j.Partitions))
	}
	p.channels, err = amqpChannels(j, func(ch *amqp.Channel) error { return ch.Confirm(false) })
	return p, err
}

func (p amqpPublisher) publish(key uint32, body []byte) (*amqp.DeferredConfirmation, error) {
	partition := int(key) % len(p.channels)
	return p.channels[partition].PublishWithDeferredConfirm(p.topic, p.routes[partition], false, false,
		amqp.Publishing{DeliveryMode: amqp.Persistent, Headers: amqp.Table{"ordmq-key": keyName(key)}, Body: body})
}

func confirmed(ctx context.Context, c *amqp.DeferredConfirmation) error {
	acked, err := c.WaitContext(ctx)
	if err == nil && !acked {
		return errors.New("the broker refused a message")
	}
	return err
}

func amqpConfirmEach(_ context.Context, j *job) (sender, error) {
	p, err := newAMQPPublisher(j)
	return sender{send: func(ctx context.Context, key uint32, body []byte) error {
		c, err := p.publish(key, body)
		if err != nil {
			return err
		}
		return confirmed(ctx, c)
	}}, err
}

// amqpPipeline keeps 256 messages a queue unconfirmed. It is for one sender.
func amqpPipeline(_ context.Context, j *job) (sender, error) {
	p, err := newAMQPPublisher(j)
	var pending []*amqp.DeferredConfirmation
	shrink := func(ctx context.Context, to int) error {
		for ; len(pending) > to; pending = pending[1:] {
			if err := confirmed(ctx, pending[0]); err != nil {
				return err
			}
		}
		return nil
	}
	return sender{
		flush: func(ctx context.Context) error { return shrink(ctx, 0) },
		send: func(ctx context.Context, key uint32, body []byte) error {
			c, err := p.publish(key, body)
			if err != nil {
				return err
			}
			pending = append(pending, c)
			return shrink(ctx, 256*j.Partitions)
		},
	}, err
}

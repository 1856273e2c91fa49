package main

import (
	"context"
	"time"

	kafkago "github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/orderedmq/orderedmq/backend"
)

// hosts returns the addresses in the job's URL.
func (j *job) hosts(defaultPort string) ([]string, error) {
	target, err := backend.ParseURL(j.URL)
	if err != nil {
		return nil, err
	}
	return target.Addresses(defaultPort)
}

func franzClient(j *job, options ...kgo.Opt) (*kgo.Client, error) {
	hosts, err := j.hosts("9092")
	if err != nil {
		return nil, err
	}
	return kgo.NewClient(append(options, kgo.SeedBrokers(hosts...))...)
}

func franzPoll(ctx context.Context, j *job, emit func(delivery)) error {
	client, err := franzClient(j, kgo.ConsumerGroup(j.Group), kgo.ConsumeTopics(j.Topic))
	if err != nil {
		return err
	}
	for {
		fetches := client.PollFetches(ctx)
		if err := fetches.Err(); err != nil {
			return err
		}
		fetches.EachRecord(func(r *kgo.Record) { emit(delivery{partition: int(r.Partition), body: r.Value}) })
	}
}

func franzProduce(_ context.Context, j *job) (sender, error) {
	client, err := franzClient(j, kgo.DefaultProduceTopic(j.Topic), kgo.ProducerLinger(0), kgo.ProducerBatchCompression(kgo.NoCompression()))
	return sender{send: func(ctx context.Context, key uint32, body []byte) error {
		return client.ProduceSync(ctx, &kgo.Record{Key: []byte(keyName(key)), Value: body}).FirstErr()
	}}, err
}

func kafkaGoReader(ctx context.Context, j *job, emit func(delivery)) error {
	hosts, err := j.hosts("9092")
	if err != nil {
		return err
	}
	reader := kafkago.NewReader(kafkago.ReaderConfig{
		Brokers: hosts, GroupID: j.Group, Topic: j.Topic, QueueCapacity: 10_000, MaxBytes: 4 << 20, CommitInterval: time.Second,
	})
	for {
		// ReadMessage would queue a commit for every message.
		m, err := reader.FetchMessage(ctx)
		if err != nil {
			return err
		}
		emit(delivery{partition: m.Partition, body: m.Value})
		if m.Offset%1000 == 0 {
			if err := reader.CommitMessages(ctx, m); err != nil {
				return err
			}
		}
	}
}

// kafkaGoWriter is tuned for one sender, which a larger batch would keep waiting.
func kafkaGoWriter(_ context.Context, j *job) (sender, error) {
	hosts, err := j.hosts("9092")
	writer := &kafkago.Writer{
		Addr: kafkago.TCP(hosts...), Topic: j.Topic, Balancer: kafkago.Murmur2Balancer{}, BatchSize: 1, RequiredAcks: kafkago.RequireAll,
	}
	return sender{send: func(ctx context.Context, key uint32, body []byte) error {
		return writer.WriteMessages(ctx, kafkago.Message{Key: []byte(keyName(key)), Value: body})
	}}, err
}

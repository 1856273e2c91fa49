package main

import (
	"context"
	"fmt"

	"github.com/apache/rocketmq-client-go/v2/consumer"
	"github.com/apache/rocketmq-client-go/v2/primitive"
	"github.com/apache/rocketmq-client-go/v2/producer"
	"github.com/apache/rocketmq-client-go/v2/rlog"
	"golang.org/x/sync/errgroup"
)

// rocketPull is the most that the client asks for at once. The broker may send fewer.
const rocketPull = 1024

func rocketNameServers(j *job) (primitive.NamesrvAddr, error) {
	rlog.SetLogLevel("fatal")
	return j.hosts("9876")
}

// rocketOrderly is the client's own orderly listener.
func rocketOrderly(ctx context.Context, j *job, emit func(delivery)) error {
	nameServers, err := rocketNameServers(j)
	if err != nil {
		return err
	}
	client, err := consumer.NewPushConsumer(consumer.WithNameServer(nameServers), consumer.WithGroupName(j.Group),
		consumer.WithConsumerOrder(true), consumer.WithConsumeFromWhere(consumer.ConsumeFromFirstOffset),
		consumer.WithPullBatchSize(rocketPull), consumer.WithConsumeMessageBatchMaxSize(rocketPull))
	if err != nil {
		return err
	}
	err = client.Subscribe(j.Topic, consumer.MessageSelector{}, func(_ context.Context, ms ...*primitive.MessageExt) (consumer.ConsumeResult, error) {
		for _, m := range ms {
			emit(delivery{body: m.Body})
		}
		return consumer.ConsumeSuccess, nil
	})
	if err != nil {
		return err
	}
	if err := client.Start(); err != nil {
		return err
	}
	<-ctx.Done()
	return nil
}

// rocketPulls reads each queue on its own goroutine, without locks or commits.
func rocketPulls(ctx context.Context, j *job, emit func(delivery)) error {
	nameServers, err := rocketNameServers(j)
	if err != nil {
		return err
	}
	client, err := consumer.NewPullConsumer(consumer.WithNameServer(nameServers), consumer.WithGroupName(j.Group), consumer.WithInstance("pulls"))
	if err != nil {
		return err
	}
	if err := client.Assign(j.Topic, nil); err != nil {
		return err
	}
	if err := client.Start(); err != nil {
		return err
	}
	queues, err := client.GetTopicRouteInfo(j.Topic)
	if err != nil {
		return err
	}
	readers, ctx := errgroup.WithContext(ctx)
	for p, queue := range queues {
		readers.Go(func() error {
			for offset := int64(0); ctx.Err() == nil; {
				result, err := client.PullFrom(ctx, queue, offset, rocketPull)
				if err != nil {
					j.tally.fail(err) // The other pulls ignore ctx, and would hold it back.
					return err
				}
				for _, m := range result.GetMessageExts() {
					emit(delivery{partition: p, body: m.Body})
				}
				offset = result.NextBeginOffset
			}
			return nil
		})
	}
	return readers.Wait()
}

func rocketSendSync(_ context.Context, j *job) (sender, error) {
	nameServers, err := rocketNameServers(j)
	if err != nil {
		return sender{}, err
	}
	client, err := producer.NewDefaultProducer(producer.WithNameServer(nameServers), producer.WithQueueSelector(producer.NewHashQueueSelector()))
	if err != nil {
		return sender{}, err
	}
	return sender{send: func(ctx context.Context, key uint32, body []byte) error {
		result, err := client.SendSync(ctx, primitive.NewMessage(j.Topic, body).WithShardingKey(keyName(key)))
		if err == nil && result.Status != primitive.SendOK {
			return fmt.Errorf("the broker answered with status %d", result.Status)
		}
		return err
	}}, client.Start()
}

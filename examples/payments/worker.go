package main

import (
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"strconv"
	"sync"
	"sync/atomic"

	"github.com/orderedmq/orderedmq/ordered"
)

// crashed is the exit code of a worker that crashes on purpose.
const crashed = 3

// closing is the tag of the message that follows an account's last payment.
const closing = "closing"

var accounts = []string{"cash", "payroll", "rent", "savings", "taxes", "travel"}

type payment struct {
	Account string
	Cents   int64
}

// payments returns the same deposits and withdrawals in every process.
func payments() []payment {
	random := rand.New(rand.NewPCG(1, 2))
	all := make([]payment, 100*len(accounts))
	for i := range all {
		all[i] = payment{accounts[i%len(accounts)], random.Int64N(20_000) - 10_000}
	}
	return all
}

// work sends every payment, and books payments until it crashes or all are booked.
func work(ctx context.Context, o options) error {
	bank, err := openBank(ctx, o.store, o.run)
	if err != nil {
		return err
	}
	defer bank.Close()
	client, err := ordered.Open(ctx, o.url)
	if err != nil {
		return err
	}
	defer client.Close(ctx)
	if err := send(ctx, client, o); err != nil {
		return err
	}

	consumer, err := client.Consumer(ctx, o.topic(), ordered.ConsumerConfig{Group: o.topic().Groups[0]})
	if err != nil {
		return err
	}
	consuming, finish := context.WithCancel(ctx)
	defer finish()
	var booked, closed atomic.Int64
	var seen sync.Map // A handler may run twice for a message.
	return consumer.Consume(consuming, bank.handler(func(d *ordered.Delivery) {
		if d.Tag != closing {
			if booked.Add(1) == int64(o.crashAfter) {
				os.Exit(crashed) // after the write, and before its commit
			}
		} else if _, again := seen.LoadOrStore(d.Key, true); !again && closed.Add(1) == int64(len(accounts)) {
			finish()
		}
	}))
}

func send(ctx context.Context, client *ordered.Client, o options) error {
	producer, err := client.Producer(ctx, o.topic(), ordered.ProducerConfig{})
	if err != nil {
		return err
	}
	var msgs []ordered.Message
	for i, p := range payments() {
		// The id is what makes a resend the same payment.
		msgs = append(msgs, ordered.Message{Key: p.Account, ID: fmt.Sprint("payment-", i), Body: strconv.AppendInt(nil, p.Cents, 10)})
	}
	if o.crashAfter == 0 {
		for _, name := range accounts {
			msgs = append(msgs, ordered.Message{Key: name, Tag: closing})
		}
	}
	return producer.Send(ctx, msgs...)
}

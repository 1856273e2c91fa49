package scenario

import (
	"bytes"
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/orderedmq/orderedmq/conformance/internal/history"
	"github.com/orderedmq/orderedmq/conformance/internal/node"
	"github.com/orderedmq/orderedmq/ordered"
)

const noStoreNetwork = "the store is not behind a network"

func exactlyOnce(r *run) {
	r.plan(history.HandlerError, history.HandlerPanic)
	r.spec.Behaviour.Errors, r.spec.Behaviour.Panics = 0.05, 0.05
	r.openStore()
	r.useProcesses(realCrashes)
	r.begin()
	r.join(2)

	// A store that folds case or spaces would merge these.
	for _, key := range []string{"twin", "Twin", "twin "} {
		for _, id := range []string{"id", "ID", "id ", "íd"} {
			r.send(r.main, ordered.Message{Key: key, ID: id, Body: payload})
		}
	}
	r.streamTwice()
	for range 5 * r.Sizes.Rounds {
		if r.store.Commit == "" {
			r.omit("connections cut at commit", noStoreNetwork)
			break
		}
		r.awaitFault(history.CommitCut, func() { r.victim().Do(node.CutCommit) })
	}
	r.crashes()
}

// streamTwice sends each message again, behind some of its successors.
func (r *run) streamTwice() {
	r.flow(func(dice *rand.Rand) {
		msgs := r.batch(dice, burst/2, someKeys[:24])
		r.pipeline(r.main, msgs)
		r.inject(history.Resend, r.main.name)
		r.pipeline(r.main, msgs)
	})
}

func storeOutage(r *run) {
	r.openStore()
	if r.store.Commit == "" {
		r.skipIf(noStoreNetwork)
	}
	// A store's client may complain on the standard error of its process.
	r.processes = r.noProcesses == "" && !r.store.Local
	// An outage is not the messages' fault, so it must not use up their attempts.
	r.spec.Behaviour.Errors = 0
	r.begin()
	r.watchDeadLetters(2)
	r.join(2)
	r.stream(r.main)
	for range r.Sizes.Rounds {
		r.victim()
		r.awaitFault(history.StoreOutage, func() { r.tellAll(node.StoreDown) })
		r.pause(2 * time.Second)
		r.tellAll(node.Heal)
		r.catchUp()
	}
	if n := r.deadLetters(); n > 0 {
		r.must("store outage", fmt.Errorf("%d messages were given up because the store was down", n))
	}
}

func deadLetters(r *run) {
	r.plan(history.HandlerError)
	r.spec.Behaviour.Errors, r.spec.Behaviour.Dooms = 0, 0.1
	r.openStore()
	r.useProcesses(realCrashes)
	r.begin()
	r.watchDeadLetters(2)
	r.join(2)
	r.streamTwice()
	r.await("a dead letter", func() bool { return r.deadLetters() > 0 })
	r.crashes()
}

// watchDeadLetters makes consumers give messages up, and records those.
func (r *run) watchDeadLetters(maxAttempts int) {
	r.spec.MaxAttempts, r.spec.DeadLetter = maxAttempts, r.name+"_dead"
	topic := r.declare(r.client, node.DeadLetters(&r.spec).Topic())
	consumer, err := r.client.Consumer(r.ctx, topic, ordered.ConsumerConfig{Group: topic.Groups[0]})
	r.must("read the dead letters", err)
	var wg sync.WaitGroup
	wg.Go(func() {
		r.must("read the dead letters", consumer.Consume(r.ctx, ordered.HandlerFunc(func(_ context.Context, d *ordered.Delivery) error {
			letter, err := ordered.ParseDeadLetter(d.Message)
			if err != nil {
				r.fail(err)
				return err
			}
			m := &letter.Message
			r.record(history.Event{Kind: history.Dead, Node: "dead letters", Key: m.Key, ID: m.ID, Sum: node.Sum(m)})
			return nil
		})))
	})
	r.cleanups = append(r.cleanups, func(context.Context) error { wg.Wait(); return nil })
}

func parking(r *run) {
	const failing, chunk = "failing", 1000
	r.plan(history.Poison)
	r.spec.Parking, r.spec.Window, r.spec.WindowBytes = true, 256, 2<<20
	r.spec.Behaviour.Poison, r.spec.Behaviour.Delay, r.spec.Behaviour.Errors = failing, 0, 0
	r.openStore()
	r.useProcesses(realCrashes + ", and the heap")
	r.begin()
	r.join(2)
	r.stream(r.main)

	body := bytes.Repeat(payload, 8)
	for sent := 0; sent < r.Sizes.Parked; sent += chunk {
		msgs := r.each(slices.Repeat([]string{failing}, min(chunk, r.Sizes.Parked-sent)))
		for i := range msgs {
			msgs[i].Body = body
		}
		r.send(r.main, msgs...)
	}
	r.crashes()
	r.quiesce()
	// Some of these are behind all of the failing key's messages.
	r.send(r.main, r.each(someKeys)...)
	r.deadline(failing)
	if r.processes {
		r.measure()
	}

	r.leave(r.consumers...)
	r.spec.Behaviour.Poison = ""
	r.join(2)
}

package scenario

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"time"

	"github.com/orderedmq/orderedmq/conformance/internal/history"
	"github.com/orderedmq/orderedmq/conformance/internal/node"
	"github.com/orderedmq/orderedmq/ordered"
)

const (
	keptTag     = "kept"
	filteredTag = "filtered"
)

// payload is the body of nearly all messages. Their ids repeat from key to key
// too, so whatever tells messages apart by less than key and id merges them.
var payload = []byte(`{"amount":100,"currency":"EUR","note":"every message says the same"}`)

type producer struct {
	*ordered.Producer
	name string
}

func (r *run) producerOn(client *ordered.Client, t ordered.Topic) *producer {
	p, err := client.Producer(r.ctx, t, ordered.ProducerConfig{})
	r.must("open a producer", err)
	r.cleanup("close a producer", p.Close)
	r.producers++
	return &producer{p, fmt.Sprintf("producer-%d", r.producers)}
}

// next returns a key's next message.
func (r *run) next(key string) ordered.Message {
	r.numbersMu.Lock()
	r.numbers[key]++
	n := r.numbers[key]
	r.numbersMu.Unlock()
	m := ordered.Message{Key: key, ID: "m" + strconv.FormatUint(n, 10), Tag: keptTag, Body: payload}
	if r.spec.Sequenced {
		m.Seq = n
	}
	return m
}

// batch returns n messages of keys picked at random.
func (r *run) batch(dice *rand.Rand, n int, keys []string) []ordered.Message {
	msgs := make([]ordered.Message, n)
	for i := range msgs {
		msgs[i] = r.next(keys[dice.IntN(len(keys))])
	}
	return msgs
}

// each returns a message for each key.
func (r *run) each(keys []string) []ordered.Message {
	msgs := make([]ordered.Message, len(keys))
	for i, key := range keys {
		msgs[i] = r.next(key)
	}
	return msgs
}

func keys(n int) []string {
	names := make([]string, n)
	for i := range names {
		names[i] = "key-" + strconv.Itoa(i)
	}
	return names
}

// someKeys are enough to reach every partition.
var someKeys = keys(48)

// announce records that a send begins.
func (r *run) announce(sender string, msgs []ordered.Message) {
	for i := range msgs {
		m, kind := &msgs[i], history.Send
		if m.Tag == filteredTag {
			kind = history.SendFiltered
		}
		r.record(history.Event{Kind: kind, Node: sender, Key: m.Key, ID: m.ID, Seq: m.Seq, Sum: node.Sum(m)})
	}
}

// conclude records how a send ended.
func (r *run) conclude(sender string, msgs []ordered.Message, err error) {
	var failed []ordered.Message
	if partial, ok := errors.AsType[*ordered.SendError](err); ok {
		failed = partial.Messages
	} else if err != nil {
		failed = msgs
	}
	for _, m := range msgs {
		e := history.Event{Kind: history.Acked, Node: sender, Key: m.Key, ID: m.ID}
		if slices.ContainsFunc(failed, func(f ordered.Message) bool { return f.Key == m.Key && f.ID == m.ID }) {
			e.Kind, e.Note = history.Unknown, err.Error()
			if errors.Is(err, ordered.ErrNotSent) {
				e.Kind = history.Refused
			}
		}
		r.record(e)
	}
}

// try sends messages that may well be refused.
func (r *run) try(timeout time.Duration, p *producer, msgs ...ordered.Message) error {
	r.announce(p.name, msgs)
	ctx, cancel := context.WithTimeout(r.ctx, timeout)
	defer cancel()
	err := p.Send(ctx, msgs...)
	r.conclude(p.name, msgs, err)
	return err
}

// send sends messages that the broker has no reason to refuse.
func (r *run) send(p *producer, msgs ...ordered.Message) {
	r.must("send", r.try(2*r.Patience, p, msgs...))
}

// pipeline is like send, but makes a call for each message and waits only once.
func (r *run) pipeline(p *producer, msgs []ordered.Message) {
	ctx, cancel := context.WithTimeout(r.ctx, 2*r.Patience)
	defer cancel()
	r.announce(p.name, msgs)
	for _, m := range msgs {
		r.must("send", p.SendAsync(ctx, m))
	}
	r.must("flush", p.Flush(ctx))
	r.conclude(p.name, msgs, nil)
}

// flow calls send ten times a second until the run finishes.
func (r *run) flow(send func(dice *rand.Rand)) {
	dice := rand.New(rand.NewPCG(r.dice.Uint64(), 0))
	r.traffic.Go(func() {
		for {
			send(dice)
			select {
			case <-time.After(100 * time.Millisecond):
			case <-r.quiet:
				return
			case <-r.ctx.Done():
				return
			}
		}
	})
}

// quiesce ends the flows.
func (r *run) quiesce() {
	r.endTraffic()
	r.traffic.Wait()
}

// burst is how many messages a flow sends at a time.
const burst = 20

// stream keeps a light load on the consumers, for faults to strike.
func (r *run) stream(p *producer) {
	r.flow(func(dice *rand.Rand) { r.pipeline(p, r.batch(dice, burst, someKeys)) })
}

package ordered

import (
	"context"
	"errors"
	"flag"
	"maps"
	"slices"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/orderedmq/orderedmq/backend"
)

// checkSeeded runs a property with a fixed seed, unless -rapid.seed gives one.
func checkSeeded(t *testing.T, property func(*rapid.T)) {
	t.Helper()
	if seed := flag.Lookup("rapid.seed"); seed.Value.String() == seed.DefValue {
		require.NoError(t, seed.Value.Set("1"))
	}
	rapid.Check(t, property)
}

func pick[K int | string, V any](t *rapid.T, label string, from map[K]V) K {
	if len(from) == 0 {
		t.Skip("no " + label)
	}
	return rapid.SampledFrom(slices.Sorted(maps.Keys(from))).Draw(t, label)
}

// sendModel plays the producer and an unreliable broker around a sendQueue.
type sendModel struct {
	q       sendQueue
	calls   map[int]*sendCall
	sent    []*outgoing // by id
	poison  map[string]bool
	ready   map[int]bool
	resting map[int]bool
	flying  map[int]backend.Batch
	again   map[int][]string // ids that a partition must send next
	stored  map[string]bool
	last    map[string]int // id of each key's last message to be stored anew
}

func newSendModel(t *rapid.T) *sendModel {
	m := &sendModel{
		calls: map[int]*sendCall{}, poison: map[string]bool{}, ready: map[int]bool{}, resting: map[int]bool{},
		flying: map[int]backend.Batch{}, again: map[int][]string{}, stored: map[string]bool{}, last: map[string]int{},
	}
	m.q = sendQueue{
		limits: backend.Limits{
			Messages: rapid.IntRange(1, 6).Draw(t, "batch"), Bytes: 30, Atomic: rapid.Bool().Draw(t, "atomic"),
		},
		capacity: rapid.IntRange(1, 12).Draw(t, "buffer"), maxBytes: 80,
		partitions: make([]outbound, 2), paused: map[string]error{}, keys: map[string]struct{}{},
		ready: func(p int) {
			_, flying := m.flying[p]
			require.False(t, m.ready[p] || flying || m.resting[p], "a partition has one batch at a time")
			m.ready[p] = true
		},
		finished: func(o *outgoing) { require.NotEqual(t, done, o.stage, "a message finishes once") },
	}
	return m
}

func (m *sendModel) send(t *rapid.T) {
	call := &sendCall{async: rapid.Bool().Draw(t, "async"), msgs: make([]outgoing, rapid.IntRange(1, 4).Draw(t, "n"))}
	paused := false
	for i := range call.msgs {
		key := rapid.IntRange(0, 3).Draw(t, "key")
		o := &call.msgs[i]
		o.msg = Message{Key: strconv.Itoa(key), ID: strconv.Itoa(len(m.sent) + i)}
		o.partition, o.size = key%2, rapid.IntRange(1, 20).Draw(t, "size")
		m.poison[o.msg.ID] = rapid.IntRange(0, 9).Draw(t, "poison") == 9
		paused = paused || m.q.paused[o.msg.Key] != nil
	}
	require.Equal(t, paused, m.q.add(call) != nil)
	if !paused {
		m.calls[len(m.sent)] = call
		for i := range call.msgs {
			m.sent = append(m.sent, &call.msgs[i])
		}
	}
}

func (m *sendModel) take(t *rapid.T, p int) {
	delete(m.ready, p)
	b, bytes := m.q.take(p)
	if len(b.Messages) == 0 {
		return
	}
	var ids []string
	keys := map[string]bool{}
	for _, msg := range b.Messages {
		ids, keys[msg.Key] = append(ids, msg.ID), true
	}
	require.LessOrEqual(t, len(ids), m.q.limits.Messages)
	require.LessOrEqual(t, bytes, m.q.limits.Bytes)
	if !m.q.limits.Atomic {
		require.Len(t, keys, len(ids), "one message of a key at a time")
	} else if m.again[p] != nil {
		require.Equal(t, m.again[p], ids, "an unknown batch goes again unchanged")
	}
	m.flying[p] = b
}

// answer plays the broker. Fate is 0 for a good answer, 1 for a request that was
// not sent, 2 for a lost request and 3 for a lost answer.
func (m *sendModel) answer(t *rapid.T, p int, fate func() int) {
	b := m.flying[p]
	delete(m.flying, p)
	attempt := func(msgs []Message) error {
		f := fate()
		poisoned := slices.ContainsFunc(msgs, func(msg Message) bool { return m.poison[msg.ID] })
		if !poisoned && (f == 0 || f == 3) {
			for _, msg := range msgs {
				m.store(t, msg)
			}
		}
		if poisoned && f == 0 {
			return backend.ErrRefused
		}
		return []error{nil, backend.ErrNotSent, context.DeadlineExceeded, context.DeadlineExceeded}[f]
	}
	if m.q.limits.Atomic {
		if b.Err = attempt(b.Messages); !errors.Is(b.Err, backend.ErrNotSent) {
			m.again[p] = nil
		}
		if errors.Is(b.Err, context.DeadlineExceeded) {
			for _, msg := range b.Messages {
				m.again[p] = append(m.again[p], msg.ID)
			}
		}
	} else {
		for i := range b.Messages {
			b.Errs = append(b.Errs, attempt(b.Messages[i:i+1]))
		}
	}
	if m.q.settle(&b) {
		m.resting[p] = true
	}
}

func (m *sendModel) store(t *rapid.T, msg Message) {
	id, _ := strconv.Atoi(msg.ID)
	if m.stored[msg.ID] {
		return
	}
	require.GreaterOrEqual(t, id, m.last[msg.Key], "a key's messages are first stored in order")
	for _, earlier := range m.sent[:id] {
		if earlier.msg.Key == msg.Key {
			require.True(t, m.stored[earlier.msg.ID] || earlier.err != nil, "no message is overtaken")
		}
	}
	m.stored[msg.ID], m.last[msg.Key] = true, id
}

func (m *sendModel) check(t *rapid.T) {
	require.LessOrEqual(t, m.q.held, m.q.capacity)
	require.LessOrEqual(t, m.q.bytes, m.q.maxBytes)
	pending := 0
	for _, o := range m.sent {
		switch {
		case o.stage != done:
			pending++
		case o.err == nil:
			require.True(t, m.stored[o.msg.ID], "success means stored")
		case !o.unknown:
			require.False(t, m.stored[o.msg.ID], "not sent means not stored")
		}
		if o.stage == done && errors.Is(o.err, backend.ErrRefused) {
			require.True(t, slices.ContainsFunc(m.sent[:o.serial], func(e *outgoing) bool {
				return e.msg.Key == o.msg.Key && m.poison[e.msg.ID]
			}), "a refusal fails no other key")
		}
	}
	require.Equal(t, pending, m.q.pending)
}

func TestSendQueueProperties(t *testing.T) {
	checkSeeded(t, func(t *rapid.T) {
		m := newSendModel(t)
		rest := func(p int) {
			delete(m.resting, p)
			m.q.rested(p)
		}
		t.Repeat(map[string]func(*rapid.T){
			"":     m.check,
			"send": m.send,
			"take": func(t *rapid.T) { m.take(t, pick(t, "partition", m.ready)) },
			"answer": func(t *rapid.T) {
				m.answer(t, pick(t, "partition", m.flying), func() int { return rapid.IntRange(0, 3).Draw(t, "fate") })
			},
			"rest":   func(t *rapid.T) { rest(pick(t, "partition", m.resting)) },
			"cancel": func(t *rapid.T) { m.q.withdraw(m.calls[pick(t, "call", m.calls)], context.Canceled) },
			"resume": func(*rapid.T) { clear(m.q.paused) },
		})

		for len(m.ready)+len(m.flying)+len(m.resting) > 0 {
			for p := range m.q.partitions {
				if m.resting[p] {
					rest(p)
				}
				if m.ready[p] {
					m.take(t, p)
				}
				if _, flying := m.flying[p]; flying {
					m.answer(t, p, func() int { return 0 })
				}
			}
		}
		m.check(t)
		require.Zero(t, m.q.pending, "a healthy broker empties the queue")
		require.Zero(t, m.q.bytes)
		for _, call := range m.calls {
			require.Zero(t, call.awaited, "every call returns")
		}
	})
}

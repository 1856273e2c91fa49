package memstore

import (
	"bytes"
	"context"
	"maps"
	"slices"
	"sort"
	"strings"
	"time"

	"github.com/orderedmq/orderedmq/dedup/internal/rules"
	"github.com/orderedmq/orderedmq/ordered/ledger"
)

// queue holds a key's parked messages. It is never empty.
type queue struct {
	messages  []ledger.Parked // by Seq, then by arrival
	ids       map[string]bool
	bytes     int64
	partition int
	since     time.Time
	note      []byte
}

// Park implements [ledger.Parking].
func (s *Store) Park(_ context.Context, scope ledger.Scope, key string, ms []ledger.Parked) error {
	t := s.lock(scope)
	defer s.mu.Unlock()
	var used int64
	for name, other := range s.topics {
		if name.group == scope.Group {
			used += other.parked
		}
	}
	if used >= s.config.ParkedBytes {
		return ledger.ErrFull
	}
	q := t.queues[key]
	if q == nil {
		q = &queue{ids: map[string]bool{}, since: time.Now()}
	}
	q.partition = scope.Partition
	for _, m := range ms {
		if q.ids[m.ID] || t.plan(scope, ledger.Ref{Key: key, ID: m.ID, Seq: m.Seq}).Outcomes[0].State == ledger.Duplicate {
			continue
		}
		m.Data = bytes.Clone(m.Data)
		at := sort.Search(len(q.messages), func(i int) bool { return q.messages[i].Seq > m.Seq })
		q.messages, q.ids[m.ID] = slices.Insert(q.messages, at, m), true
		q.bytes += int64(len(m.Data))
		t.parked += int64(len(m.Data))
		t.queues[key] = q
	}
	return nil
}

// Peek implements [ledger.Parking].
func (s *Store) Peek(_ context.Context, scope ledger.Scope, key string, n, size int) ([]ledger.Parked, error) {
	t := s.lock(scope)
	defer s.mu.Unlock()
	q := t.queues[key]
	if q == nil {
		return nil, nil
	}
	n = rules.Head(min(n, len(q.messages)), size, t.counters[key], func(i int) (uint64, int) {
		return q.messages[i].Seq, len(q.messages[i].Data)
	})
	head := slices.Clone(q.messages[:n])
	for i := range head {
		head[i].Data = bytes.Clone(head[i].Data)
	}
	return head, nil
}

// Unpark implements [ledger.Parking].
func (s *Store) Unpark(_ context.Context, scope ledger.Scope, key string, ids []string) error {
	t := s.lock(scope)
	defer s.mu.Unlock()
	q := t.queues[key]
	if q == nil {
		return nil
	}
	for _, id := range ids {
		if !q.ids[id] {
			continue
		}
		at := slices.IndexFunc(q.messages, func(m ledger.Parked) bool { return m.ID == id })
		size := int64(len(q.messages[at].Data))
		// Closing the gap from the front makes removing the head cheap.
		copy(q.messages[1:], q.messages[:at])
		q.messages[0] = ledger.Parked{}
		q.messages = q.messages[1:]
		delete(q.ids, id)
		q.bytes -= size
		t.parked -= size
	}
	if len(q.messages) == 0 {
		delete(t.queues, key)
	}
	return nil
}

// Annotate implements [ledger.Parking].
func (s *Store) Annotate(_ context.Context, scope ledger.Scope, key string, note []byte) error {
	t := s.lock(scope)
	defer s.mu.Unlock()
	if q := t.queues[key]; q != nil {
		q.note = bytes.Clone(note)
	}
	return nil
}

// Keys implements [ledger.Parking].
func (s *Store) Keys(_ context.Context, scope ledger.Scope, cursor string, n int) (keys []ledger.Key, next string, _ error) {
	t := s.lock(scope)
	defer s.mu.Unlock()
	const from = ">" // keeps the cursor of the empty key from being empty
	names := slices.Sorted(maps.Keys(t.queues))
	first, _ := slices.BinarySearch(names, strings.TrimPrefix(cursor, from))
	for _, key := range names[first:] {
		if len(keys) == max(n, 1) {
			return keys, from + key, nil
		}
		q := t.queues[key]
		keys = append(keys, ledger.Key{
			Key: key, Partition: q.partition, Messages: int64(len(q.messages)), Bytes: q.bytes,
			Since: q.since, Counter: t.counters[key], First: q.messages[0].Seq, Note: bytes.Clone(q.note),
		})
	}
	return keys, "", nil
}

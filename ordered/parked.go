package ordered

import (
	"context"
	"fmt"
	"math"

	"github.com/orderedmq/orderedmq/ordered/ledger"
)

// Parked is an operator's view of the keys that a group has parked in a store.
// It needs no broker, and works whether or not consumers are running. They act
// on a request within about a second.
type Parked struct {
	// Ledger is a store of package dedup.
	Ledger ledger.Ledger
	// Topic is the topic's Scope, which by default is its name.
	Group, Topic string
}

func (p Parked) scope(partition int) ledger.Scope {
	return ledger.Scope{Group: p.Group, Topic: p.Topic, Partition: partition}
}

// Keys returns the parked keys, with the one that has waited longest first.
func (p Parked) Keys(ctx context.Context) ([]StuckKey, error) {
	var keys []StuckKey
	seen := map[string]bool{}
	for page, err := range parkedPages(ctx, p.Ledger, p.scope(0)) {
		if err != nil {
			return nil, err
		}
		for _, k := range page {
			if k.Messages > 0 && !seen[k.Key] {
				keys, seen[k.Key] = append(keys, stuckInStore(k)), true
			}
		}
	}
	sortStuck(keys)
	return keys, nil
}

func stuckInStore(k ledger.Key) StuckKey {
	stuck := StuckKey{Key: k.Key, Partition: k.Partition, Since: k.Since, Backlog: k.Messages, Parked: true}
	if hasGap(k) {
		stuck.Missing = k.Counter + 1
		stuck.ID = fmt.Sprintf("missing-%d", stuck.Missing)
		stuck.Error = fmt.Sprintf("message %d has not arrived; the next that has is %d", stuck.Missing, k.First)
	} else if n := decodeNote(k.Note); n.Error != "" {
		stuck.ID, stuck.Error, stuck.Since, stuck.Attempts, stuck.Held = string(n.ID), n.Error, n.Since, n.Attempts, n.Held
	}
	return stuck
}

func (p Parked) find(ctx context.Context, key string) (ledger.Key, error) {
	for page, err := range parkedPages(ctx, p.Ledger, p.scope(0)) {
		if err != nil {
			return ledger.Key{}, err
		}
		for _, k := range page {
			if k.Key == key && k.Messages > 0 {
				return k, nil
			}
		}
	}
	return ledger.Key{}, fmt.Errorf("%w: %.100q is not parked", ErrNotStuck, key)
}

// Messages returns the first n of a key's parked messages, up to any gap.
func (p Parked) Messages(ctx context.Context, key string, n int) ([]Message, error) {
	page, err := p.Ledger.Peek(ctx, p.scope(0), key, n, math.MaxInt32)
	if err != nil {
		return nil, err
	}
	return decodeParked(page)
}

// Retry asks the owner of a parked key to try it now.
func (p Parked) Retry(ctx context.Context, key string) error {
	k, err := p.find(ctx, key)
	if err != nil {
		return err
	}
	return p.requestRetry(ctx, k)
}

func (p Parked) requestRetry(ctx context.Context, k ledger.Key) error {
	n := decodeNote(k.Note)
	n.Retry = true
	return p.Ledger.Annotate(ctx, p.scope(k.Partition), k.Key, n.encode())
}

// Skip is [Consumer.Skip] for a parked key. The message, or the missing number,
// is given up at once and noted in the store. The key's owner then logs and
// counts a message, and sends it to any dead-letter topic.
func (p Parked) Skip(ctx context.Context, key, id string) error {
	k, err := p.find(ctx, key)
	if err != nil {
		return err
	}
	stuck := stuckInStore(k)
	if stuck.Error == "" || id != "" && id != stuck.ID {
		return ErrNotStuck
	}
	ref := ledger.Ref{Key: key, ID: stuck.ID, Seq: stuck.Missing}
	if stuck.Missing == 0 {
		page, err := p.Ledger.Peek(ctx, p.scope(k.Partition), key, 1, 0)
		if err != nil {
			return err
		}
		head, err := decodeParked(page)
		if err != nil {
			return err
		}
		if len(head) == 0 || head[0].ID != stuck.ID {
			return ErrNotStuck
		}
		ref.Seq = page[0].Seq
	}
	n := note{ID: []byte(stuck.ID), Error: stuck.Error, Attempts: stuck.Attempts, Since: stuck.Since, Skipped: true}
	o, err := p.Ledger.Bury(ctx, p.scope(k.Partition), ref, string(n.encode()), true)
	if err != nil {
		return err
	}
	if o.State != ledger.Dead {
		return ErrNotStuck // It went on by itself in the meantime.
	}
	return p.requestRetry(ctx, k)
}

// Adopt tells the store that a key's messages up to number seq were handled
// elsewhere, so that a Sequenced consumer starts the key at seq+1. It never
// moves a key back.
func (p Parked) Adopt(ctx context.Context, key string, seq uint64) error {
	return p.Ledger.Advance(ctx, p.scope(0), key, seq)
}

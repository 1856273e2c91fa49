package conformance_test

import (
	"context"
	"slices"
	"strings"
	"sync"

	"github.com/orderedmq/orderedmq/conformance"
	"github.com/orderedmq/orderedmq/dedup/memstore"
	"github.com/orderedmq/orderedmq/ordered/ledger"
)

// flawedStore is the in-memory store with the mistake that its URL names, as in
// flawed://NAME.
type flawedStore struct {
	*memstore.Store
	flaw string

	mu    sync.Mutex
	lists map[string][]string
}

// write is a transaction: the effect that waits for its commit.
type write struct{ key, id string }

var flawedStores sync.Map

func init() {
	conformance.RegisterStore("flawed", func(_ context.Context, t conformance.StoreTarget) (conformance.Store[*write], error) {
		shared, _ := flawedStores.LoadOrStore(t.Name, &flawedStore{
			Store: memstore.New(memstore.Config{}), flaw: strings.TrimPrefix(t.URL, "flawed://"), lists: map[string][]string{},
		})
		s, _ := shared.(*flawedStore)
		return conformance.Store[*write]{Store: s, Effects: s, Local: true}, nil
	})
}

func (s *flawedStore) Apply(ctx context.Context, scope ledger.Scope, refs []ledger.Ref,
	effect func(context.Context, *write, []int) error,
) ([]ledger.Outcome, error) {
	ctx = context.WithoutCancel(ctx) // A frozen process does not see its context end.
	ref := refs[0]
	if s.flaw == "fold-case" {
		ref.ID = strings.ToLower(ref.ID)
	}
	if s.flaw == "mark-before" {
		if outcome, err := s.Store.Bury(ctx, scope, ref, "", false); err != nil || outcome.State != ledger.Applied {
			return []ledger.Outcome{outcome}, err
		}
		var w write
		if err := effect(ctx, &w, []int{0}); err != nil {
			return nil, err
		}
		s.commit(w)
		return []ledger.Outcome{{State: ledger.Applied}}, nil
	}

	var w write
	outcomes, err := s.Store.Apply(ctx, scope, []ledger.Ref{ref}, func(ctx context.Context, tx *memstore.Tx, fresh []int) error {
		if err := effect(ctx, &w, fresh); err != nil {
			return err
		}
		if s.flaw == "mark-after" {
			s.commit(w) // Whether or not a rival has marked the message since.
		} else {
			tx.Append(w.key, w.id)
		}
		return nil
	})
	return outcomes, err
}

func (s *flawedStore) Bury(ctx context.Context, scope ledger.Scope, r ledger.Ref, note string, force bool) (ledger.Outcome, error) {
	if s.flaw == "bury-without-marker" {
		return ledger.Outcome{State: ledger.Dead, Note: note}, nil
	}
	return s.Store.Bury(ctx, scope, r, note, force)
}

func (s *flawedStore) commit(w write) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.lists[w.key] = append(s.lists[w.key], w.id)
}

func (*flawedStore) Append(_ context.Context, w *write, key, id string) error {
	*w = write{key, id}
	return nil
}

func (s *flawedStore) Read(_ context.Context, key string) ([]string, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Concat(s.List(key), s.lists[key]), nil
}

func (*flawedStore) Remove(context.Context, []string) error { return nil }

func (*flawedStore) Close() error { return nil }

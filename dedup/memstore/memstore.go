// Package memstore is a [dedup.Store] in memory, for tests. It is not durable,
// so a consumer parks keys in it only if told to.
package memstore

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/orderedmq/orderedmq/dedup"
	"github.com/orderedmq/orderedmq/dedup/internal/rules"
	"github.com/orderedmq/orderedmq/internal/digest"
	"github.com/orderedmq/orderedmq/ordered/ledger"
)

// Config configures a [Store]. Its zero value works.
type Config struct {
	// Retention is how long a resend is recognised. The default is 24 hours.
	Retention time.Duration `yaml:"retention"`
	// ParkedBytes is how much a group may park. The default is 1 GiB.
	ParkedBytes int64 `yaml:"parked_bytes"`
}

// Store holds markers and parked messages, and the named values and lists that
// handlers write through a [Tx].
type Store struct {
	config Config

	mu     sync.Mutex // guards all below; never held while an effect runs
	topics map[topicName]*topic
	values map[string]string
	lists  map[string][]string
}

var _ dedup.Store[*Tx] = (*Store)(nil)

type topicName struct{ group, topic string }

// topic is what a group has stored about one topic. Maps with strings are by key.
type topic struct {
	markers  map[digest.Sum]marker
	counters map[string]uint64
	leases   map[string]lease
	queues   map[string]*queue
	parked   int64 // bytes in all queues
}

type marker struct {
	outcome   ledger.Outcome
	partition int
	written   time.Time
}

type lease struct {
	token string
	until time.Time
}

// New returns an empty store.
func New(config Config) *Store {
	config.Retention = cmp.Or(max(config.Retention, 0), rules.DefaultRetention)
	config.ParkedBytes = cmp.Or(max(config.ParkedBytes, 0), rules.DefaultParkedBytes)
	return &Store{config: config, topics: map[topicName]*topic{}, values: map[string]string{}, lists: map[string][]string{}}
}

// lock takes mu and returns the scope's records.
func (s *Store) lock(scope ledger.Scope) *topic {
	s.mu.Lock()
	name := topicName{scope.Group, scope.Topic}
	if s.topics[name] == nil {
		s.topics[name] = &topic{
			markers: map[digest.Sum]marker{}, counters: map[string]uint64{},
			leases: map[string]lease{}, queues: map[string]*queue{},
		}
	}
	return s.topics[name]
}

func (t *topic) plan(scope ledger.Scope, refs ...ledger.Ref) rules.Plan {
	return rules.Decide(refs, t.counters[refs[0].Key], func(i int) (ledger.Outcome, bool) {
		m, ok := t.markers[rules.Marker(scope, refs[i])]
		return m.outcome, ok
	})
}

// settle records a fresh message, which later calls will find as outcome says.
func (t *topic) settle(scope ledger.Scope, r ledger.Ref, outcome ledger.Outcome) {
	if r.Seq != 0 {
		t.counters[r.Key] = r.Seq
	}
	if r.Seq == 0 || outcome.State == ledger.Dead {
		t.markers[rules.Marker(scope, r)] = marker{outcome, scope.Partition, time.Now()}
	}
}

// Traits implements [ledger.Ledger].
func (s *Store) Traits() ledger.Traits { return ledger.Traits{Retention: s.config.Retention} }

// Apply implements [dedup.Store]. It runs effect without a lock, and again if a
// rival has meanwhile settled some of the messages or changed a value it read.
func (s *Store) Apply(ctx context.Context, scope ledger.Scope, refs []ledger.Ref,
	effect func(ctx context.Context, tx *Tx, fresh []int) error,
) ([]ledger.Outcome, error) {
	if len(refs) == 0 {
		return nil, nil
	}
	var last attempt
	for {
		if err := ctx.Err(); err != nil {
			return nil, cmp.Or(last.err, err)
		}
		outcomes, fresh, err := s.commit(scope, refs, last)
		if fresh == nil {
			return outcomes, err
		}
		last = attempt{fresh: fresh, tx: &Tx{store: s}}
		last.err = effect(ctx, last.tx, slices.Clone(fresh))
	}
}

// attempt is one call of an effect.
type attempt struct {
	fresh []int
	tx    *Tx
	err   error
}

// commit concludes with a if what it saw still holds. Otherwise it returns the
// messages for which the effect has to run, if there are any.
func (s *Store) commit(scope ledger.Scope, refs []ledger.Ref, a attempt) (_ []ledger.Outcome, fresh []int, _ error) {
	t := s.lock(scope)
	defer s.mu.Unlock()
	plan := t.plan(scope, refs...)
	if len(plan.Fresh) > 0 {
		if !slices.Equal(plan.Fresh, a.fresh) || a.tx.staleLocked() {
			return nil, plan.Fresh, nil
		}
		if a.err != nil {
			return nil, nil, a.err
		}
		a.tx.commitLocked()
		for _, i := range plan.Fresh {
			t.settle(scope, refs[i], ledger.Outcome{State: ledger.Duplicate})
		}
	}
	return plan.Report(refs, t.queues[refs[0].Key] != nil), nil, nil
}

// Bury implements [ledger.Markers]. No effect is ever Partial here.
func (s *Store) Bury(_ context.Context, scope ledger.Scope, r ledger.Ref, note string, _ bool) (ledger.Outcome, error) {
	t := s.lock(scope)
	defer s.mu.Unlock()
	plan := t.plan(scope, r)
	switch {
	case len(plan.Fresh) == 0:
	case note == "":
		t.settle(scope, r, ledger.Outcome{State: ledger.Duplicate})
	default:
		plan.Outcomes[0] = ledger.Outcome{State: ledger.Dead, Note: note}
		t.settle(scope, r, plan.Outcomes[0])
	}
	return plan.Report([]ledger.Ref{r}, t.queues[r.Key] != nil)[0], nil
}

// Advance implements [ledger.Markers].
func (s *Store) Advance(_ context.Context, scope ledger.Scope, key string, seq uint64) error {
	t := s.lock(scope)
	defer s.mu.Unlock()
	t.counters[key] = max(t.counters[key], seq)
	return nil
}

// Expire implements [ledger.Markers].
func (s *Store) Expire(_ context.Context, scope ledger.Scope, age time.Duration) error {
	t := s.lock(scope)
	defer s.mu.Unlock()
	parked := map[digest.Sum]bool{}
	for key, q := range t.queues {
		for _, m := range q.messages {
			parked[rules.Marker(scope, ledger.Ref{Key: key, ID: m.ID, Seq: m.Seq})] = true
		}
	}
	maps.DeleteFunc(t.markers, func(name digest.Sum, m marker) bool {
		return m.partition == scope.Partition && time.Since(m.written)-age > s.config.Retention && !parked[name]
	})
	return nil
}

// Lease implements [dedup.Store].
func (s *Store) Lease(_ context.Context, scope ledger.Scope, key, token string, ttl time.Duration) (bool, error) {
	t := s.lock(scope)
	defer s.mu.Unlock()
	now := time.Now()
	if l := t.leases[key]; l.token != token && l.until.After(now) {
		return false, nil
	}
	if ttl > 0 {
		t.leases[key] = lease{token, now.Add(ttl)}
	} else {
		delete(t.leases, key)
	}
	return true, nil
}

// Forget implements [ledger.Ledger]. Values and lists stay.
func (s *Store) Forget(_ context.Context, scope ledger.Scope) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.topics, topicName{scope.Group, scope.Topic})
	return nil
}

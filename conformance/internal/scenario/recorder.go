package scenario

import (
	"cmp"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/orderedmq/orderedmq/conformance/internal/history"
	"github.com/orderedmq/orderedmq/conformance/internal/node"
)

// recorder collects a run's events, and keeps the tallies that its script waits
// on. The tallies only steer the script: the verdict is the checker's.
type recorder struct {
	origin time.Duration

	mu            sync.Mutex
	events        []history.Event
	messages      map[ref]state
	sent          []ref // from the first that may be outstanding
	keys          map[string]bool
	done          int
	faults        map[history.Fault]int
	calls         map[string]int // by node
	samples, dead int
	claims        map[claimID]int // the partition of each that has not ended
}

type ref struct{ key, id string }

type claimID struct {
	node   string
	number int
}

type state uint8

const (
	unsent state = iota
	outstanding
	// succeeded means that a call did; under a store, its commit may yet fail.
	succeeded
	givenUp
	// excused messages need not arrive.
	excused
)

func newRecorder() *recorder {
	return &recorder{
		origin: node.Now(), messages: map[ref]state{}, keys: map[string]bool{},
		faults: map[history.Fault]int{}, calls: map[string]int{}, claims: map[claimID]int{},
	}
}

func (r *recorder) record(e history.Event) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if e.Time == 0 {
		e.Time = node.Now()
	}
	e.Time -= r.origin
	r.events = append(r.events, e)

	switch m := (ref{e.Key, e.ID}); e.Kind { //nolint:exhaustive // No script waits for the others.
	case history.Send:
		if r.messages[m] == unsent {
			r.messages[m], r.sent = outstanding, append(r.sent, m)
		}
	case history.Acked:
		r.keys[e.Key] = true
	case history.Refused, history.Unknown:
		r.concludeLocked(m, excused)
	case history.Done:
		r.concludeLocked(m, succeeded)
	case history.Dead:
		r.dead++
		r.concludeLocked(m, givenUp)
	case history.Discarded:
		r.concludeLocked(m, givenUp)
	case history.Start:
		r.calls[e.Node]++
	case history.Injected:
		r.faults[e.Fault]++
	case history.Sample:
		r.samples++
	case history.Claimed:
		r.claims[claimID{e.Node, e.Claim}] = e.Partition
	case history.Released, history.Lost:
		delete(r.claims, claimID{e.Node, e.Claim})
	}
}

func (r *recorder) concludeLocked(m ref, s state) {
	if r.messages[m] == outstanding {
		r.done++
	}
	r.messages[m] = max(r.messages[m], s)
}

func locked[T any](r *recorder, read func() T) T {
	r.mu.Lock()
	defer r.mu.Unlock()
	return read()
}

func (r *recorder) fired(f history.Fault) int { return locked(r, func() int { return r.faults[f] }) }

func (r *recorder) callsOf(n *node.Node) int { return locked(r, func() int { return r.calls[n.Name] }) }

func (r *recorder) concluded() int { return locked(r, func() int { return r.done }) }

func (r *recorder) sampled() int { return locked(r, func() int { return r.samples }) }

func (r *recorder) deadLetters() int { return locked(r, func() int { return r.dead }) }

func (r *recorder) keysSent() []string {
	return locked(r, func() []string { return slices.Sorted(maps.Keys(r.keys)) })
}

// keysTried is keysSent with the keys whose sends were never acknowledged.
func (r *recorder) keysTried() []string {
	r.mu.Lock()
	defer r.mu.Unlock()
	keys := map[string]bool{}
	for m := range r.messages {
		keys[m.key] = true
	}
	return slices.Sorted(maps.Keys(keys))
}

// outstanding returns the messages that are not settled, oldest first.
func (r *recorder) outstanding(exceptKeys []string) []ref {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.sent = slices.DeleteFunc(r.sent, func(m ref) bool { return r.messages[m] != outstanding })
	return slices.DeleteFunc(slices.Clone(r.sent), func(m ref) bool { return slices.Contains(exceptKeys, m.key) })
}

func (r *recorder) dropSettled(ms []ref) []ref {
	r.mu.Lock()
	defer r.mu.Unlock()
	for len(ms) > 0 && r.messages[ms[0]] != outstanding {
		ms = ms[1:]
	}
	return ms
}

// uncommitted counts the messages that succeeded and are not in applied.
func (r *recorder) uncommitted(applied map[ref]bool) (n int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for m, s := range r.messages {
		if s == succeeded && !applied[m] {
			n++
		}
	}
	return n
}

// partitionsOf returns the partitions that the chosen nodes claim.
func (r *recorder) partitionsOf(chosen func(name string) bool) []int {
	r.mu.Lock()
	defer r.mu.Unlock()
	var partitions []int
	for claim, p := range r.claims {
		if chosen(claim.node) {
			partitions = append(partitions, p)
		}
	}
	return partitions
}

// timeline returns the events in the order in which they happened.
func (r *recorder) timeline() []history.Event {
	r.mu.Lock()
	defer r.mu.Unlock()
	slices.SortStableFunc(r.events, func(a, b history.Event) int { return cmp.Compare(a.Time, b.Time) })
	return r.events
}

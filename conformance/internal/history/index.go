package history

import (
	"cmp"
	"math"
	"slices"
)

// never is the position of what did not happen. Positions index History.Events.
const never = math.MaxInt

// index is a history arranged for checking.
type index struct {
	*History
	keys  []*key // in order of appearance, so that results are repeatable
	byKey map[string]*key

	released, lost map[claim]bool
	crashed        map[string]bool // by node
	severed        bool
	silenced       bool
	deadline       int
}

type claim struct {
	node   string
	number int
}

type key struct {
	name     string
	messages []*message
	byID     map[string]*message
	calls    []*call
	effects  []int
	held     bool
}

type message struct {
	id    string
	first int // its first event of any kind
	// sent is the first send and acked the first acknowledgement.
	sent, acked     int
	sends, refusals int
	// started is the first call, and settled the end of the first that
	// succeeded or discarded it.
	started, settled int
	// failed is the end of the first call that failed.
	failed, dead      int
	succeeded         bool
	filtered, applied bool
}

type call struct {
	*message
	claim      claim
	start, end int
}

func newIndex(h *History) *index {
	x := &index{
		History: h, byKey: map[string]*key{}, deadline: never,
		released: map[claim]bool{}, lost: map[claim]bool{}, crashed: map[string]bool{},
	}
	type callID struct{ node, key, id string }
	running := map[callID][]*call{}
	for i := range h.Events {
		e := &h.Events[i]
		if !e.aboutMessage() {
			x.addContext(i, e)
			continue
		}
		k := x.key(e.Key)
		m := k.message(e.ID, i)
		m.add(i, e.Kind)
		switch id := (callID{e.Node, e.Key, e.ID}); e.Kind { //nolint:exhaustive // The others only concern m.
		case Start:
			c := &call{message: m, claim: claim{e.Node, e.Claim}, start: i, end: never}
			k.calls, running[id] = append(k.calls, c), append(running[id], c)
		case Done, Failed, Discarded:
			if open := running[id]; len(open) > 1 {
				open[0].end, running[id] = i, open[1:]
			} else if len(open) == 1 {
				open[0].end = i
				delete(running, id)
			}
		case Effect:
			k.effects = append(k.effects, i)
		}
	}
	return x
}

func (e *Event) aboutMessage() bool {
	switch e.Kind { //nolint:exhaustive // These are the exceptions.
	case Claimed, Released, Lost, Injected, Deadline, Sample:
		return false
	}
	return true
}

func (x *index) addContext(i int, e *Event) {
	switch e.Kind { //nolint:exhaustive // The others need no index.
	case Released:
		x.released[claim{e.Node, e.Claim}] = true
	case Lost:
		x.lost[claim{e.Node, e.Claim}] = true
	case Deadline:
		x.deadline = i
	case Injected:
		x.severed = x.severed || e.Fault.severs()
		x.silenced = x.silenced || e.Fault == Silence
		if e.Fault == Kill {
			x.crashed[e.Node] = true
		}
		if e.Fault == Poison || e.Fault == Block {
			x.key(e.Key).held = true
		}
	}
}

func (x *index) key(name string) *key {
	k := x.byKey[name]
	if k == nil {
		k = &key{name: name, byID: map[string]*message{}}
		x.byKey[name], x.keys = k, append(x.keys, k)
	}
	return k
}

func (k *key) message(id string, at int) *message {
	m := k.byID[id]
	if m == nil {
		m = &message{id: id, first: at, sent: never, acked: never, started: never, settled: never, failed: never, dead: never}
		k.byID[id], k.messages = m, append(k.messages, m)
	}
	return m
}

func (m *message) add(i int, kind Kind) {
	switch kind { //nolint:exhaustive // The others change nothing.
	case Send, SendFiltered:
		m.sent, m.filtered = min(m.sent, i), kind == SendFiltered
		m.sends++
	case Acked:
		m.acked = min(m.acked, i)
	case Refused:
		m.refusals++
	case Start:
		m.started = min(m.started, i)
	case Done, Discarded:
		m.settled, m.succeeded = min(m.settled, i), m.succeeded || kind == Done
	case Failed:
		m.failed = min(m.failed, i)
	case Effect:
		m.applied = true
	case Dead:
		m.dead = min(m.dead, i)
	}
}

// due reports whether the handler must get m: the broker confirmed it, or its
// outcome was unknown and it turned up.
func (m *message) due() bool {
	return m.sent != never && !m.filtered && (m.acked != never || m.started != never)
}

// earliestSettled returns the first position at which m may have been settled.
// Giving a message up leaves no event, but it follows a failed call.
func (m *message) earliestSettled() int {
	if m.dead != never {
		return min(m.settled, m.failed)
	}
	return m.settled
}

// lines holds a key's due messages as lists that are each in their required
// order: one for each producer, or a single one if the key is sequenced.
type lines [][]*message

func (x *index) lines(k *key) lines {
	var all lines
	number := map[string]int{}
	for _, m := range k.messages {
		if !m.due() {
			continue
		}
		producer := x.Events[m.sent].Node
		if x.Sequenced {
			producer = ""
		}
		if _, known := number[producer]; !known {
			number[producer], all = len(all), append(all, nil)
		}
		all[number[producer]] = append(all[number[producer]], m)
	}
	if x.Sequenced && len(all) > 0 {
		slices.SortStableFunc(all[0], func(a, b *message) int { return cmp.Compare(x.Events[a.sent].Seq, x.Events[b.sent].Seq) })
	}
	return all
}

// blocker returns a predecessor of m that is not over, or nil. What is over
// must stay so from one call to the next, since l forgets it.
func (x *index) blocker(l lines, m *message, over func(*message) bool) *message {
	for i := range l {
		for len(l[i]) > 0 && over(l[i][0]) {
			l[i] = l[i][1:]
		}
		if len(l[i]) > 0 && x.precedes(l[i][0], m) {
			return l[i][0]
		}
	}
	return nil
}

func (x *index) precedes(a, b *message) bool {
	sendA, sendB := &x.Events[a.sent], &x.Events[b.sent]
	switch {
	case x.Sequenced:
		return sendA.Seq < sendB.Seq
	case sendA.Node == sendB.Node:
		return a.sent < b.sent
	default:
		return a.acked < b.sent
	}
}

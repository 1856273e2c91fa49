package history

import (
	"cmp"
	"fmt"
	"slices"
)

// Check returns every violation in a history, by time.
func Check(h *History) []Violation {
	c := checker{index: newIndex(h)}
	for _, k := range c.keys {
		c.checkDelivery(k)
		c.checkOrder(k)
		c.checkPartition(k)
		c.checkOverlap(k)
		c.checkOwnership(k)
		c.checkStarvation(k)
		if h.Stored {
			c.checkEffects(k)
			c.checkMissingEffects(k)
		} else {
			c.checkRepeats(k)
		}
	}
	for i := range h.Events {
		if e := &h.Events[i]; e.Kind == Sample && e.Value > e.Limit {
			c.report(unbounded, i, "%s has %d %s, and its configuration allows %d", e.Node, e.Value, e.Note, e.Limit)
		}
	}
	slices.SortStableFunc(c.found, func(a, b Violation) int { return cmp.Compare(a.Time, b.Time) })
	return c.found
}

type checker struct {
	*index
	found []Violation
}

func (c *checker) report(p Problem, at int, format string, args ...any) {
	if c.Unfinished && (p == lostMessage || p == missingEffect || p == merged) {
		return
	}
	e := &c.Events[at]
	c.found = append(c.found, Violation{Problem: p, Key: e.Key, ID: e.ID, Time: e.Time, Detail: fmt.Sprintf(format, args...)})
}

func (c *checker) checkDelivery(k *key) {
	for _, m := range k.messages {
		switch {
		case m.sent == never:
			c.report(invented, m.first, "%.40q arrived under a key and id that no send had", m.id)
		case m.started != never && m.refusals == m.sends:
			c.report(refusedAppears, m.started, "%.40q was reported as not sent, and was delivered", m.id)
		case m.started != never && m.filtered:
			c.report(unfiltered, m.started, "%.40q reached the handler although its tag is filtered out", m.id)
		case m.acked != never && !m.filtered && m.settled == never && m.dead == never:
			c.report(lostMessage, m.acked, "%.40q was acknowledged and never settled", m.id)
		}
		if m.sent != never && m.dead != never {
			c.checkContent(m, m.dead)
		}
	}
	for _, call := range k.calls {
		if call.sent != never {
			c.checkContent(call.message, call.start)
		}
	}
}

func (c *checker) checkContent(m *message, at int) {
	if c.Events[at].Sum != c.Events[m.sent].Sum {
		c.report(altered, at, "the tag, sequence, headers or body of %.40q differ from what was sent", m.id)
	}
}

func (c *checker) checkOrder(k *key) {
	lines := c.lines(k)
	for _, call := range k.calls {
		if call.sent == never {
			continue
		}
		switch before := c.blocker(lines, call.message, func(m *message) bool { return m.earliestSettled() < call.start }); {
		case before == nil:
		case before.earliestSettled() == never:
			c.report(gap, call.start, "%.40q started, and its predecessor %.40q was never settled", call.id, before.id)
		default:
			c.report(inversion, call.start, "%.40q started before its predecessor %.40q was settled", call.id, before.id)
		}
	}
}

// checkPartition finds a key whose order rests on luck: it holds only while one
// consumer owns both partitions and fetches from them in the right order.
func (c *checker) checkPartition(k *key) {
	for i := 1; i < len(k.calls) && !c.Sequenced; i++ {
		a, b := k.calls[i-1], k.calls[i]
		if from, to := c.Events[a.start].Partition, c.Events[b.start].Partition; from != to {
			c.report(movedKey, b.start, "%.40q came from partition %d, and %.40q from partition %d", a.id, from, b.id, to)
			return
		}
	}
}

func (c *checker) checkOverlap(k *key) {
	var running []*call
	for _, b := range k.calls {
		running = slices.DeleteFunc(running, func(a *call) bool { return a.end < b.start })
		for _, a := range running {
			// A call without an end died with its process, at an unknown time.
			sameNode := a.claim.node == b.claim.node
			if sameNode || a.end != never && !c.Events[a.end].Lapsed && !c.Events[b.start].Lapsed && c.exclusive(a, b) {
				c.report(overlap, b.start, "%s started %.40q while %s was handling %.40q", b.claim.node, b.id, a.claim.node, a.id)
				break
			}
		}
		running = append(running, b)
	}
}

// exclusive reports whether the leases of two calls must not hold at once. A
// broker gives a partition away as soon as a connection breaks, before the old
// owner can know. A sequenced key may have an owner in each of several queues.
func (c *checker) exclusive(a, b *call) bool {
	return !c.Sequenced && (!c.severed || !c.lost[a.claim] && !c.lost[b.claim])
}

// checkOwnership finds a claim that goes on after its lease or after its
// successor. One late call is no fault: a process can freeze between looking at
// its lease and calling the handler.
func (c *checker) checkOwnership(k *key) {
	var owner *call
	late, superseded := map[claim]*call{}, map[claim]*call{}
	for _, call := range k.calls {
		if c.Events[call.start].Lapsed {
			if before := late[call.claim]; before != nil && before.message != call.message {
				c.report(lapsedOwner, call.start, "%s started %.40q and then %.40q after its lease had ended", call.claim.node, before.id, call.id)
			}
			late[call.claim] = call
			continue
		}
		if rival := superseded[call.claim]; rival != nil && c.exclusive(call, rival) {
			c.report(twoOwners, call.start, "%s started %.40q under a lease from before %s handled %.40q", call.claim.node, call.id, rival.claim.node, rival.id)
		}
		if owner != nil && owner.claim.node != call.claim.node {
			superseded[owner.claim] = call
		}
		owner = call
	}
}

func (c *checker) checkStarvation(k *key) {
	if k.held || c.deadline == never {
		return
	}
	for _, m := range k.messages {
		if m.acked < c.deadline && c.deadline < m.settled && m.settled != never {
			c.report(starved, m.settled, "%.40q of a healthy key was settled only after other keys were unblocked", m.id)
			return
		}
	}
}

func (c *checker) checkRepeats(k *key) {
	if c.severed || c.silenced {
		return
	}
	settledBy := map[*message]*call{}
	for _, call := range k.calls {
		if c.Events[call.start].Lapsed {
			continue // A former owner's last call says nothing about what was committed.
		}
		before := settledBy[call.message]
		if before != nil && before.end < call.start && call.sends == 1 {
			switch {
			case before.claim == call.claim:
				c.report(repeat, call.start, "%s handled %.40q again under one claim", call.claim.node, call.id)
			case c.released[before.claim] && !c.crashed[before.claim.node]:
				c.report(repeat, call.start, "%s handled %.40q again, after %s had settled it and finished its drain", call.claim.node, call.id, before.claim.node)
			}
		}
		if call.end != never && c.Events[call.end].Kind != Failed {
			settledBy[call.message] = call
		}
	}
}

func (c *checker) checkEffects(k *key) {
	lines, seen := c.lines(k), map[*message]bool{}
	for _, at := range k.effects {
		m := k.byID[c.Events[at].ID]
		switch {
		case seen[m]:
			c.report(repeatedEffect, at, "the store holds the effect of %.40q more than once", m.id)
		case m.dead != never:
			c.report(appliedAndDead, at, "%.40q is in the store and in the dead-letter topic", m.id)
		case !m.succeeded:
			c.report(strayEffect, at, "the store holds an effect of %.40q, and no call for it succeeded", m.id)
		case m.sent != never:
			if before := c.blocker(lines, m, func(m *message) bool { return seen[m] || !m.applied }); before != nil {
				c.report(effectOrder, at, "the effect of %.40q was committed before that of its predecessor %.40q", m.id, before.id)
			}
		}
		seen[m] = true
	}
}

func (c *checker) checkMissingEffects(k *key) {
	twins := map[uint64]*message{}
	for _, m := range k.messages {
		if m.applied && m.sent != never {
			twins[c.Events[m.sent].Sum] = m
		}
	}
	for _, m := range k.messages {
		if discarded := m.settled != never && !m.succeeded; !m.due() || m.applied || discarded || m.dead != never {
			continue
		}
		if twin := twins[c.Events[m.sent].Sum]; twin != nil && m.started == never {
			c.report(merged, m.sent, "%.40q was never handled, and has the same content as %.40q, which was", m.id, twin.id)
		} else {
			c.report(missingEffect, m.sent, "%.40q is neither in the store nor given up", m.id)
		}
	}
}

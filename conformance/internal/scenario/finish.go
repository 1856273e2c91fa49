package scenario

import (
	"fmt"
	"time"

	"github.com/orderedmq/orderedmq/conformance/internal/history"
	"github.com/orderedmq/orderedmq/conformance/internal/node"
	"github.com/orderedmq/orderedmq/conformance/internal/report"
)

// finish heals, drains and stops the run, and reads the store.
func (r *run) finish() {
	r.must("run", r.ctx.Err())
	r.spec.Behaviour.Poison, r.spec.Behaviour.Block, r.spec.Behaviour.HoldAll = "", "", false
	r.tellAll(node.Heal, node.Resume, node.Cure)
	r.quiesce()
	if len(r.consumers) == 0 {
		r.join(1)
	}
	complete := r.settled(r.Patience) && r.sweep()
	if r.store != nil {
		r.awaitCommits()
	}
	r.leave(r.consumers...)
	if r.store != nil {
		for _, m := range r.readEffects() {
			r.record(history.Event{Kind: history.Effect, Node: "store", Key: m.key, ID: m.id})
		}
	}
	if !complete {
		r.stalls = append(r.stalls, "some messages were never settled")
	}
	r.drained = true
}

// sweep sends a last message on many keys, and waits for them. They push out
// whatever the broker would still deliver, so no sleep has to stand for "never".
// Without a store they go to a new consumer, which gets what was not committed.
func (r *run) sweep() bool {
	if r.main == nil {
		return true
	}
	if r.store == nil {
		r.leave(r.consumers...)
		r.join(1)
	}
	keys := r.keysSent()
	r.send(r.main, r.each(keys[:min(len(keys), 200)])...)
	return r.settled(r.Patience)
}

// awaitCommits waits until the store has an effect for each call that succeeded.
func (r *run) awaitCommits() {
	missing := -1
	r.within(r.Patience, func() int { return missing }, func() bool {
		applied := map[ref]bool{}
		for _, m := range r.readEffects() {
			applied[m] = true
		}
		if missing = r.uncommitted(applied); missing > 0 {
			r.pause(200 * time.Millisecond)
		}
		return missing == 0
	})
}

func (r *run) readEffects() []ref {
	var effects []ref
	for _, key := range r.keysSent() {
		ids, err := r.store.Read(r.ctx, key)
		r.must("read the effects", err)
		for _, id := range ids {
			effects = append(effects, ref{key, id})
		}
	}
	return effects
}

// judge checks the history, and that the run did what it set out to.
func (r *run) judge(result *report.Result) {
	h := &history.History{Events: r.timeline(), Stored: r.store != nil, Sequenced: r.spec.Sequenced, Unfinished: !r.drained}
	result.Judge(h)
	if !result.Passed() {
		return // That explains whatever else went wrong.
	}
	result.Errors = append(result.Errors, r.stalls...)
	for _, f := range r.planned {
		if result.Faults[f] == 0 && len(r.stalls) == 0 {
			result.Errors = append(result.Errors, fmt.Sprintf("the planned fault %q never fired", f))
		}
	}
	for _, e := range h.Events {
		// A machine that is busy enough can cost any consumer its lease.
		if r.strict && e.Kind == history.Lost && e.Note != node.LeaseEnded {
			result.Errors = append(result.Errors, fmt.Sprintf(
				"at %v, %s gave up partition %d without finishing its drain, although no key was stuck: %s", e.Time, e.Node, e.Partition, e.Note))
			return
		}
	}
}

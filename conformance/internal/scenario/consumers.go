package scenario

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/orderedmq/orderedmq/conformance/internal/history"
	"github.com/orderedmq/orderedmq/conformance/internal/node"
)

// useProcesses makes the consumers child processes, or notes what that leaves
// untested.
func (r *run) useProcesses(what string) {
	why := r.noProcesses
	if why == "" && r.store != nil && r.store.Local {
		why = "the store is inside the process"
	}
	if r.processes = why == ""; !r.processes {
		r.omit(what, why)
	}
}

const realCrashes = "real kills and freezes (simulated instead)"

// start launches a consumer without waiting for it.
func (r *run) start() *node.Node {
	r.started++
	spec := r.spec
	spec.Name = fmt.Sprintf("consumer-%d", r.started)
	var n *node.Node
	if r.processes {
		var err error
		n, err = node.Spawn(r.ctx, spec, r.Log, r.record)
		r.must("start "+spec.Name, err)
	} else {
		n = node.Start(r.ctx, spec, r.logger().With("topic", r.name), r.record)
	}
	r.consumers = append(r.consumers, n)
	watched := make(chan struct{})
	go func() {
		defer close(watched)
		if <-n.Done(); n.Err() != nil {
			r.fail(fmt.Errorf("%s: %w", n.Name, n.Err()))
		}
	}()
	r.cleanup("stop "+n.Name, func(ctx context.Context) error {
		select {
		case <-watched:
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	})
	return n
}

// join launches n consumers, and waits until they are in the group.
func (r *run) join(n int) {
	for range n {
		r.start()
	}
	for _, c := range r.consumers {
		r.await(c.Name+" to join", c.Ready)
	}
}

// leave stops consumers cleanly.
func (r *run) leave(consumers ...*node.Node) {
	consumers = slices.Clone(consumers)
	for _, n := range consumers {
		n.Do(node.Stop)
	}
	for _, n := range consumers {
		r.awaitEnd(n)
	}
}

func (r *run) awaitEnd(n *node.Node) {
	r.consumers = slices.DeleteFunc(r.consumers, func(other *node.Node) bool { return other == n })
	// A drain may itself take all of Patience.
	ended := r.within(2*r.Patience, noProgress, func() bool {
		select {
		case <-n.Done():
			return true
		default:
			return false
		}
	})
	if !ended {
		r.stall(n.Name + " to stop")
	}
	r.must(n.Name, n.Err())
}

func (r *run) tellAll(commands ...node.Command) {
	for _, n := range r.consumers {
		n.Do(commands...)
	}
}

// anyone picks a consumer at random.
func (r *run) anyone() *node.Node { return r.consumers[r.dice.IntN(len(r.consumers))] }

// victim waits until every consumer is at work, and picks one.
func (r *run) victim() *node.Node {
	before := map[*node.Node]int{}
	for _, n := range r.consumers {
		before[n] = r.callsOf(n)
	}
	for _, n := range r.consumers {
		r.await(n.Name+" to get work", func() bool { return r.callsOf(n) > before[n] })
	}
	return r.anyone()
}

// catch gives n the command Hold or Fail, and waits until it strikes a call.
func (r *run) catch(n *node.Node, c node.Command) {
	before := n.Held()
	n.Do(c)
	r.await(n.Name+" to be in a call", func() bool { return n.Held() > before })
}

// awaitTakeover waits until others own all that n has not given up, and lets
// them get ahead of it.
func (r *run) awaitTakeover(n *node.Node) {
	r.await("others to take over from "+n.Name, func() bool {
		others := r.partitionsOf(func(name string) bool {
			return name != n.Name && slices.ContainsFunc(r.consumers, func(c *node.Node) bool { return c.Name == name })
		})
		return !slices.ContainsFunc(r.partitionsOf(func(name string) bool { return name == n.Name }),
			func(p int) bool { return !slices.Contains(others, p) })
	})
	limit := time.Second // They may be unable to, while n holds a database's locks.
	if r.store != nil && r.store.Local && r.store.DB == nil {
		limit = r.Patience
	}
	r.settled(limit, r.spec.Behaviour.Poison)
}

// kill ends a working consumer without warning, and replaces it.
func (r *run) kill() {
	n := r.victim()
	if r.dice.IntN(2) == 0 {
		r.catch(n, node.Hold)
	}
	if n.IsProcess() {
		r.awaitFault(history.Kill, func() {
			r.must("kill "+n.Name, n.Kill())
			r.inject(history.Kill, n.Name)
		})
	} else {
		r.inject(history.Abort, n.Name)
		n.Do(node.Abort, node.Resume)
	}
	r.awaitEnd(n)
	r.join(1)
	r.awaitTakeover(n)
}

// freeze suspends a consumer between effects and their commit, and lets it go
// on once others have taken its place.
func (r *run) freeze() {
	n := r.victim()
	r.catch(n, node.Hold)
	if !n.IsProcess() {
		r.inject(history.Zombie, n.Name)
		n.Do(node.Abort)
		r.awaitTakeover(n)
		n.Do(node.Resume)
		r.awaitEnd(n)
		r.join(1)
		return
	}
	r.awaitFault(history.Freeze, func() {
		r.must("freeze "+n.Name, n.Freeze())
		r.inject(history.Freeze, n.Name)
	})
	defer n.Do(node.Resume)
	defer func() { _ = n.Thaw() }() // It fails only if the process has ended, which fails the run.
	r.awaitTakeover(n)
}

// crashes kills and freezes consumers in turn.
func (r *run) crashes() {
	for range r.Sizes.Rounds {
		r.kill()
		r.freeze()
	}
	r.victim() // Whoever was frozen must find its way back.
}

// measure has every consumer record what it holds.
func (r *run) measure() {
	for _, n := range r.consumers {
		before := r.sampled()
		n.Do(node.Measure)
		r.await("a measurement of "+n.Name, func() bool { return r.sampled() > before })
	}
}

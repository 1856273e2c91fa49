package scenario

import (
	"context"
	"time"

	"github.com/orderedmq/orderedmq/conformance/internal/history"
	"github.com/orderedmq/orderedmq/conformance/internal/node"
	"github.com/orderedmq/orderedmq/internal/netfault"
	"github.com/orderedmq/orderedmq/ordered"
)

func crash(r *run) {
	r.useProcesses(realCrashes)
	r.begin()
	r.join(2)
	r.stream(r.main)
	r.crashes()
}

// partition has a run of its own, since the checker excuses more once a
// connection has been cut.
func partition(r *run) {
	r.skipIf(r.noDialer)
	r.spec.Network = true
	r.begin()
	r.join(2)
	r.stream(r.main)
	for range r.Sizes.Rounds {
		// Calls that keep failing show for how long it takes itself for the owner.
		n := r.victim()
		r.catch(n, node.Fail)
		r.awaitFault(history.Silence, func() { n.Do(node.Silence) })
		r.awaitTakeover(n)
		n.Do(node.Heal, node.Resume)
	}
	r.victim()
}

func network(r *run) {
	r.skipIf(r.noDialer)
	r.spec.Network = true
	r.begin()
	r.join(2)
	var net netfault.Network
	p := r.producerOn(r.open(ordered.Config{URL: r.URL, Dialer: net.Dial}), r.topic())
	defer net.Heal()
	r.stream(p)

	fired := func(f history.Fault) func() { return func() { r.inject(f, p.name) } }
	// Sends carry the payload, whose size tells them from heartbeats.
	isSend := func(request []byte) bool { return len(request) > 2*len(payload) }
	recovers := func() {
		r.send(p, r.each([]string{"probe-1", "probe-2", "probe-3", "probe-4"})...)
		r.catchUp()
	}
	faults := []func(){
		func() { r.awaitFault(history.Cut, func() { r.victim().Do(node.Cut) }) },
		func() { r.awaitFault(history.Delay, func() { r.victim().Do(node.Delay) }) },
		func() { r.awaitFault(history.DropReply, func() { r.victim().Do(node.DropReply) }) },
		func() {
			if net.Cut() > 0 {
				fired(history.Cut)()
			}
		},
		func() { r.awaitFault(history.Delay, func() { net.Delay(node.Latency, fired(history.Delay)) }) },
		func() { r.awaitFault(history.DropReply, func() { net.DropReply(isSend, fired(history.DropReply)) }) },
		func() { r.awaitFault(history.LateSend, func() { net.Withhold(isSend, fired(history.LateSend)) }) },
	}
	for range r.Sizes.Rounds {
		for _, i := range r.dice.Perm(len(faults)) {
			recovers()
			faults[i]()
			r.pause(300 * time.Millisecond)
			recovers()
			r.tellAll(node.Heal)
			net.Heal()
		}
	}
}

func brokerRestart(r *run) {
	if r.Broker == nil {
		r.skipIf("the suite was given no way to restart the broker")
	}
	r.begin()
	r.join(2)
	r.stream(r.main)
	// RabbitMQ loses a quorum queue that is killed in its first seconds.
	r.pause(3 * time.Second)
	for range r.Sizes.Rounds {
		r.victim()
		r.inject(history.BrokerKill, "broker")
		r.must("kill the broker", r.Broker.Kill())
		// Others may need the broker, so the end of the run must not stop these two.
		time.Sleep(500 * time.Millisecond)
		r.must("restart the broker", r.Broker.Restart(context.WithoutCancel(r.ctx)))
		r.catchUp()
	}
	r.victim()
}

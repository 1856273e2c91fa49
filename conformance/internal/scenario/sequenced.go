package scenario

import (
	"math/rand/v2"
	"slices"
	"time"

	"github.com/orderedmq/orderedmq/conformance/internal/history"
	"github.com/orderedmq/orderedmq/ordered"
)

func sequences(r *run) {
	r.plan(history.EarlyArrival)
	r.spec.Sequenced, r.spec.Tags = true, keptTag
	r.spec.Behaviour.Delay, r.spec.Behaviour.Discards = 5*time.Millisecond, 0.05
	r.openStore()
	r.useProcesses(realCrashes)
	r.begin()
	r.join(2)

	// Each of these fills one queue, whatever the key.
	queues := make([]*producer, r.spec.Feeds[0].Partitions)
	for i := range queues {
		topic := r.topic()
		topic.PartitionFunc = func(string, int) int { return i }
		queues[i] = r.producerOn(r.client, topic)
	}
	r.flow(func(dice *rand.Rand) {
		// Two keys get a message on every queue, and so at both consumers, the
		// last one first.
		pair := []string{someKeys[dice.IntN(8)], someKeys[8+dice.IntN(8)]}
		var steps [][]ordered.Message
		for range queues {
			msgs := r.each(pair)
			if dice.IntN(10) == 0 {
				msgs[0].Tag = filteredTag
			}
			steps = append(steps, msgs)
		}
		slices.Reverse(steps)
		for i, queue := range dice.Perm(len(queues)) {
			r.send(queues[queue], steps[i]...)
			r.pause(5 * time.Millisecond)
		}
		r.inject(history.EarlyArrival, "producers")
		r.send(queues[dice.IntN(len(queues))], steps[dice.IntN(len(steps))]...)
		r.inject(history.Resend, "producers")
	})
	r.crashes()
}

package scenario

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/orderedmq/orderedmq/conformance/internal/node"
	"github.com/orderedmq/orderedmq/ordered"
)

// Feed gives a user's own handler the messages, which have ids, and returns when
// it has settled them all. If rough, it gets each twice, some calls are
// interrupted, and its consumers hand over and crash.
func (s *Suite) Feed(ctx context.Context, seed uint64, h ordered.Handler, msgs []ordered.Message, rough bool) error {
	return s.execute(ctx, "handler", seed, func(r *run) {
		r.spec.Handler, r.spec.Behaviour.Errors = h, 0
		r.step(func() {
			r.begin()
			if rough {
				r.feedRoughly(msgs)
				return
			}
			r.send(r.main, msgs...)
			r.join(1)
			r.catchUp()
			r.leave(r.consumers...)
		})
		if len(r.stalls) > 0 {
			r.must("the handler did not settle every message", errors.New(strings.Join(r.stalls, "; ")))
		}
	})
}

func (r *run) feedRoughly(msgs []ordered.Message) {
	const parts = 4
	r.spec.Behaviour.Errors = 0.25
	r.join(1)
	for i, part := range slices.Collect(slices.Chunk(msgs, (len(msgs)+parts-1)/parts)) {
		old, crashes := r.consumers[0], i%2 == 0
		if crashes {
			old.Do(node.Forget)
		}
		r.send(r.main, part...)
		r.send(r.main, part...)
		if crashes {
			r.settled(time.Second) // Without commits, a broker may stop delivering.
			old.Do(node.Abort)
		}
		r.join(1)
		r.leave(old)
	}
	// Only the broker knows whether the last duplicates have been through.
	r.await("the group to commit everything", func() bool {
		r.catchUp()
		r.leave(r.consumers...)
		drained, err := r.client.Drained(r.ctx, r.topic(), r.name)
		r.must("read the lag", err)
		if !drained {
			r.join(1)
			r.pause(500 * time.Millisecond)
		}
		return drained
	})
}

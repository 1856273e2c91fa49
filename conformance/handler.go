package conformance

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"reflect"
	"slices"
	"testing"

	"github.com/orderedmq/orderedmq/ordered"
)

// RunHandler tests your own handler. It gives it the messages once and in peace,
// and then, on a fresh state, with each sent twice, calls interrupted through
// their context, and consumers that hand over and crash. The test fails unless
// both final states are equal by [reflect.DeepEqual].
//
// Setup is called for each run. It returns a handler on an empty state, which
// several consumers share, and a function that reads that state. Of config, only
// URL, Seed, Patience and Log apply; mem:// is a good URL.
func RunHandler[S any](t *testing.T, config Config, msgs []ordered.Message, setup func() (ordered.Handler, func() S)) {
	t.Helper()
	p, err := withSeedFromEnvironment(t, config).plan()
	if err != nil {
		t.Fatal(err)
	}
	if err := compare(t.Context(), p, msgs, setup); err != nil {
		t.Errorf("%v\nrepeat with: %s", err, repeatCommand(p.report.Seed, t.Name()))
	}
}

func compare[S any](ctx context.Context, p *plan, msgs []ordered.Message, setup func() (ordered.Handler, func() S)) error {
	if len(msgs) == 0 {
		return invalid("there are no messages to test the handler with")
	}
	msgs = slices.Clone(msgs)
	for i := range msgs {
		msgs[i].ID = cmp.Or(msgs[i].ID, rand.Text())
	}
	var states []S
	for _, rough := range []bool{false, true} {
		handler, state := setup()
		if err := p.suite.Feed(ctx, p.report.Seed, handler, msgs, rough); err != nil {
			return fmt.Errorf("conformance: %w", err)
		}
		states = append(states, state())
	}
	if !reflect.DeepEqual(states[0], states[1]) {
		return fmt.Errorf("conformance: duplicates, retries and hand-overs changed the handler's result\nclean run: %+v\nwith them: %+v", states[0], states[1])
	}
	return nil
}

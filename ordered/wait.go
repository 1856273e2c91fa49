package ordered

import (
	"context"
	"math/rand/v2"
	"time"
)

// signal wakes one goroutine. Pokes that it has not seen yet merge into one.
type signal chan struct{}

func newSignal() signal { return make(signal, 1) }

func (s signal) poke() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// wait reports whether s was poked before ctx ended.
func (s signal) wait(ctx context.Context) bool {
	select {
	case <-s:
		return ctx.Err() == nil
	case <-ctx.Done():
		return false
	}
}

// waitFor waits for a poke or for d, and reports whether ctx is still live.
func (s signal) waitFor(ctx context.Context, d time.Duration) bool {
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-s:
	case <-timer.C:
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}

// sleep waits for d, and reports whether ctx is still live.
func sleep(ctx context.Context, d time.Duration) bool { return signal(nil).waitFor(ctx, d) }

// backoff is a pause that doubles from first to limit. It keeps no state, so
// that a count of failures is all that moves with a key.
type backoff struct{ first, limit time.Duration }

// outageBackoff paces retries against a broker or a store. It stays short
// because every key waits for them.
var outageBackoff = backoff{first: 20 * time.Millisecond, limit: time.Second}

// after returns the pause after a number of failures, with up to a fifth added
// so that keys which failed together do not retry together.
func (b backoff) after(failures int) time.Duration {
	d := b.limit
	if doublings := max(failures-1, 0); b.first <= b.limit>>doublings {
		d = b.first << doublings
	}
	return d + min(rand.N(d/5+1), b.limit-d)
}

// Package wait holds the ways in which a goroutine waits, for time or for
// another goroutine, until its context ends.
package wait

import (
	"context"
	"time"
)

// Signal wakes one goroutine. Pokes that it has not seen yet merge into one.
type Signal chan struct{}

// NewSignal returns a signal that has not been poked.
func NewSignal() Signal { return make(Signal, 1) }

// Poke never blocks.
func (s Signal) Poke() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// Wait reports whether s was poked before ctx ended.
func (s Signal) Wait(ctx context.Context) bool {
	select {
	case <-s:
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}

// WaitFor waits for a poke or for d, and reports whether ctx is still live.
func (s Signal) WaitFor(ctx context.Context, d time.Duration) bool {
	select {
	case <-s:
	case <-time.After(d):
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}

// Sleep waits for d, and reports whether ctx is still live.
func Sleep(ctx context.Context, d time.Duration) bool { return Signal(nil).WaitFor(ctx, d) }

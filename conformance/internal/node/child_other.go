//go:build !unix

package node

import (
	"errors"
	"os/exec"
	"sync/atomic"
	"time"
)

var (
	errNoSignals = errors.New("this platform cannot suspend a process")
	origin       = time.Now()
	latest       atomic.Int64
)

// Now reads a clock that never gives the same time twice, since the system's
// may be too coarse to order events by.
func Now() time.Duration {
	for {
		last := latest.Load()
		if now := max(int64(time.Since(origin)), last+1); latest.CompareAndSwap(last, now) {
			return time.Duration(now)
		}
	}
}

func startDetached(*exec.Cmd) error { return errNoSignals }

// Freeze is not supported.
func (*Node) Freeze() error { return errNoSignals }

// Thaw is not supported.
func (*Node) Thaw() error { return errNoSignals }

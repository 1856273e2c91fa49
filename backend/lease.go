package backend

import (
	"sync"
	"sync/atomic"
	"time"
)

// Lease is the time for which a claim is known to be exclusive. It is a
// deadline rather than a signal because a process that wakes from a freeze
// would start handlers before any signal reached them.
type Lease struct {
	origin time.Time    // lets until be compared on the monotonic clock
	until  atomic.Int64 // nanoseconds after origin; 0 once lost

	mu      sync.Mutex // serialises changes
	expiry  *time.Timer
	revoke  func()
	revoked chan struct{}
	lost    chan struct{}
}

// NewLease returns a lease that holds until the given time. The driver calls
// [Lease.Lose] once the claim is over.
func NewLease(until time.Time) *Lease {
	l := &Lease{origin: time.Now(), revoked: make(chan struct{}), lost: make(chan struct{})}
	l.revoke = sync.OnceFunc(func() { close(l.revoked) })
	l.mu.Lock()
	defer l.mu.Unlock()
	l.until.Store(int64(until.Sub(l.origin)))
	l.expiry = time.AfterFunc(time.Until(until), l.expire)
	return l
}

// Renew moves the deadline, and reports whether the lease still held. Count
// until from before the request that confirmed the ownership was sent.
func (l *Lease) Renew(until time.Time) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.Valid() {
		return false
	}
	l.until.Store(int64(until.Sub(l.origin)))
	l.expiry.Reset(time.Until(until))
	return true
}

// Revoke asks the owner to finish its running calls, commit and return. The
// driver keeps renewing the lease meanwhile.
func (l *Lease) Revoke() { l.revoke() }

// Lose ends the lease at once and for good.
func (l *Lease) Lose() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.loseLocked()
}

// Valid reports whether the lease holds at this instant.
func (l *Lease) Valid() bool { return int64(time.Since(l.origin)) < l.until.Load() }

// Revoked returns a channel that is closed by [Lease.Revoke].
func (l *Lease) Revoked() <-chan struct{} { return l.revoked }

// Lost returns a channel that is closed once the lease has ended.
func (l *Lease) Lost() <-chan struct{} { return l.lost }

func (l *Lease) expire() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.Valid() {
		l.loseLocked()
	}
}

func (l *Lease) loseLocked() {
	select {
	case <-l.lost:
	default:
		l.until.Store(0)
		l.expiry.Stop()
		close(l.lost)
	}
}

package node

import (
	"context"
	"errors"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/orderedmq/orderedmq/backend"
	"github.com/orderedmq/orderedmq/conformance/internal/history"
	"github.com/orderedmq/orderedmq/ordered"
)

// Why a claim was lost, as its event notes.
const (
	LeaseEnded    = "the lease ended"
	commitFailed  = "the last commit failed"
	commitInexact = "the last commit was not exact"
)

// tap sits between the engine and the driver, and watches the claims of one
// consumer, so that the history does not rest on the engine's own account.
type tap struct {
	emit func(history.Event)

	aborted, forgetful            atomic.Bool
	fetchedMessages, fetchedBytes atomic.Int64

	mu     sync.Mutex
	count  int
	claims map[queue]*claim // the latest on each
}

type queue struct {
	topic     string
	partition int
}

const tapScheme = "conformance"

type tapKey struct{}

// tapped is what the tap's driver finds in its context.
type tapped struct {
	tap    *tap
	scheme string
	feed   int
}

// registerTap waits for the first use, to stay out of other programs' schemes.
var registerTap = sync.OnceFunc(func() {
	backend.Register(tapScheme, func(ctx context.Context, target backend.Target) (backend.Conn, error) {
		t, ok := ctx.Value(tapKey{}).(tapped)
		if !ok {
			return nil, errors.New("only the conformance suite can use its URL scheme")
		}
		target.Scheme = t.scheme
		conn, err := backend.Open(ctx, target)
		if err != nil {
			return nil, err
		}
		return &tappedConn{conn, t}, nil
	})
})

// open is ordered.OpenConfig through the tap.
func (t *tap) open(ctx context.Context, feed int, config ordered.Config) (*ordered.Client, error) {
	registerTap()
	scheme, rest, _ := strings.Cut(strings.TrimSpace(config.URL), "://")
	config.URL = tapScheme + "://" + rest
	return ordered.OpenConfig(context.WithValue(ctx, tapKey{}, tapped{t, strings.ToLower(scheme), feed}), config)
}

type tappedConn struct {
	backend.Conn
	tapped
}

// feedStride keeps the partitions of different feeds apart in the history.
const feedStride = 100

func (c *tappedConn) Join(ctx context.Context, m backend.Member) error {
	own := m.Own
	m.Own = func(inner backend.Claim) {
		claim := c.tap.begin(m.Topic.Name, inner)
		event := history.Event{Kind: history.Claimed, Claim: claim.number, Partition: c.feed*feedStride + inner.Partition}
		c.tap.emit(event)
		inner.Cursor = claim
		own(inner)
		event.Kind, event.Note = claim.end()
		c.tap.emit(event)
	}
	return c.Conn.Join(ctx, m)
}

func (t *tap) begin(topic string, inner backend.Claim) *claim {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.count++
	c := &claim{Cursor: inner.Cursor, tap: t, number: t.count, lease: inner.Lease}
	t.claims[queue{topic, inner.Partition}] = c
	if t.aborted.Load() {
		c.lease.Lose()
	}
	return c
}

// claimOf returns the claim under which d is delivered, or nil.
func (t *tap) claimOf(d *ordered.Delivery) *claim {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.claims[queue{d.Topic, d.Partition}]
}

// abort ends every claim as a crash would, with nothing more committed.
func (t *tap) abort() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.aborted.Store(true)
	for _, c := range t.claims {
		c.lease.Lose()
	}
}

type claim struct {
	backend.Cursor
	tap    *tap
	number int
	lease  *backend.Lease

	failed, inexact, released atomic.Bool
}

func (c *claim) Fetch(ctx context.Context, dst []backend.Record, bytes int) (int, error) {
	n, err := c.Cursor.Fetch(ctx, dst, bytes)
	size := 0
	for i := range n {
		size += dst[i].Size()
	}
	c.tap.fetchedMessages.Add(int64(n))
	c.tap.fetchedBytes.Add(int64(size))
	return n, err
}

func (c *claim) Commit(ctx context.Context, through int64, except []int64) (bool, error) {
	if c.tap.aborted.Load() || c.tap.forgetful.Load() {
		c.failed.Store(true)
		return false, errPlanned
	}
	exact, err := c.Cursor.Commit(ctx, through, except)
	c.failed.Store(err != nil)
	c.inexact.Store(!exact)
	return exact, err
}

func (c *claim) end() (history.Kind, string) {
	switch {
	case !c.lease.Valid():
		return history.Lost, LeaseEnded
	case c.failed.Load():
		return history.Lost, commitFailed
	case c.inexact.Load():
		return history.Lost, commitInexact
	}
	c.released.Store(true)
	return history.Released, ""
}

// lapsed reports whether the ownership was taken away. A claim that the engine
// released is no excuse for a call that still runs.
func (c *claim) lapsed() bool { return !c.lease.Valid() && !c.released.Load() }

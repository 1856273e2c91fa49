package mem

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"

	"github.com/orderedmq/orderedmq/backend"
	"github.com/orderedmq/orderedmq/internal/wait"
)

// progress is the set of positions below next, without those in gaps.
type progress struct {
	next int64
	gaps []int64 // ascending; never changed in place
}

func (p progress) has(pos int64) bool {
	_, gap := slices.BinarySearch(p.gaps, pos)
	return pos < p.next && !gap
}

// union is needed because a new owner's commit says nothing of what earlier
// owners settled beyond the records that it has fetched.
func (p progress) union(q progress) progress {
	if p.next < q.next {
		p, q = q, p
	}
	return progress{p.next, slices.DeleteFunc(slices.Clone(p.gaps), q.has)}
}

// first returns the lowest position that is not in p.
func (p progress) first() int64 {
	if len(p.gaps) > 0 {
		return p.gaps[0]
	}
	return p.next
}

// advance adds p.first() to p.
func (p *progress) advance() {
	if len(p.gaps) > 0 {
		p.gaps = p.gaps[1:]
	} else {
		p.next++
	}
}

// backlog counts the positions that p lacks in a log of the given length.
func (p progress) backlog(length int) int64 { return int64(length) - p.next + int64(len(p.gaps)) }

var errClaimOver = errors.New("mem: the claim on the partition is over")

type cursor struct {
	group      *group
	partition  int
	lease      *backend.Lease
	offsetOnly bool
	appended   wait.Signal

	mu     sync.Mutex
	passed progress // committed before the claim, or fetched since
}

func newCursor(g *group, partition int, s seat) *cursor {
	return &cursor{
		group: g, partition: partition, lease: s.lease, offsetOnly: s.owner.offsetOnly,
		appended: wait.NewSignal(), passed: s.committed,
	}
}

func (c *cursor) log() []backend.Message { return c.group.topic.partitions[c.partition].snapshot() }

func (c *cursor) err() error {
	if c.lease.Valid() {
		return nil
	}
	return cmp.Or(c.group.topic.err(), errClaimOver)
}

func (c *cursor) Fetch(ctx context.Context, dst []backend.Record, bytes int) (int, error) {
	for {
		if err := cmp.Or(ctx.Err(), c.err()); err != nil {
			return 0, err
		}
		if n := c.read(dst, bytes); n > 0 || len(dst) == 0 {
			return n, nil
		}
		select {
		case <-c.appended:
		case <-c.lease.Lost():
		case <-ctx.Done():
		}
	}
}

// read is Fetch without the waiting.
func (c *cursor) read(dst []backend.Record, bytes int) int {
	c.mu.Lock()
	defer c.mu.Unlock()
	log, n, bodyBytes := c.log(), 0, 0
	for ; n < len(dst) && c.passed.first() < int64(len(log)); n++ {
		pos := c.passed.first()
		if bytes -= log[pos].Size(); bytes < 0 && n > 0 {
			break
		}
		dst[n] = backend.Record{Message: log[pos], Pos: pos}
		bodyBytes += len(log[pos].Body)
		c.passed.advance()
	}
	bodies := make([]byte, 0, bodyBytes)
	for i := range n {
		bodies = detach(&dst[i].Message, bodies)
	}
	return n
}

func (c *cursor) Commit(_ context.Context, through int64, except []int64) (bool, error) {
	settled, exact := progress{through + 1, except}, true
	if c.offsetOnly && len(except) > 0 {
		settled, exact = progress{next: except[0]}, false
	}
	c.group.mu.Lock()
	defer c.group.mu.Unlock()
	if err := c.err(); err != nil {
		return false, err
	}
	s := &c.group.seats[c.partition]
	s.committed = s.committed.union(settled)
	return exact, nil
}

// Newest leaves out a tail that earlier owners settled, since Fetch skips it.
func (c *cursor) Newest(context.Context) (int64, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if length := int64(len(c.log())); c.passed.next < length {
		return length - 1, c.err()
	}
	if gaps := c.passed.gaps; len(gaps) > 0 {
		return gaps[len(gaps)-1], c.err()
	}
	return -1, c.err()
}

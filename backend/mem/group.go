package mem

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/orderedmq/orderedmq/backend"
	"github.com/orderedmq/orderedmq/internal/wait"
)

// group shares a topic's partitions among its members.
type group struct {
	topic *topic

	mu      sync.Mutex
	members []*member // in the order of joining, without those that are leaving
	seats   []seat    // by partition
}

// seat is a group's state in one partition.
type seat struct {
	assignee  *member // who should own the partition; nil in an empty group
	owner     *member // who does, until its call of Own returns
	lease     *backend.Lease
	committed progress
}

type member struct {
	own        func(backend.Claim)
	offsetOnly bool
	evicted    wait.Signal
	claims     sync.WaitGroup
}

func (g *group) join(ctx context.Context, spec backend.Member, offsetOnly bool) error {
	m := &member{own: spec.Own, offsetOnly: offsetOnly, evicted: wait.NewSignal()}
	spec.Joined(true)
	defer spec.Joined(false)

	g.change(func() { g.members = append(g.members, m) })
	if g.topic.err() == nil {
		select {
		case <-ctx.Done():
		case <-m.evicted:
		}
	}
	g.change(func() { g.members = slices.DeleteFunc(g.members, func(other *member) bool { return other == m }) })
	m.claims.Wait()
	if ctx.Err() != nil {
		return nil
	}
	return g.topic.err()
}

// evict ends the memberships in a deleted topic.
func (g *group) evict() {
	g.mu.Lock()
	defer g.mu.Unlock()
	for _, m := range g.members {
		m.evicted.Poke()
	}
	for _, s := range g.seats {
		if s.lease != nil {
			s.lease.Lose()
		}
	}
}

// change edits the list of members, and rebalances.
func (g *group) change(edit func()) {
	g.mu.Lock()
	defer g.mu.Unlock()
	edit()
	g.assignLocked()
	for p := range g.seats {
		g.handOverLocked(p)
	}
}

// assignLocked evens out the members' shares, and moves as few partitions as possible.
func (g *group) assignLocked() {
	held := map[*member]int{}
	for _, s := range g.seats {
		held[s.assignee]++
	}
	// Shares differ by at most one, and the larger ones go to those who hold most.
	ranked := slices.Clone(g.members)
	slices.SortStableFunc(ranked, func(a, b *member) int { return cmp.Compare(held[b], held[a]) })
	room := map[*member]int{}
	for rank, m := range ranked {
		room[m] = (len(g.seats) + len(ranked) - 1 - rank) / len(ranked)
	}
	var free []*seat
	for p := range g.seats {
		if s := &g.seats[p]; room[s.assignee] > 0 {
			room[s.assignee]--
		} else {
			s.assignee = nil
			free = append(free, s)
		}
	}
	for _, m := range ranked {
		for _, s := range free[:room[m]] {
			s.assignee = m
		}
		free = free[room[m]:]
	}
}

// handOverLocked takes the next step towards partition p's assignee owning it.
func (g *group) handOverLocked(p int) {
	s := &g.seats[p]
	switch {
	case s.owner == s.assignee:
	case s.owner != nil:
		s.lease.Revoke()
	case g.topic.err() == nil:
		// Members cannot lose touch with this broker, so a lease needs no renewal.
		s.owner, s.lease = s.assignee, backend.NewLease(time.Now().Add(math.MaxInt64))
		m, c := s.owner, newCursor(g, p, *s)
		m.claims.Go(func() { g.serve(m, c) })
	}
}

func (g *group) serve(m *member, c *cursor) {
	stop := g.topic.partitions[c.partition].watch(c.appended)
	m.own(backend.Claim{
		Partition: c.partition,
		Log:       fmt.Sprintf("%s-%d", g.topic.id, c.partition),
		Lease:     c.lease,
		Cursor:    c,
	})
	stop()

	g.mu.Lock()
	defer g.mu.Unlock()
	c.lease.Lose()
	s := &g.seats[c.partition]
	s.owner, s.lease = nil, nil
	g.handOverLocked(c.partition)
}

func (g *group) lag() []backend.Lag {
	g.mu.Lock()
	defer g.mu.Unlock()
	lags := make([]backend.Lag, len(g.seats))
	for p, s := range g.seats {
		lags[p].Messages = s.committed.backlog(len(g.topic.partitions[p].snapshot()))
	}
	return lags
}

package kafka

import (
	"context"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/orderedmq/orderedmq/backend"
	"github.com/orderedmq/orderedmq/internal/wait"
)

// member is one call of Join. It speaks the cooperative form of the classic
// group protocol. A rebalance never waits for a drain: the member rejoins at
// once and reports what it holds, the leader withholds the partitions that are
// to move, and the member rejoins once more when it has let them go.
//
// Heartbeats, rebalances and commits each have a goroutine, since the
// coordinator may keep any of them waiting. Join's own hands out the claims.
type member struct {
	backend.Member
	conn        *conn
	coordinator *coordinator
	topic       *watcher
	fetcher     *fetcher
	log         *slog.Logger

	stop    context.CancelCauseFunc // Makes the member drain and leave.
	changed wait.Signal             // Wakes Join.
	rejoin  wait.Signal             // Wakes rebalanceLoop.
	commits chan *commit
	owners  sync.WaitGroup

	mu       sync.Mutex
	identity identity
	// settled is when the coordinator last saw no rebalance pending.
	settled time.Time
	// until is when the coordinator could, at the earliest, evict the member.
	until      time.Time
	rebalances bool // The member is rejoining, or about to.
	leaving    bool
	// term counts the changes of assigned.
	term     int
	assigned map[int32]bool
	// held is what the group takes the member to hold. It covers assigned and
	// every claim with a valid lease.
	held   map[int32]bool
	claims map[int32]*backend.Lease // Those whose Own is running.
	latest map[int32]*commit        // The newest commit of each claim that has one.
}

// identity is how the coordinator knows a member.
type identity struct {
	id         string
	generation int32 // noGeneration until it has joined one.
}

const noGeneration = -1

// Join implements [backend.Conn]. Once it has found the topic, it gives up only
// on a fatal error.
func (c *conn) Join(ctx context.Context, bm backend.Member) error {
	coordinator, err := c.coordinator(bm.Group)
	if err != nil {
		return err
	}
	topic, err := c.watch(ctx, bm.Topic)
	if ctx.Err() != nil {
		return nil
	}
	if err != nil {
		return prefixed(err)
	}

	// The session outlives ctx, to keep the leases through the drain.
	session, endSession := context.WithCancel(context.WithoutCancel(ctx))
	running, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	m := &member{
		Member: bm, conn: c, coordinator: coordinator, topic: topic,
		fetcher: newFetcher(session, c, topic),
		log:     c.log.With("topic", bm.Topic.Name, "group", bm.Group),
		stop:    stop, changed: wait.NewSignal(), rejoin: wait.NewSignal(), commits: make(chan *commit),
		identity: identity{generation: noGeneration}, rebalances: true,
		claims: map[int32]*backend.Lease{}, latest: map[int32]*commit{},
	}
	var loops sync.WaitGroup
	loops.Go(func() { topic.run(session, stop) })
	loops.Go(func() { m.heartbeatLoop(session) })
	loops.Go(func() { m.rebalanceLoop(session) })
	loops.Go(func() { m.commitLoop(session) })

	m.claimLoop(running)
	m.drain()
	endSession()
	loops.Wait()
	m.fetcher.polls.Wait()
	m.leave(context.WithoutCancel(ctx))
	m.Joined(false)

	if err := context.Cause(running); ctx.Err() == nil {
		return fmt.Errorf("kafka: group %q: %w", bm.Group, err)
	}
	return nil
}

// claimLoop starts an owner for each assigned partition that has none.
func (m *member) claimLoop(ctx context.Context) {
	ticker := time.NewTicker(m.heartbeatInterval())
	defer ticker.Stop()
	for {
		m.mu.Lock()
		m.handOverLocked()
		confirmed, term := time.Now().Before(m.until), m.term
		var vacant []int32
		for partition := range m.assigned {
			if m.claims[partition] == nil {
				vacant = append(vacant, partition)
			}
		}
		m.mu.Unlock()

		if confirmed && len(vacant) > 0 {
			m.report(ctx, "reading the group's commits", m.claim(ctx, vacant, term))
		}
		m.Joined(confirmed)
		select {
		case <-ticker.C:
		case <-m.changed:
		case <-ctx.Done():
			return
		}
	}
}

// claim starts owners for partitions that were assigned in the given term.
func (m *member) claim(ctx context.Context, partitions []int32, term int) error {
	l := m.topic.layout()
	committed, err := m.coordinator.committed(ctx, l, partitions)
	if err != nil {
		return err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.term != term || !time.Now().Before(m.until) {
		return nil // Somebody else may have committed since.
	}
	for _, partition := range partitions {
		c := newCursor(m, partition, backend.NewLease(m.until))
		m.claims[partition] = c.lease
		m.fetcher.add(c.inbox)
		start, resumes := committed[partition]
		if resumes {
			metadata, _ := start.Metadata(l.log(), maxMetadata)
			m.rememberLocked(commit{partition: partition, lease: c.lease, offset: start.Offset, metadata: metadata})
		}
		m.owners.Go(func() {
			defer m.release(c)
			if resumes {
				c.resume(start)
			}
			m.Own(backend.Claim{Partition: int(partition), Log: l.log(), Lease: c.lease, Cursor: c})
		})
	}
	return nil
}

func (m *member) release(c *cursor) {
	c.lease.Lose()
	m.fetcher.remove(c.inbox)
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.claims, c.partition)
	delete(m.latest, c.partition)
	if m.assigned[c.partition] {
		return // The next tick offers it again.
	}
	for partition := range m.claims {
		if !m.assigned[partition] {
			return // Drains that end before the next tick share a rebalance.
		}
	}
	m.changed.Poke()
}

// drain revokes every claim and waits for the owners. Meanwhile it hands over
// the partitions that are done, so that one slow handler delays no others.
func (m *member) drain() {
	m.mu.Lock()
	m.leaving = true
	m.assignLocked(nil)
	m.mu.Unlock()

	ticker := time.NewTicker(m.heartbeatInterval())
	defer ticker.Stop()
	for ticked := false; ; {
		m.mu.Lock()
		done := len(m.claims) == 0
		if ticked && !done {
			m.handOverLocked()
		}
		m.mu.Unlock()
		if done {
			m.owners.Wait()
			return
		}
		select {
		case <-ticker.C:
			ticked = true
		case <-m.changed:
		}
	}
}

// assignLocked revokes the claims that a new assignment leaves out.
func (m *member) assignLocked(assigned map[int32]bool) {
	m.assigned = assigned
	m.term++
	for partition, lease := range m.claims {
		if !assigned[partition] {
			lease.Revoke()
		}
	}
	m.changed.Poke()
}

// loseLocked ends every claim at once: others may own them already.
func (m *member) loseLocked() {
	for _, lease := range m.claims {
		lease.Lose()
	}
	m.until = time.Time{}
	m.assignLocked(nil)
}

func (m *member) holdsLocked(partition int32) bool {
	lease := m.claims[partition]
	return m.assigned[partition] || lease != nil && lease.Valid()
}

// handOverLocked rejoins if the group still waits for a partition that is free.
func (m *member) handOverLocked() {
	for partition := range m.held {
		if !m.holdsLocked(partition) {
			m.rejoinLocked()
			return
		}
	}
}

func (m *member) rejoinLocked() {
	if !m.rebalances {
		m.rebalances = true
		m.rejoin.Poke()
	}
}

// report stops the member on a fatal error. Others are tried again.
func (m *member) report(ctx context.Context, doing string, err error) {
	switch {
	case err == nil || ctx.Err() != nil:
	case backend.Fatal(err):
		m.stop(err)
	default:
		m.log.DebugContext(ctx, "kafka: "+doing+" failed", "error", err)
	}
}

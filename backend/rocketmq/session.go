package rocketmq

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/orderedmq/orderedmq/backend"
	"github.com/orderedmq/orderedmq/backend/rocketmq/internal/remoting"
	"github.com/orderedmq/orderedmq/internal/wait"
)

const (
	// maxLease keeps leases far shorter than a lock's usual minute, because a
	// broker that restarts forgets its locks.
	maxLease = 8 * time.Second
	// restartTime is less than any broker takes to restart. For that long after
	// its last answer, its locks certainly stand.
	restartTime = 2500 * time.Millisecond

	renewEvery     = time.Second
	retryEvery     = 200 * time.Millisecond
	heartbeatEvery = 30 * time.Second
	// leaveTimeout bounds the goodbye to a broker that does not answer.
	leaveTimeout = 2 * time.Second
)

// session keeps a member in its group on one broker, and holds the locks of its
// share there. It follows the protocol of RocketMQ's orderly listeners.
type session struct {
	*member
	broker string
	lease  time.Duration
	wake   wait.Signal
	link   atomic.Pointer[remoting.Conn] // the latest connection, which may have failed
	owners sync.WaitGroup

	// Only run uses these.
	address   string
	connected bool
	confirmed time.Time // when the last renewal that was answered was sent
	doubted   time.Time // when the connection failed, until the next renewal
	notBefore time.Time // no claim starts earlier
	beaten    time.Time // the last heartbeat
	called    time.Time // the last roll call
	known     []string  // our members at that time
	absent    map[string]bool
	share     map[queue]bool
	locked    map[queue]bool // what the broker may have granted

	claimsMu sync.Mutex // guards the fields below
	claims   map[queue]*backend.Lease
	leaving  bool
}

func newSession(m *member, broker string) *session {
	return &session{
		member: m, broker: broker, lease: min(m.conn.lockTTL*4/5, maxLease), wake: wait.NewSignal(),
		locked: map[queue]bool{}, claims: map[queue]*backend.Lease{},
	}
}

// peer sends a request on the session's connection.
func (s *session) peer(ctx context.Context, request remoting.Command) (*remoting.Command, error) {
	return s.link.Load().Do(ctx, request, maxLease)
}

// run returns once ctx has ended and all claims have been returned.
func (s *session) run(ctx context.Context) {
	work, abort := context.WithCancel(context.WithoutCancel(ctx))
	drained := make(chan struct{})
	var drainer sync.WaitGroup
	defer drainer.Wait()
	defer abort()
	drainer.Go(func() {
		<-ctx.Done()
		s.revokeAll()
		s.owners.Wait()
		close(drained)
		wait.Sleep(work, leaveTimeout)
		abort()
	})

	for failing := false; ; {
		pause := min(renewEvery, s.lease/4)
		err := s.round(work, ctx.Err() != nil)
		switch {
		case backend.Fatal(err):
			s.fail(err)
		case err != nil && !failing && ctx.Err() == nil:
			s.conn.log.Warn("rocketmq: out of touch with a broker; retrying", "broker", s.broker, "group", s.group, "error", err)
		}
		if failing = err != nil; failing {
			s.route.stale.Poke()
		}
		s.setInTouch(s.broker, !failing)
		if failing || s.waiting() {
			pause = min(pause, retryEvery)
		}

		var failed <-chan struct{}
		if s.connected {
			failed = s.link.Load().Done()
		}
		select {
		case <-drained:
			s.leave(work)
			return
		case <-failed:
			s.disconnect()
			if failing { // A proxy accepts connections for a broker that is down.
				wait.Sleep(work, pause)
			}
		case <-s.wake:
		case <-time.After(pause):
		}
	}
}

// round brings the claims in line with the member's share, and renews them.
func (s *session) round(ctx context.Context, leaving bool) error {
	address, err := s.route.address(s.broker)
	if err == nil {
		err = s.connect(ctx, address)
	}
	if !s.connected {
		return err
	}
	if leaving {
		s.share = nil
	} else if err == nil {
		err = s.rebalance(ctx)
	}
	return cmp.Or(err, s.renew(ctx), s.release(ctx))
}

func (s *session) connect(ctx context.Context, address string) error {
	if s.connected && address != s.address { // A new master knows nothing of the old one's locks.
		s.confirmed = time.Time{}
		s.disconnect()
	}
	if s.connected {
		return nil
	}
	link, err := s.conn.dial(ctx, address, s.wake.Poke)
	if err != nil {
		return err
	}
	s.link.Store(link)
	s.address, s.connected, s.beaten = address, true, time.Time{}
	return nil
}

// disconnect cuts the leases short. Locks outlive a connection, so the claims
// go on if the broker is back before it can have restarted.
func (s *session) disconnect() {
	if s.doubted.IsZero() {
		s.doubted = time.Now()
	}
	s.claimsMu.Lock()
	for _, lease := range s.claims {
		lease.Renew(s.confirmed.Add(min(s.lease, restartTime)))
	}
	s.claimsMu.Unlock()
	s.link.Load().Close()
	s.connected = false
}

// rebalance works out the member's share.
func (s *session) rebalance(ctx context.Context) error {
	r, err := s.attend(ctx)
	if err != nil {
		return err
	}
	if len(s.absent) > 0 || time.Since(s.called) >= s.conn.lockTTL/4 {
		// A newcomer may not have locked anything yet, so it is called next time.
		others := slices.DeleteFunc(slices.Clone(r.ours), func(id string) bool { return id == s.id || !slices.Contains(s.known, id) })
		absent, err := s.rollCall(ctx, s.peer, others)
		if err != nil {
			return err
		}
		s.absent, s.known, s.called = absent, r.ours, time.Now()
	}
	divided := s.route.layout
	if running := s.route.latest.Load().running; r.mixed() && running.index(s.broker) >= 0 {
		divided = running // Other clients leave out the brokers that are down.
	}
	s.share = r.share(s.id, divided.sorted().queues(s.route.topic), s.absent)
	maps.DeleteFunc(s.share, func(q queue, _ bool) bool { return q.BrokerName != s.broker })
	return nil
}

// attend returns the group's members, after making sure that this is one of them.
func (s *session) attend(ctx context.Context) (roster, error) {
	r, err := s.roster(ctx, s.peer)
	if err == nil {
		err = s.checkTopics(ctx, s.peer, r)
	}
	// A listener's client sends the heartbeats itself.
	if err != nil || s.listener != nil || slices.Contains(r.ours, s.id) && time.Since(s.beaten) < heartbeatEvery {
		return r, err
	}
	// A broker ignores the heartbeat for a group that it will not create, but
	// also loses one that meets the last member's leaving.
	for range 3 {
		if err := s.heartbeat(ctx, s.peer); err != nil {
			return r, err
		}
		s.beaten = time.Now()
		if r, err = s.roster(ctx, s.peer); err != nil || slices.Contains(r.ours, s.id) {
			return r, err
		}
	}
	return r, s.createGroup(ctx, s.peer)
}

// renew locks the share and what is still being drained, and updates the claims.
func (s *session) renew(ctx context.Context) error {
	s.claimsMu.Lock()
	wanted := slices.Collect(maps.Keys(s.share))
	for q, lease := range s.claims {
		if !s.share[q] {
			lease.Revoke()
			wanted = append(wanted, q)
		}
	}
	s.claimsMu.Unlock()
	for _, q := range wanted {
		s.locked[q] = true
	}

	sent := time.Now()
	held, err := lock(ctx, s.peer, s.group, s.id, append(wanted, s.presence(s.id))...)
	if err != nil {
		return err
	}
	if !s.doubted.IsZero() && time.Since(s.confirmed) > restartTime {
		// If the broker has restarted, a member that has not noticed yet still
		// trusts the lock that is now granted to this one.
		s.notBefore = s.doubted.Add(s.lease)
	}
	s.confirmed, s.doubted = sent, time.Time{}

	s.claimsMu.Lock()
	for _, q := range wanted {
		switch lease := s.claims[q]; {
		case lease != nil && held[q]:
			lease.Renew(sent.Add(s.lease))
		case lease != nil:
			lease.Lose()
		case held[q] && s.share[q] && !s.leaving && sent.After(s.notBefore):
			lease = backend.NewLease(sent.Add(s.lease))
			s.claims[q] = lease
			s.owners.Go(func() { s.claim(ctx, q, lease) })
		}
	}
	s.claimsMu.Unlock()
	if !held[s.presence(s.id)] {
		return s.reappear(ctx, s.peer)
	}
	return nil
}

// release unlocks the queues that are neither in the share nor claimed.
func (s *session) release(ctx context.Context) error {
	s.claimsMu.Lock()
	spare := slices.DeleteFunc(slices.Collect(maps.Keys(s.locked)), func(q queue) bool { return s.share[q] || s.claims[q] != nil })
	s.claimsMu.Unlock()
	if len(spare) == 0 {
		return nil
	}
	if err := unlock(ctx, s.peer, s.group, s.id, spare...); err != nil {
		return err
	}
	for _, q := range spare {
		delete(s.locked, q)
	}
	// RocketMQ's clients would try again only after up to 20 s.
	s.prompt(ctx)
	return nil
}

// prompt makes all members rebalance. They also do so unasked, if it fails.
func (s *session) prompt(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, s.lease/4)
	defer cancel()
	if address, err := s.route.address(s.broker); err == nil {
		_ = s.unregister(ctx, s.conn.at(address)) // not on the connection that is a member
	}
}

// waiting reports whether a queue of the share has no claim yet.
func (s *session) waiting() bool {
	s.claimsMu.Lock()
	defer s.claimsMu.Unlock()
	for q := range s.share {
		if s.claims[q] == nil {
			return true
		}
	}
	return false
}

// claim offers a locked queue to the engine, and returns it afterwards.
func (s *session) claim(ctx context.Context, q queue, lease *backend.Lease) {
	err := s.offer(ctx, q, lease)
	lease.Lose()
	s.claimsMu.Lock()
	delete(s.claims, q)
	s.claimsMu.Unlock()
	switch {
	case err == nil:
		s.wake.Poke()
	case backend.Fatal(err):
		s.fail(err)
	default:
		s.conn.log.Warn("rocketmq: no start offset; retrying", "broker", s.broker, "queue", q.QueueId, "error", err)
	}
}

func (s *session) offer(ctx context.Context, q queue, lease *backend.Lease) error {
	c, err := openCursor(ctx, s, q, lease)
	if err != nil {
		return err
	}
	defer c.discardPulls()
	claim := backend.Claim{Partition: slices.Index(s.route.queues, q), Log: c.String(), Lease: lease, Cursor: c}
	if s.listener != nil {
		f := s.listener.attach(ctx, c)
		defer s.listener.detach(ctx, f)
		claim.Cursor, claim.Capacity = f, listenerCapacity
	}
	s.own(claim)
	return nil
}

func (s *session) revokeAll() {
	s.claimsMu.Lock()
	defer s.claimsMu.Unlock()
	s.leaving = true
	for _, lease := range s.claims {
		lease.Revoke()
	}
}

// leave frees the locks and the share. If that fails, they expire.
func (s *session) leave(ctx context.Context) {
	defer s.setInTouch(s.broker, false)
	if s.link.Load() == nil {
		return
	}
	if s.link.Load().Err() != nil {
		s.disconnect()
	}
	if s.connect(ctx, s.address) != nil {
		return
	}
	defer s.disconnect()
	if unlock(ctx, s.peer, s.group, s.id, append(slices.Collect(maps.Keys(s.locked)), s.presence(s.id))...) == nil {
		_ = s.unregister(ctx, s.peer)
	}
}

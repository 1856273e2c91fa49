package rabbitmq

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strconv"
	"sync"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/orderedmq/orderedmq/backend"
	"github.com/orderedmq/orderedmq/internal/wait"
)

const (
	// pollInterval paces the looks at the roster and at partitions that are taken.
	pollInterval = 100 * time.Millisecond
	// releaseTimeout bounds leaving the group, once the owners have returned.
	releaseTimeout = 3 * time.Second
)

var errLeaseExpired = errors.New("RabbitMQ did not answer before the lease ended")

// member is one stay in a group. Everything that it holds on the broker
// belongs to its link, so one round trip confirms all of its claims.
type member struct {
	conn  *conn
	group group
	own   func(backend.Claim)
	log   *slog.Logger
	link  *link
	// term is the length of a lease. The broker drops a silent link after two
	// heartbeats at the earliest.
	term time.Duration
	fail context.CancelCauseFunc // makes Join return

	workers sync.WaitGroup
	owners  sync.WaitGroup // the calls of own; grows under mu, until leaving

	mu      sync.Mutex
	leaving bool
	until   time.Time
	leases  map[*backend.Lease]struct{}
}

// Join implements [backend.Conn].
func (c *conn) Join(ctx context.Context, bm backend.Member) error {
	g := topic{bm.Topic}.group(bm.Group)
	if err := g.readable(); err != nil {
		return err
	}
	stay, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	l, err := c.dial(stay, "consumer "+g.Name+" "+g.name)
	if err == nil {
		m := &member{
			conn: c, group: g, own: bm.Own, log: c.target.Logger.With("topic", g.Name, "group", g.name),
			link: l, term: l.Config.Heartbeat * 3 / 2, fail: fail, leases: map[*backend.Lease]struct{}{},
		}
		err = m.run(stay, bm.Joined)
	}
	if ctx.Err() != nil {
		return nil
	}
	return err
}

func (m *member) run(ctx context.Context, joined func(bool)) error {
	var keeper sync.WaitGroup
	defer m.workers.Wait()
	defer keeper.Wait()
	defer m.link.close(context.WithoutCancel(ctx))

	if err := m.checkContract(ctx); err != nil {
		return err
	}
	m.until = time.Now().Add(m.term) // The next round trip confirms it.
	ch, err := await(ctx, m.link, m.link.Channel)
	if err != nil {
		return err
	}
	alive := backend.NewLease(m.until)
	m.leases[alive] = struct{}{}
	keeper.Go(func() { m.renew(ch) })
	keeper.Go(func() { m.watch(alive) })
	m.workers.Go(func() { m.balance(ctx) })

	joined(true)
	<-ctx.Done()
	joined(false)
	m.mu.Lock()
	m.leaving = true
	m.mu.Unlock()
	m.owners.Wait()
	overdue := time.AfterFunc(releaseTimeout, m.link.abort)
	defer overdue.Stop()
	m.workers.Wait()
	return context.Cause(ctx)
}

// checkContract verifies the numbers that order depends on. A quorum queue
// returns a dead consumer's messages behind those that were returned earlier,
// so a consumer with a smaller prefetch than its predecessor would rotate them.
func (m *member) checkContract(ctx context.Context) error {
	g := m.group
	if g.foreign() {
		return nil
	}
	switch err := findExchange(ctx, m.link, g.countMark(g.Partitions)); {
	case missing(err):
		return topicGone(g.Name, err)
	case err != nil || g.Existing:
		return err
	}
	err := pin(ctx, m.link, g.prefetchMark(), g.prefetchMark()+"."+strconv.Itoa(m.conn.prefetch))
	if replied(err, amqp.PreconditionFailed, "") {
		return g.invalid("group %q has another prefetch than this URL's %d (%v); "+
			"to change it, drain and stop the group, then delete exchange %q", g.name, m.conn.prefetch, err, g.prefetchMark())
	}
	return err
}

// renew extends the leases for as long as the broker answers.
func (m *member) renew(ch *amqp.Channel) {
	for wait.Sleep(m.link.life, m.term/6) {
		until := time.Now().Add(m.term)
		if ping(ch) != nil {
			m.link.abort()
			return
		}
		m.mu.Lock()
		if time.Now().Before(m.until) { // A lease that has run out stays so.
			m.until = until
			for lease := range m.leases {
				lease.Renew(until)
			}
		}
		m.mu.Unlock()
	}
}

// watch ends the claims when the link or its lease ends.
func (m *member) watch(alive *backend.Lease) {
	cause := errLeaseExpired
	select {
	case <-alive.Lost():
	case <-m.link.life.Done():
		cause = context.Cause(m.link.life)
	}
	m.mu.Lock()
	m.until = time.Time{}
	for lease := range m.leases {
		lease.Lose()
	}
	m.mu.Unlock()
	m.fail(cause)
	m.link.abort()
}

// grant returns a lease that is revoked when ctx ends, and a function to call
// when its owner has returned. It returns nil if it is too late for that.
func (m *member) grant(ctx context.Context) (*backend.Lease, func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.leaving || ctx.Err() != nil || !time.Now().Before(m.until) {
		return nil, nil
	}
	lease := backend.NewLease(m.until)
	m.leases[lease] = struct{}{}
	m.owners.Add(1)
	stop := context.AfterFunc(ctx, lease.Revoke)
	return lease, func() {
		stop()
		lease.Lose()
		m.mu.Lock()
		defer m.mu.Unlock()
		delete(m.leases, lease)
		m.owners.Done()
	}
}

// balance runs a worker for each partition that is the member's share.
func (m *member) balance(ctx context.Context) {
	if m.group.Existing { // With nothing to meet in, the first to come reads a queue.
		for p := range m.group.Partitions {
			m.workers.Go(func() { m.serve(ctx, p) })
		}
		return
	}
	type worker struct {
		stop context.CancelFunc
		done chan struct{}
	}
	workers := map[int]worker{}
	r := newRoster(m)
	defer r.leave() // At once, so that each partition moves as soon as it is released.
	for {
		mine, err := r.next(ctx)
		if err != nil {
			m.fail(fmt.Errorf("finding the group's members: %w", err))
			return
		}
		for p := range m.group.Partitions {
			w, running := workers[p]
			switch {
			case running:
				if !mine(p) {
					w.stop()
				}
				select {
				case <-w.done:
					delete(workers, p)
				default:
				}
			case mine(p):
				ctx, stop := context.WithCancel(ctx)
				w := worker{stop, make(chan struct{})}
				workers[p] = w
				m.workers.Go(func() {
					defer close(w.done)
					defer stop()
					m.serve(ctx, p)
				})
			}
		}
	}
}

package rocketmq

import (
	"context"
	"crypto/rand"
	"fmt"
	"hash/fnv"
	"os"
	"regexp"
	"sync"

	"github.com/orderedmq/orderedmq/backend"
)

// member is one call of Join. Each broker has its own list of members and its
// own locks, so it gets a session of its own, and one that is down holds up no other.
type member struct {
	conn     *conn
	route    *route
	group    string
	id       string
	existing bool
	own      func(backend.Claim)
	listener *listener // nil unless consume=listener
	sessions []*session
	cancel   context.CancelFunc

	mu      sync.Mutex // guards the fields below, and serialises joined
	joined  func(bool)
	inTouch map[string]bool
	err     error
}

func (c *conn) Join(ctx context.Context, spec backend.Member) error {
	err := c.join(ctx, spec)
	if ctx.Err() != nil && !backend.Fatal(err) {
		return nil
	}
	return err
}

func (c *conn) join(ctx context.Context, spec backend.Member) error {
	group, err := c.groupName(spec.Group)
	if err != nil {
		return err
	}
	r, err := c.route(ctx, spec.Topic)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	m := &member{
		conn: c, route: r, group: group, id: newMemberID(r.topic, c.listen), existing: spec.Topic.Existing,
		own: spec.Own, cancel: cancel, joined: spec.Joined, inTouch: map[string]bool{},
	}
	for _, s := range r.layout {
		m.sessions = append(m.sessions, newSession(m, s.broker))
	}
	if err := m.admit(ctx); err != nil {
		return err
	}
	if c.listen {
		if m.listener, err = listen(ctx, m); err != nil {
			return err
		}
		defer m.listener.close()
		m.id = m.listener.id
	}

	var wg sync.WaitGroup
	wg.Go(func() { r.follow(ctx) })
	for _, s := range m.sessions {
		wg.Go(func() { s.run(ctx) })
	}
	wg.Wait()
	return m.err
}

// fail makes the member leave, and Join return err.
func (m *member) fail(err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.err == nil {
		m.err = err
	}
	m.cancel()
}

// setInTouch counts the member as joined while any of its brokers answers.
func (m *member) setInTouch(broker string, inTouch bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if inTouch == m.inTouch[broker] {
		return
	}
	if inTouch {
		m.inTouch[broker] = true
	} else {
		delete(m.inTouch, broker)
	}
	m.joined(len(m.inTouch) > 0)
}

// A broker lists the members of a group without saying what each one reads, so
// the ids of this driver say it themselves. The 1 is the format's version.
var memberID = regexp.MustCompile(`#ordmq1-(pull|listener)-([0-9a-f]{16})$`)

func newMemberID(topic string, listening bool) string {
	mode := "pull"
	if listening {
		mode = "listener"
	}
	host, _ := os.Hostname() // only a hint for operators
	return fmt.Sprintf("%s-%d-%s#ordmq1-%s-%s", host, os.Getpid(), rand.Text()[:12], mode, topicMark(topic))
}

func topicMark(topic string) string {
	h := fnv.New64a()
	h.Write([]byte(topic))
	return fmt.Sprintf("%016x", h.Sum64())
}

// Package netfault disturbs the connections that a client opens through its
// dialer. It knows no protocol, so it works with any broker or store.
package netfault

import (
	"bytes"
	"context"
	"errors"
	"maps"
	"net"
	"regexp"
	"slices"
	"sync"
	"time"
)

var errInjected = errors.New("connection broken on purpose")

// Network is the set of connections of one client. Its zero value is healthy.
type Network struct {
	mu      sync.Mutex
	conns   map[*conn]bool
	dialed  bool
	down    bool
	delay   time.Duration
	onDelay func()
	silent  bool
	trap    *trap
	late    []*conn
}

// trap catches the next request that matches.
type trap struct {
	match    func([]byte) bool
	withhold bool
	fired    func()
}

// Dial opens a connection that is subject to the network's faults.
func (n *Network) Dial(ctx context.Context, network, address string) (net.Conn, error) {
	inner, err := new(net.Dialer).DialContext(ctx, network, address)
	if err != nil {
		return nil, err
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.down {
		_ = inner.Close()
		return nil, &net.OpError{Op: "dial", Net: network, Err: errInjected}
	}
	if n.conns == nil {
		n.conns = map[*conn]bool{}
	}
	c := &conn{Conn: inner, network: n, closed: make(chan struct{})}
	n.conns[c], n.dialed = true, true
	return c, nil
}

// Dialed reports whether the client has ever opened a connection.
func (n *Network) Dialed() bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.dialed
}

// Open returns the number of connections that are open.
func (n *Network) Open() int {
	n.mu.Lock()
	defer n.mu.Unlock()
	return len(n.conns)
}

// Cut breaks every connection and returns their number.
func (n *Network) Cut() int {
	n.mu.Lock()
	conns := slices.Collect(maps.Keys(n.conns))
	n.mu.Unlock()
	for _, c := range conns {
		c.cut()
	}
	return len(conns)
}

// Down is Cut, and refuses new connections until Heal.
func (n *Network) Down() int {
	n.mu.Lock()
	n.down = true
	n.mu.Unlock()
	return n.Cut()
}

// Delay holds every write up by d until Heal, and calls fired at the first.
func (n *Network) Delay(d time.Duration, fired func()) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.delay, n.onDelay = d, sync.OnceFunc(fired)
}

// Silence stops all traffic without an error, as a pulled cable does. Heal then
// breaks the connections, whose peers have given up on them.
func (n *Network) Silence() {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.silent = true
}

// DropReply lets the next matching request through, and breaks its connection
// instead of delivering the reply.
func (n *Network) DropReply(match func([]byte) bool, fired func()) {
	n.setTrap(&trap{match: match, fired: fired})
}

// Withhold keeps the next matching request back and breaks its connection for
// the client only. Heal delivers the request, long after any retry of it.
func (n *Network) Withhold(match func([]byte) bool, fired func()) {
	n.setTrap(&trap{match: match, withhold: true, fired: fired})
}

func (n *Network) setTrap(t *trap) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.trap = t
}

// Heal ends every fault.
func (n *Network) Heal() {
	n.mu.Lock()
	silent, late := n.silent, n.late
	n.down, n.delay, n.trap, n.late = false, 0, nil, nil
	n.mu.Unlock()
	if silent {
		n.Cut()
		n.mu.Lock()
		n.silent = false
		n.mu.Unlock()
	}
	for _, c := range late {
		c.deliver()
	}
}

// Containing matches the requests that hold text, in any letter case and with no
// letter after it, so that "commit" spares READ COMMITTED. It also matches every
// TLS record, whose content it cannot see.
func Containing(text string) func([]byte) bool {
	word := regexp.MustCompile(`(?i)` + regexp.QuoteMeta(text) + `([^a-z]|$)`)
	return func(request []byte) bool {
		return bytes.HasPrefix(request, []byte{0x17, 0x03}) || word.Match(request)
	}
}

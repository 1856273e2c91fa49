package netfault

import (
	"io"
	"net"
	"os"
	"sync"
	"time"
)

// patience is how long a trapped connection waits for more: for the rest of a
// withheld request, or for the peer to act on a late one.
const patience = 200 * time.Millisecond

type conn struct {
	net.Conn
	network *Network

	closeOnce sync.Once
	closed    chan struct{}

	// The network's mutex guards these.
	dropReply   func() // reports that the reply was dropped
	withholding bool
	withheld    []byte
}

func (c *conn) Write(p []byte) (int, error) {
	n := c.network
	n.mu.Lock()
	if t := n.trap; t != nil && t.match(p) {
		n.trap = nil
		c.springLocked(t)
	}
	if c.withholding && !c.isClosed() {
		c.withheld = append(c.withheld, p...)
	}
	withholding, silent, delay, onDelay := c.withholding, n.silent, n.delay, n.onDelay
	n.mu.Unlock()

	switch {
	case c.isClosed():
		return 0, broken("write")
	case withholding || silent:
		return len(p), nil
	case delay > 0:
		onDelay()
		time.Sleep(delay)
	}
	return c.Conn.Write(p)
}

func (c *conn) springLocked(t *trap) {
	if !t.withhold {
		c.dropReply = t.fired
		return
	}
	c.withholding, c.network.late = true, append(c.network.late, c)
	time.AfterFunc(patience, func() {
		c.cut()
		t.fired()
	})
}

func (c *conn) Read(p []byte) (int, error) {
	for !c.isClosed() {
		size, err := c.Conn.Read(p)
		n := c.network
		n.mu.Lock()
		dropped, silent := c.dropReply, n.silent
		c.dropReply = nil
		n.mu.Unlock()
		switch {
		case dropped != nil:
			c.cut()
			dropped()
		case c.isClosed():
		case !silent || os.IsTimeout(err):
			return size, err
		case err != nil: // Not even the peer's goodbye gets through.
			<-c.closed
		}
	}
	return 0, broken("read")
}

func (c *conn) Close() error {
	c.cut()
	return nil
}

// cut ends the connection for the client, and for the peer too, unless a
// request is still to be delivered.
func (c *conn) cut() {
	c.closeOnce.Do(func() { close(c.closed) })
	n := c.network
	n.mu.Lock()
	defer n.mu.Unlock()
	if c.withholding {
		_ = c.SetReadDeadline(time.Now()) // Wakes the reader.
		return
	}
	delete(n.conns, c)
	_ = c.Conn.Close()
}

func (c *conn) deliver() {
	c.cut()
	c.network.mu.Lock()
	request := c.withheld
	delete(c.network.conns, c)
	c.network.mu.Unlock()
	_ = c.SetDeadline(time.Now().Add(patience))
	_, _ = c.Conn.Write(request)
	_, _ = io.Copy(io.Discard, c.Conn)
	_ = c.Conn.Close()
}

func (c *conn) isClosed() bool {
	select {
	case <-c.closed:
		return true
	default:
		return false
	}
}

func broken(op string) error { return &net.OpError{Op: op, Net: "tcp", Err: errInjected} }

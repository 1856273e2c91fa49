package brokers

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
)

// A Server is a running broker or store of one or more nodes. Its methods are
// safe for concurrent use.
type Server struct {
	release release
	opts    Options
	url     string

	dir     string
	janitor *guard // removes dir if this process dies
	ports   *portBlock

	nodes []*Node
	// support holds what the nodes find each other by: RocketMQ's name
	// servers, Redis's sentinels or Erlang's port mapper.
	support  []*Node
	security *Security

	closing  sync.Once
	closeErr error
}

// open holds the servers that are not closed. Otherwise the garbage collector
// would end one whose caller kept only its URL, by closing its guards' pipes.
var open sync.Map

// Start installs a server if need be, starts it, and returns once it serves.
// The context bounds only the start: the server runs until [Server.Close], or
// until this process ends.
func Start(ctx context.Context, kind Kind, opts Options) (*Server, error) {
	r, err := newRelease(kind, opts.Version, opts.Progress)
	if err != nil {
		return nil, err
	}
	if opts, err = opts.resolve(r.kind); err != nil {
		return nil, err
	}
	s := &Server{release: r, opts: opts}
	open.Store(s, nil)
	began := time.Now()
	if err := s.start(ctx); err != nil {
		return nil, errors.Join(fmt.Errorf("brokers: start %s: %w", r.kind, err), s.Close())
	}
	r.reportf("ready after %v", time.Since(began).Round(100*time.Millisecond))
	return s, nil
}

func (s *Server) start(ctx context.Context) (err error) {
	if s.dir, err = os.MkdirTemp(s.release.reachable(os.TempDir(), "/tmp"), "ordmq-"+string(s.release.kind)+"-"); err != nil {
		return err
	}
	// The pause lets the nodes, whose guards wake at the same time, die first.
	if s.janitor, err = startGuard(`sleep 1; rm -rf -- "$1"`, s.dir); err != nil {
		return err
	}
	if s.ports, err = reservePorts(); err != nil {
		return err
	}
	if s.opts.Secure {
		if s.security, err = newSecurity(s.dir); err != nil {
			return err
		}
	}
	return s.release.kind.product().start(ctx, s)
}

// URL returns the server's URL, with one comma-separated host for each node,
// name server or sentinel. It stays the same across restarts.
func (s *Server) URL() string { return s.url }

// Nodes returns the brokers or database nodes.
func (s *Server) Nodes() []*Node { return slices.Clone(s.nodes) }

// Node returns node i, counted from 0. Kafka knows it as broker i+1, RabbitMQ
// and RocketMQ by its [Node.Name].
func (s *Server) Node(i int) *Node { return s.nodes[i] }

// NameServer returns RocketMQ's name server i, counted from 0.
func (s *Server) NameServer(i int) *Node { return s.support[i] }

// Sentinel returns Redis's sentinel i, counted from 0.
func (s *Server) Sentinel(i int) *Node { return s.support[i] }

// Security returns the certificates and users of a server that was started
// with [Options.Secure], and nil for any other.
func (s *Server) Security() *Security { return s.security }

// Kill calls [Node.Kill] on every node. Like Stop and Restart, it leaves name
// servers and sentinels running.
func (s *Server) Kill() error { return each(s.nodes, (*Node).Kill) }

// Stop calls [Node.Stop] on every node.
func (s *Server) Stop() error { return each(s.nodes, (*Node).Stop) }

// Restart stops the nodes that still run, then starts all of them with the
// data and ports that they had.
func (s *Server) Restart(ctx context.Context) error {
	if err := s.Stop(); err != nil {
		return err
	}
	return startAll(ctx, s.nodes)
}

// Close ends all of the server's processes and deletes its data. Later calls
// return the first one's result.
func (s *Server) Close() error {
	s.closing.Do(func() {
		defer open.Delete(s)
		// Nodes go first, since RabbitMQ would replace a missing port mapper.
		s.closeErr = errors.Join(each(s.nodes, (*Node).close), each(s.support, (*Node).close), os.RemoveAll(s.dir))
		if s.janitor != nil {
			s.janitor.dismiss()
		}
		if s.ports != nil {
			s.closeErr = errors.Join(s.closeErr, s.ports.release())
		}
	})
	return s.closeErr
}

// newNode gives a node a port and names its folder, which [Node.write] creates.
func (s *Server) newNode(name string) *Node {
	return &Node{name: name, port: s.ports.take(), dir: filepath.Join(s.dir, name)}
}

// addNodes creates the nodes that the options ask for, numbered from 1.
func (s *Server) addNodes(nameFormat string) {
	for i := range s.opts.Nodes {
		s.nodes = append(s.nodes, s.newNode(fmt.Sprintf(nameFormat, i+1)))
	}
}

// startAll starts nodes together, as those of a cluster wait for each other.
func startAll(ctx context.Context, nodes []*Node) error {
	group, ctx := errgroup.WithContext(ctx)
	for _, n := range nodes {
		group.Go(func() error { return n.Restart(ctx) })
	}
	return group.Wait()
}

func each(nodes []*Node, do func(*Node) error) error {
	var group errgroup.Group
	for _, n := range nodes {
		group.Go(func() error { return do(n) })
	}
	return group.Wait()
}

func join(nodes []*Node, text func(*Node) string, separator string) string {
	texts := make([]string, len(nodes))
	for i, n := range nodes {
		texts[i] = text(n)
	}
	return strings.Join(texts, separator)
}

package brokers

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"syscall"
	"time"
)

// Both limits leave room for a machine that is far too busy.
const (
	startTimeout = 4 * time.Minute
	stopTimeout  = time.Minute
)

// A Node is one process of a [Server]. Its methods are safe for concurrent use.
type Node struct {
	name, dir                    string
	port, tlsPort, mutualTLSPort int

	command command
	// banner is what the node prints once it serves; probe, if set, then
	// blocks until the rest of the server agrees.
	banner string
	probe  func(context.Context) error
	// control is the product's own command-line tool, aimed at this node.
	control *command

	mu      sync.Mutex // guards the fields below, and is held while the node starts or stops
	process *process
	closed  bool
}

// Name returns the node's name. RabbitMQ and RocketMQ use the same one.
func (n *Node) Name() string { return n.name }

// Addr returns the host and port where the node serves without TLS.
func (n *Node) Addr() string { return address(n.port) }

// TLSAddr returns where a node of a secure server serves TLS with passwords.
func (n *Node) TLSAddr() string { return address(n.tlsPort) }

// MutualTLSAddr returns where a node of a secure RabbitMQ or Kafka accepts the
// client certificate in place of a password.
func (n *Node) MutualTLSAddr() string { return address(n.mutualTLSPort) }

// LogFile returns the file that holds the node's output.
func (n *Node) LogFile() string { return n.path("output.log") }

// Kill ends the node as a crash would, and waits until it is gone. Its data
// stays. Killing a node that is down does nothing.
func (n *Node) Kill() error {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.endLocked(n.command.crashSignal())
}

// Stop shuts the node down cleanly, and waits until it is gone.
func (n *Node) Stop() error {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.endLocked(n.command.stopSignal())
}

// Restart stops the node if it runs, starts it with the data and ports that it
// had, and returns once it serves.
func (n *Node) Restart(ctx context.Context) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.closed {
		return fmt.Errorf("%s: the server is closed", n.name)
	}
	if err := n.endLocked(n.command.stopSignal()); err != nil {
		return err
	}
	if err := n.startLocked(ctx); err != nil {
		return errors.Join(fmt.Errorf("%s: %w\n%s", n.name, err, tail(n.LogFile())), n.endLocked(n.command.crashSignal()))
	}
	return nil
}

// Control runs rabbitmqctl or redis-cli on the node and returns what it printed.
func (n *Node) Control(ctx context.Context, args ...string) (string, error) {
	if n.control == nil {
		return "", fmt.Errorf("%s: only RabbitMQ and Redis have a control tool", n.name)
	}
	return n.control.with(args...).run(ctx)
}

func (n *Node) startLocked(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, startTimeout)
	defer cancel()
	if err := os.MkdirAll(n.dir, 0o700); err != nil {
		return err
	}
	log, err := os.OpenFile(n.LogFile(), os.O_RDWR|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return err
	}
	defer log.Close()
	earlier, err := log.Stat()
	if err != nil {
		return err
	}
	if n.process, err = n.command.start(log); err != nil {
		return err
	}
	err = poll(ctx, func() (bool, error) {
		if n.process.exited() {
			return false, errors.Join(errors.New("exited while starting"), n.process.failure)
		}
		output, err := readFrom(log, earlier.Size())
		return bytes.Contains(output, []byte(n.banner)), err
	})
	if err != nil || n.probe == nil {
		return err
	}
	return n.probe(ctx)
}

func (n *Node) endLocked(signal syscall.Signal) error {
	if n.process == nil {
		return nil
	}
	err := n.process.end(signal)
	n.process = nil
	if err != nil {
		return fmt.Errorf("%s: %w", n.name, err)
	}
	return nil
}

func (n *Node) close() error {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.closed = true
	return n.endLocked(n.command.crashSignal())
}

func (n *Node) path(name string) string { return filepath.Join(n.dir, name) }

// write puts files, given by name, into the node's folder.
func (n *Node) write(files map[string]string) error { return writeFiles(n.dir, files) }

// listening is a probe for a node that prints nothing when it is ready.
func (n *Node) listening(ctx context.Context) error {
	return poll(ctx, func() (bool, error) { return accepts(ctx, n.port), nil })
}

package node

import (
	"context"
	"encoding/gob"
	"errors"
	"flag"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/exec"
	"sync"

	"github.com/orderedmq/orderedmq/conformance/internal/history"
)

// A child is this program again, with childVariable set. It reads a Spec and
// then commands from its standard input, and writes signals to descriptor 3.
const (
	childVariable = "ORDMQ_CONFORMANCE_CHILD"
	childFlag     = "ordmq.conformance.child"
	signalsFD     = 3
)

// A child must become a consumer after every driver's init function has run,
// and before the program does its usual work. A test binary parses its flags
// just then. A program that does not know the flag stops with a usage error.
func init() {
	if os.Getenv(childVariable) != "" {
		flag.BoolFunc(childFlag, "run as a consumer of the conformance suite", func(string) error {
			ServeIfChild()
			return nil
		})
	}
}

// ServeIfChild runs the consumer and exits if this process is a child.
func ServeIfChild() {
	if os.Getenv(childVariable) == "" {
		return
	}
	commands := gob.NewDecoder(os.Stdin)
	var spec Spec
	if err := commands.Decode(&spec); err != nil {
		fmt.Fprintf(os.Stderr, "%s is set, and no conformance suite is at the standard input: %v\n", childVariable, err)
		os.Exit(1)
	}
	// A signal is written before its sender goes on, so a kill loses none.
	var mu sync.Mutex
	signals := gob.NewEncoder(os.NewFile(signalsFD, "signals"))
	send := func(s signal) {
		mu.Lock()
		defer mu.Unlock()
		if signals.Encode(&s) != nil {
			os.Exit(1)
		}
	}
	w := newWorker(context.Background(), spec, slog.New(slog.NewTextHandler(os.Stderr, nil)), send)
	w.alone = true
	go func() {
		for c := Command(0); commands.Decode(&c) == nil; {
			w.obey(c)
		}
		os.Exit(1) // The parent is gone.
	}()
	if err := w.run(); err != nil {
		send(signal{Err: err.Error()})
	}
	os.Exit(0)
}

// Spawn runs a consumer in a child process, which is killed when ctx ends. The
// child's log goes to output.
func Spawn(ctx context.Context, spec Spec, output io.Writer, record func(history.Event)) (*Node, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	signals, childEnd, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer childEnd.Close()
	last := &tail{}
	cmd := exec.CommandContext(ctx, self, "-"+childFlag)
	cmd.Env = append(os.Environ(), childVariable+"=1", "GORACE=halt_on_error=1 atexit_sleep_ms=0")
	cmd.Stderr, cmd.ExtraFiles = io.MultiWriter(output, last), []*os.File{childEnd}
	stdin, err := cmd.StdinPipe()
	if err == nil {
		err = startDetached(cmd)
	}
	if err != nil {
		return nil, errors.Join(err, signals.Close())
	}

	// A write fails only if the child has ended, which Wait reports.
	commands := gob.NewEncoder(stdin)
	_ = commands.Encode(&spec)
	n := &Node{Name: spec.Name, record: record, process: cmd.Process, done: make(chan struct{})}
	n.command = func(c Command) { _ = commands.Encode(c) }
	go func() {
		defer close(n.done)
		defer signals.Close()
		n.listen(signals)
		if err := cmd.Wait(); err != nil && !n.killed.Load() {
			n.err = fmt.Errorf("its process ended with %w:\n%s", err, last.text)
		}
	}()
	return n, nil
}

func (n *Node) listen(pipe io.Reader) {
	for signals := gob.NewDecoder(pipe); ; {
		var s signal
		switch {
		case signals.Decode(&s) != nil:
			return
		case s.Err != "":
			n.err = errors.New(s.Err)
		default:
			n.receive(s)
		}
	}
}

// IsProcess reports whether the consumer can be killed and frozen.
func (n *Node) IsProcess() bool { return n.process != nil }

// Kill ends the consumer's process at once.
func (n *Node) Kill() error {
	n.killed.Store(true)
	return n.process.Kill()
}

// tail keeps the end of what is written to it.
type tail struct{ text []byte }

func (t *tail) Write(p []byte) (int, error) {
	const size = 8 << 10
	t.text = append(t.text, p...)
	t.text = t.text[max(0, len(t.text)-size):]
	return len(p), nil
}

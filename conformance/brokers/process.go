package brokers

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"syscall"
	"time"
)

// A command describes a program to run.
type command struct {
	args []string
	dir  string
	env  []string // nil inherits this process's
	user *account // nil is this process's
	// stop and crash replace SIGTERM and SIGKILL.
	stop, crash syscall.Signal
}

// An account is a user and group to run as.
type account struct{ uid, gid uint32 }

// isolated returns a command that works in dir and sees none of the user's
// own configuration, which could point it at other data or other ports.
func isolated(dir, program string, args ...string) command {
	path := filepath.Dir(program) + string(os.PathListSeparator) + os.Getenv("PATH")
	return command{
		args: append([]string{program}, args...),
		dir:  dir,
		env:  []string{"PATH=" + path, "HOME=" + dir, "TMPDIR=" + dir, "LANG=C.UTF-8"},
	}
}

func (c command) with(args ...string) command {
	c.args = slices.Concat(c.args, args)
	return c
}

func (c command) stopSignal() syscall.Signal  { return cmp.Or(c.stop, syscall.SIGTERM) }
func (c command) crashSignal() syscall.Signal { return cmp.Or(c.crash, syscall.SIGKILL) }

// start runs c in the process group of a new guard, which ends the group if
// this process dies.
func (c command) start(output *os.File) (*process, error) {
	g, err := startGuard(`kill -"$1" 0`, strconv.Itoa(int(c.crashSignal())))
	if err != nil {
		return nil, err
	}
	cmd := exec.Command(c.args[0], c.args[1:]...)
	cmd.Dir, cmd.Env = c.dir, c.env
	cmd.Stdout, cmd.Stderr = output, output
	if err := startInGroup(cmd, g.cmd.Process.Pid, c.user); err != nil {
		g.dismiss()
		return nil, err
	}
	return &process{handle: cmd.Process, guard: g}, nil
}

// run runs c to its end and returns what it printed.
func (c command) run(ctx context.Context) (string, error) {
	output, err := os.CreateTemp("", "ordmq-output-")
	if err != nil {
		return "", err
	}
	defer output.Close()
	if err := os.Remove(output.Name()); err != nil {
		return "", err
	}
	p, err := c.start(output)
	if err != nil {
		return "", err
	}
	err = cmp.Or(p.wait(ctx), p.failure)
	endErr := p.end(c.crashSignal())
	text, readErr := readFrom(output, 0)
	if err := errors.Join(err, endErr, readErr); err != nil {
		return string(text), fmt.Errorf("%s: %w\n%s", filepath.Base(c.args[0]), err, lastLines(string(text)))
	}
	return string(text), nil
}

// A process is a started command. It is polled rather than waited for, so that
// a running server adds no goroutine for a test's leak check to find.
type process struct {
	handle  *os.Process
	guard   *guard
	reaped  bool
	failure error // why it exited, unless that was success
}

func (p *process) exited() bool {
	if !p.reaped {
		p.reaped, p.failure = reap(p.handle.Pid)
	}
	return p.reaped
}

func (p *process) wait(ctx context.Context) error {
	return poll(ctx, func() (bool, error) { return p.exited(), nil })
}

// end sends the signal, waits for the exit, and kills whatever is left.
func (p *process) end(signal syscall.Signal) error {
	ctx, cancel := context.WithTimeout(context.Background(), stopTimeout)
	defer cancel()
	if !p.exited() {
		_ = p.handle.Signal(signal) // it may have exited since
	}
	late := p.wait(ctx) != nil
	p.guard.dismiss()
	err := errors.Join(p.wait(context.Background()), p.handle.Release())
	if late {
		return fmt.Errorf("killed, as it still ran %v after the signal %q", stopTimeout, signal)
	}
	return err
}

// A guard is a shell that leads a process group and runs a script once its
// input closes. Only this process holds the other end, so that happens when
// this process dies, however it dies.
type guard struct {
	cmd      *exec.Cmd
	lifeline io.Closer
}

func startGuard(script, argument string) (*guard, error) {
	cmd := exec.Command("/bin/sh", "-c", "read -r _; "+script, "ordmq-guard", argument)
	lifeline, err := cmd.StdinPipe()
	if err != nil {
		return nil, err
	}
	if err := startInGroup(cmd, 0, nil); err != nil {
		return nil, errors.Join(err, lifeline.Close())
	}
	return &guard{cmd: cmd, lifeline: lifeline}, nil
}

// dismiss kills the guard's whole group without running the script.
func (g *guard) dismiss() {
	killGroup(g.cmd.Process.Pid)
	_ = g.cmd.Wait() // reports the kill
	_ = g.lifeline.Close()
}

// poll calls done until it says so, fails, or the context ends.
func poll(ctx context.Context, done func() (bool, error)) error {
	for pause := time.Millisecond; ; pause = min(2*pause, 100*time.Millisecond) {
		if ok, err := done(); ok || err != nil {
			return err
		}
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(pause):
		}
	}
}

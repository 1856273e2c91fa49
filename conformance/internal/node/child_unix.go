//go:build unix

package node

import (
	"os/exec"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// Now reads a clock that all processes of the machine share, and that never
// goes back. Go's own monotonic readings count from the start of each process.
func Now() time.Duration {
	var now unix.Timespec
	if err := unix.ClockGettime(unix.CLOCK_MONOTONIC, &now); err != nil {
		panic(err)
	}
	return time.Duration(now.Nano())
}

// startDetached gives the child a process group of its own. Ctrl-C then reaches
// only the parent, and the system hangs up on a frozen child whose parent dies.
func startDetached(cmd *exec.Cmd) error {
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	return cmd.Start()
}

// Freeze suspends the consumer's process.
func (n *Node) Freeze() error { return n.process.Signal(syscall.SIGSTOP) }

// Thaw lets a frozen process go on.
func (n *Node) Thaw() error { return n.process.Signal(syscall.SIGCONT) }

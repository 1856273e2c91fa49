//go:build unix

package brokers

import (
	"errors"
	"fmt"
	"os/exec"
	"sync"
	"syscall"
)

// Go raises its own limit of open files but hands children the original, often
// 1024, unless the program has set one. RabbitMQ needs several for each queue.
var passOnFileLimit = sync.OnceFunc(func() {
	var limit syscall.Rlimit
	if syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit) == nil {
		_ = syscall.Setrlimit(syscall.RLIMIT_NOFILE, &limit)
	}
})

// startInGroup starts cmd in a process group; 0 makes a new one.
func startInGroup(cmd *exec.Cmd, group int, user *account) error {
	passOnFileLimit()
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pgid: group}
	if user != nil {
		cmd.SysProcAttr.Credential = &syscall.Credential{Uid: user.uid, Gid: user.gid}
	}
	return cmd.Start()
}

func killGroup(group int) { _ = syscall.Kill(-group, syscall.SIGKILL) }

// reap collects a child if it has exited, without blocking.
func reap(pid int) (exited bool, failure error) {
	var status syscall.WaitStatus
	reaped, err := syscall.Wait4(pid, &status, syscall.WNOHANG, nil)
	switch {
	case errors.Is(err, syscall.EINTR), err == nil && reaped == 0:
		return false, nil
	case err != nil:
		return true, err
	case status.Signaled():
		return true, fmt.Errorf("signal: %v", status.Signal())
	case status.ExitStatus() != 0:
		return true, fmt.Errorf("exit status %d", status.ExitStatus())
	}
	return true, nil
}

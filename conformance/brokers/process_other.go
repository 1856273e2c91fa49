//go:build !unix

package brokers

import (
	"errors"
	"os/exec"
)

var errNeedsUnix = errors.New("starting servers needs a Unix system; on Windows, use WSL")

func startInGroup(*exec.Cmd, int, *account) error { return errNeedsUnix }
func killGroup(int)                               {}
func reap(int) (exited bool, failure error)       { return true, errNeedsUnix }

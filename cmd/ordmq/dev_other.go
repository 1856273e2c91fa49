//go:build !unix

package main

import "os/exec"

// detach has nothing to do where no server starts.
func detach(*exec.Cmd) {}

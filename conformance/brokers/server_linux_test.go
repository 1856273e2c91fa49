package brokers

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
)

const ownerVariable = "ORDMQ_TEST_OWNER_OF"

// TestMain doubles as a program that starts a server, prints its folder, and
// ends without closing it.
func TestMain(m *testing.M) {
	kind := os.Getenv(ownerVariable)
	if kind == "" {
		m.Run()
		return
	}
	s, err := Start(context.Background(), Kind(kind), Options{shortLived: true})
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	fmt.Println(s.dir)
	_, _ = io.Copy(io.Discard, os.Stdin)
}

func TestRunningServerAddsNoGoroutine(t *testing.T) {
	before := goleak.IgnoreCurrent()
	Private(t, Redis, Options{})
	goleak.VerifyNone(t, before)
}

func TestLifeCycle(t *testing.T) {
	for _, kind := range Kinds() {
		t.Run(string(kind), func(t *testing.T) {
			t.Parallel()
			testLifeCycle(t, kind, Options{})
		})
	}
}

func TestOtherVersions(t *testing.T) {
	Extended(t)
	for kind, version := range map[Kind]string{RabbitMQ: "3.13", Kafka: "3.9", RocketMQ: "4.9", Postgres: "18"} {
		t.Run(string(kind), func(t *testing.T) { testLifeCycle(t, kind, Options{Version: version}) })
	}
}

func testLifeCycle(t *testing.T, kind Kind, opts Options) {
	s := Private(t, kind, opts)
	assertLoopbackOnly(t, s)
	witnesses[kind].create(t, s)

	require.NoError(t, s.Kill())
	assert.False(t, accepts(t.Context(), s.Node(0).port), "a killed node accepts connections")
	require.NoError(t, s.Restart(t.Context()))
	witnesses[kind].check(t, s)

	require.NoError(t, s.Close())
	assert.NoDirExists(t, s.dir)
	assertGone(t, s.dir)
	assert.ErrorContains(t, s.Restart(t.Context()), "closed")
}

func TestStopIsClean(t *testing.T) {
	s := Private(t, Redis, Options{})
	require.NoError(t, s.Stop())
	assert.Contains(t, tail(s.Node(0).LogFile()), "ready to exit")
}

func TestSettingsReplaceDefaults(t *testing.T) {
	s := Private(t, Redis, Options{Settings: map[string]string{"appendonly": "no"}})
	reply, err := s.Node(0).Control(t.Context(), "config", "get", "appendonly")
	require.NoError(t, err)
	assert.Equal(t, "appendonly\nno\n", reply)
}

func TestFailedStartSaysWhyAndLeavesNothing(t *testing.T) {
	skipUnlessEnabled(t, Redis)
	tmp := t.TempDir()
	t.Setenv("TMPDIR", tmp)
	_, err := Start(t.Context(), Redis, Options{Settings: map[string]string{"maxmemory": "lots"}})
	assert.ErrorContains(t, err, "must be a memory value")

	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	_, err = Start(ctx, Redis, Options{})
	assert.ErrorIs(t, err, context.Canceled)

	left, err := os.ReadDir(tmp)
	require.NoError(t, err)
	assert.Empty(t, left)
	assertGone(t, tmp)
}

func TestServerEndsWithItsKilledOwner(t *testing.T) {
	// PostgreSQL's children leave its process group, and so do Erlang's.
	for _, kind := range []Kind{Postgres, RabbitMQ} {
		t.Run(string(kind), func(t *testing.T) {
			t.Parallel()
			skipUnlessEnabled(t, kind)
			testKilledOwner(t, exec.Command(os.Args[0]), kind)
		})
	}
}

func TestNormalUser(t *testing.T) {
	t.Parallel()
	if os.Geteuid() != 0 {
		t.Skip("every other test already runs as a normal user")
	}
	// What root installs for PostgreSQL is the one thing that others can reach.
	s := Private(t, Postgres, Options{})
	home, _, err := s.release.home()
	require.NoError(t, err)
	program := filepath.Join(s.dir, "owner")
	require.NoError(t, exec.Command("install", os.Args[0], program).Run())

	owner := exec.Command(program)
	owner.Dir = s.dir
	owner.Env = []string{"PATH=" + os.Getenv("PATH"), "ORDMQ_CACHE_DIR=" + filepath.Dir(home)}
	owner.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: nobody.uid, Gid: nobody.gid}}
	testKilledOwner(t, owner, Postgres)
}

func testKilledOwner(t *testing.T, owner *exec.Cmd, kind Kind) {
	owner.Env = append(owner.Environ(), ownerVariable+"="+string(kind))
	owner.Stderr = os.Stderr
	_, err := owner.StdinPipe()
	require.NoError(t, err)
	stdout, err := owner.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, owner.Start())
	line, err := bufio.NewReader(stdout).ReadString('\n')
	require.NoError(t, err)
	dir := strings.TrimSpace(line)
	assert.NotEmpty(t, processesIn(dir))

	require.NoError(t, owner.Process.Kill())
	require.Error(t, owner.Wait())
	assertGone(t, dir)
	assert.EventuallyWithT(t, func(t *assert.CollectT) { assert.NoDirExists(t, dir) }, patience, tick)
}

// processesIn returns the /proc folders of the processes whose home or working
// folder is in dir.
func processesIn(dir string) []string {
	all, _ := filepath.Glob("/proc/[0-9]*")
	var found []string
	for _, proc := range all {
		cwd, _ := os.Readlink(proc + "/cwd")
		if strings.HasPrefix(cwd, dir) || isErlangIn(proc, dir) {
			found = append(found, proc)
		}
	}
	return found
}

// RabbitMQ's launcher changes folder, but passes its home on the command line.
func isErlangIn(proc, dir string) bool {
	args, _ := os.ReadFile(proc + "/cmdline")
	return strings.Contains(string(args), "-home\x00"+dir)
}

func assertGone(t *testing.T, dir string) {
	t.Helper()
	assert.EventuallyWithT(t, func(t *assert.CollectT) { assert.Empty(t, processesIn(dir)) }, patience, tick)
}

func assertLoopbackOnly(t *testing.T, s *Server) {
	t.Helper()
	sockets := map[string]bool{}
	for _, proc := range processesIn(s.dir) {
		files, _ := filepath.Glob(proc + "/fd/*")
		for _, file := range files {
			target, _ := os.Readlink(file)
			sockets[target] = true
		}
	}
	var listening []string
	for _, table := range []string{"/proc/net/tcp", "/proc/net/tcp6"} {
		text, _ := os.ReadFile(table) // the second is missing without IPv6
		for line := range strings.Lines(string(text)) {
			const local, state, inode, listen = 1, 3, 9, "0A"
			if row := strings.Fields(line); row[state] == listen && sockets["socket:["+row[inode]+"]"] {
				listening = append(listening, row[local])
			}
		}
	}
	assert.GreaterOrEqual(t, len(listening), len(s.nodes)+len(s.support))
	for _, addr := range listening {
		assert.Regexp(t, `^(0100007F|0{24}01000000):`, addr, "neither 127.0.0.1 nor ::1")
	}
}

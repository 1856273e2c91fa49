//go:build unix

package main

import (
	"bufio"
	"encoding/json"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/orderedmq/orderedmq/conformance/brokers"
)

// TestDev builds the real program, as "dev up" runs a second copy of it.
func TestDev(t *testing.T) {
	installed := brokers.Private(t, brokers.Redis, brokers.Options{})
	info, err := installed.Node(0).Control(t.Context(), "info", "server")
	require.NoError(t, err)
	_, server, _ := strings.Cut(info, "executable:")
	redisDir := filepath.Dir(strings.Fields(server)[0])

	program := filepath.Join(t.TempDir(), "ordmq")
	output, err := exec.Command("go", "build", "-o", program, ".").CombinedOutput()
	require.NoError(t, err, "%s", output)
	// A cache folder of its own keeps the test away from the user's servers.
	t.Setenv("ORDMQ_CACHE_DIR", t.TempDir())
	t.Setenv("PATH", redisDir+":"+os.Getenv("PATH"))
	t.Setenv(brokers.Redis.Variable(), "")

	dev := func(args ...string) *exec.Cmd { return exec.Command(program, append([]string{"dev"}, args...)...) }
	succeed := func(t *testing.T, args ...string) string {
		t.Helper()
		cmd := dev(args...)
		cmd.Stderr = t.Output()
		output, err := cmd.Output()
		require.NoError(t, err)
		return strings.TrimSpace(string(output))
	}
	answers := func(line string) bool {
		_, addr, _ := strings.Cut(line, "redis://")
		conn, err := net.Dial("tcp", strings.TrimSpace(addr))
		return err == nil && conn.Close() == nil
	}
	t.Cleanup(func() { succeed(t, "down") })

	t.Run("up twice, then down twice", func(t *testing.T) {
		line := succeed(t, "up", "redis")
		require.Regexp(t, `^ORDMQ_TEST_REDIS_URL=redis://127\.0\.0\.1:\d+$`, line)
		assert.True(t, answers(line))
		var urls map[string]string
		require.NoError(t, json.Unmarshal([]byte(succeed(t, "up", "Redis", "redis", "--json")), &urls))
		name, url, _ := strings.Cut(line, "=")
		assert.Equal(t, map[string]string{name: url}, urls)

		succeed(t, "down", "redis")
		assert.False(t, answers(line))
		succeed(t, "down", "redis")
	})

	t.Run("up replaces a server that died", func(t *testing.T) {
		line := succeed(t, "up", "redis")
		_, url, _ := strings.Cut(line, "=")
		require.NoError(t, exec.Command("redis-cli", "-u", url, "shutdown").Run())
		require.Eventually(t, func() bool { return !answers(line) }, time.Minute, 10*time.Millisecond)
		assert.True(t, answers(succeed(t, "up", "redis")))
	})

	t.Run("run cleans up after a failure, and leaves up's server alone", func(t *testing.T) {
		kept := succeed(t, "up", "redis")
		output, err := dev("run", "redis", "--", "sh", "-c", `echo $ORDMQ_TEST_REDIS_URL; redis-cli -u $ORDMQ_TEST_REDIS_URL ping; exit 3`).Output()
		require.Error(t, err)
		url, reply, _ := strings.Cut(string(output), "\n")
		assert.Equal(t, "PONG\n", reply)
		assert.False(t, answers(url))
		assert.True(t, answers(kept))
	})

	t.Run("run cleans up after an interrupt", func(t *testing.T) {
		cmd := dev("run", "redis", "--", "sh", "-c", `echo $ORDMQ_TEST_REDIS_URL; exec sleep 600`)
		stdout, err := cmd.StdoutPipe()
		require.NoError(t, err)
		require.NoError(t, cmd.Start())
		url, err := bufio.NewReader(stdout).ReadString('\n')
		require.NoError(t, err)
		assert.True(t, answers(url))
		require.NoError(t, cmd.Process.Signal(syscall.SIGINT))
		require.Error(t, cmd.Wait())
		assert.False(t, answers(url))
	})

	t.Run("run passes on a URL that is set", func(t *testing.T) {
		t.Setenv(brokers.Redis.Variable(), installed.URL())
		assert.Equal(t, installed.URL(), succeed(t, "run", "redis", "--", "printenv", brokers.Redis.Variable()))
	})

	t.Run("mistakes are named", func(t *testing.T) {
		t.Setenv("PATH", "")
		for want, args := range map[string][]string{
			`unknown server "pulsar"`: {"up", "pulsar"},
			`unknown command "start"`: {"start"},
			"after --":                {"run", "redis"},
			"install micromamba":      {"up", "mysql"},
		} {
			output, err := dev(args...).CombinedOutput()
			assert.Error(t, err)
			assert.Contains(t, string(output), want)
		}
	})
}

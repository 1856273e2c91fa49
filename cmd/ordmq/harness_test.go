package main

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"io"
	"log/slog"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/orderedmq/orderedmq/conformance/brokers"
	"github.com/orderedmq/orderedmq/ordered"
)

const patience = 2 * time.Minute

// shell runs commands on a broker, where it has a topic and a group of its own.
type shell struct {
	*testing.T
	url, topic, group string
	client            *ordered.Client
}

func newShell(t *testing.T, url string) *shell {
	t.Helper()
	client, err := ordered.OpenConfig(t.Context(), ordered.Config{URL: url, Logger: slog.New(slog.DiscardHandler)})
	require.NoError(t, err)
	name := "cli-" + rand.Text()[:10]
	s := &shell{t, url, name, name + "-g", client}
	t.Cleanup(func() {
		for _, suffix := range []string{"", "-copy", "-dead"} {
			assert.NoError(t, client.DeleteTopic(context.Background(), ordered.Topic{Name: name + suffix, Groups: []string{s.group}}))
		}
		assert.NoError(t, client.Close(context.Background()))
	})
	return s
}

func onEveryBroker(t *testing.T, test func(s *shell)) {
	t.Helper()
	t.Parallel()
	t.Run("mem", func(t *testing.T) { test(newShell(t, "mem://")) })
	for _, kind := range []brokers.Kind{brokers.RabbitMQ, brokers.Kafka, brokers.RocketMQ} {
		t.Run(string(kind), func(t *testing.T) {
			t.Parallel()
			test(newShell(t, brokers.URL(t, kind)))
		})
	}
}

type outcome struct {
	code           int
	stdout, stderr string
}

type lockedBuffer struct {
	mu sync.Mutex
	b  bytes.Buffer
}

func (l *lockedBuffer) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.b.Write(p)
}

// pipe runs a command line, in which TOPIC and GROUP stand for the shell's own.
func (s *shell) pipe(ctx context.Context, stdin io.Reader, stdout io.Writer, command string, more ...string) outcome {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	var stderr lockedBuffer
	root := newRootCommand()
	root.SetIn(stdin)
	root.SetOut(stdout)
	root.SetErr(&stderr)
	args := strings.Fields(strings.NewReplacer("TOPIC", s.topic, "GROUP", s.group).Replace(command))
	root.SetArgs(append(append([]string{"--url", s.url}, args...), more...))
	return outcome{code: execute(ctx, root), stderr: stderr.b.String()}
}

func (s *shell) run(stdin, command string, more ...string) outcome {
	var stdout strings.Builder
	o := s.pipe(s.Context(), strings.NewReader(stdin), &stdout, command, more...)
	o.stdout = stdout.String()
	return o
}

// ok returns the output of a command that must succeed.
func (s *shell) ok(stdin, command string, more ...string) string {
	s.Helper()
	o := s.run(stdin, command, more...)
	require.Zero(s, o.code, "%s: %s", command, o.stderr)
	return o.stdout
}

// consume runs a consumer of the shell's topic and group, until stop or the end of the test.
func (s *shell) consume(cfg ordered.ConsumerConfig, h ordered.Handler) (_ *ordered.Consumer, stop func()) {
	s.Helper()
	cfg.Group = s.group
	consumer, err := s.client.Consumer(s.Context(), ordered.Topic{Name: s.topic, Partitions: 2}, cfg)
	require.NoError(s, err)
	ctx, cancel := context.WithCancel(s.Context())
	done := make(chan error)
	go func() { done <- consumer.Consume(ctx, h) }()
	stop = sync.OnceFunc(func() { cancel(); assert.NoError(s, <-done) })
	s.Cleanup(stop)
	return consumer, stop
}

func (s *shell) await(what string, condition func() bool) {
	s.Helper()
	for deadline := time.Now().Add(patience); !condition(); time.Sleep(20 * time.Millisecond) {
		require.True(s, time.Now().Before(deadline), "still waiting for %s", what)
	}
}

func decodeLines[T any](s *shell, output string) (all []T) {
	s.Helper()
	for text := range strings.Lines(output) {
		var v T
		require.NoError(s, json.Unmarshal([]byte(text), &v))
		all = append(all, v)
	}
	return all
}

// messagesByKey reads what consume printed.
func (s *shell) messagesByKey(output string) map[string][]ordered.Message {
	s.Helper()
	byKey := map[string][]ordered.Message{}
	for text := range strings.Lines(output) {
		m, err := parseLine([]byte(text))
		require.NoError(s, err)
		byKey[m.Key] = append(byKey[m.Key], m)
	}
	return byKey
}

type writerFunc func(p []byte) (int, error)

func (f writerFunc) Write(p []byte) (int, error) { return f(p) }

var errDeclined = errors.New("card \x1b[2Jdeclined")

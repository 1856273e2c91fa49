//go:build unix

package brokers

import (
	"errors"
	"os"
	"path/filepath"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestBadOptionsAreRefused(t *testing.T) {
	for _, c := range []struct {
		kind Kind
		opts Options
		want string
	}{
		{"pulsar", Options{}, `unknown server "pulsar"`},
		{Kafka, Options{Version: "../4"}, "not numbers and dots"},
		{Kafka, Options{Nodes: -1}, "want 1 to 6"},
		{Kafka, Options{Nodes: 7}, "want 1 to 6"},
		{Kafka, Options{Sentinel: true}, "is for redis"},
		{Postgres, Options{Nodes: 2}, "runs as one node"},
		{Redis, Options{Nodes: 2}, "at least 3"},
		{Redis, Options{Secure: true}, "is for brokers"},
		{RocketMQ, Options{Secure: true, Version: "4"}, "needs version 5"},
		{RocketMQ, Options{Settings: map[string]string{RocketMQLockTime: "6s"}}, "want milliseconds"},
	} {
		_, err := Start(t.Context(), c.kind, c.opts)
		assert.ErrorContains(t, err, c.want)
	}
}

func TestMissingPrerequisiteSaysWhatToInstall(t *testing.T) {
	bin := t.TempDir()
	t.Setenv("PATH", bin)
	t.Setenv("JAVA_HOME", "")
	t.Setenv("ORDMQ_CACHE_DIR", t.TempDir())
	failure := func(kind Kind, opts Options) error {
		_, err := Start(t.Context(), kind, opts)
		return err
	}
	script := func(name, output string) {
		require.NoError(t, os.WriteFile(filepath.Join(bin, name), []byte("#!/bin/sh\necho '"+output+"'\n"), 0o700))
	}
	assert.ErrorContains(t, failure(Redis, Options{}), "put Redis 7 or later on PATH, or install micromamba")
	script("redis-server", "Redis server v=6.2.6")
	assert.ErrorContains(t, failure(Redis, Options{}), "put Redis 7 or later on PATH")
	assert.ErrorContains(t, failure(RabbitMQ, Options{Version: "3.13"}), "install micromamba")

	assert.ErrorContains(t, failure(Kafka, Options{}), "install a JDK, version 17 or later")
	script("java", `openjdk version "1.8.0_292"`)
	assert.ErrorContains(t, failure(Kafka, Options{}), "install a JDK, version 17 or later")
	script("java", `openjdk version "21" 2023-09-19`)
	assert.ErrorContains(t, failure(RocketMQ, Options{}), "install Maven")
}

func TestConcurrentInstallsFetchOnce(t *testing.T) {
	t.Setenv("ORDMQ_CACHE_DIR", t.TempDir())
	r := release{kind: Redis, version: "1"}
	var fetches atomic.Int32
	var installs sync.WaitGroup
	for range 8 {
		installs.Go(func() {
			dir, err := r.install(t.Context(), "test", func(dir string) error {
				fetches.Add(1)
				_, err := command{args: []string{"sh", "-c", `mkdir "$0" && sleep 0.2 && touch "$0/whole"`, dir}}.run(t.Context())
				return err
			})
			assert.NoError(t, err)
			assert.FileExists(t, filepath.Join(dir, "whole"))
		})
	}
	installs.Wait()
	assert.EqualValues(t, 1, fetches.Load())
}

func TestUnfinishedInstallIsDoneAgain(t *testing.T) {
	t.Setenv("ORDMQ_CACHE_DIR", t.TempDir())
	r := release{kind: Redis, version: "1"}
	_, err := r.install(t.Context(), "test", func(string) error { return errors.New("no network") })
	require.ErrorContains(t, err, "no network")

	dir, _, err := r.home()
	require.NoError(t, err)
	require.NoError(t, writeFiles(dir, map[string]string{"half": ""}))
	_, err = r.install(t.Context(), "test", func(dir string) error { return writeFiles(dir, map[string]string{"whole": ""}) })
	require.NoError(t, err)
	assert.FileExists(t, filepath.Join(dir, "whole"))
	assert.NoFileExists(t, filepath.Join(dir, "half"))
}

func TestPortBlocksDoNotOverlap(t *testing.T) {
	block, err := reservePorts()
	require.NoError(t, err)
	defer func() { assert.NoError(t, block.release()) }()
	_, err = claimBlock(block.last)
	assert.Error(t, err)
}

// verdict records how a helper ends a test.
type verdict struct {
	testing.TB
	text string
}

func (v *verdict) end(text string)       { v.text = text; runtime.Goexit() }
func (v *verdict) Skipf(string, ...any)  { v.end("skip") }
func (v *verdict) Fatalf(string, ...any) { v.end("fail") }
func (v *verdict) Fatal(...any)          { v.end("fail") }

func verdictOf(t *testing.T, helper func(testing.TB)) string {
	v := &verdict{TB: t, text: "run"}
	var done sync.WaitGroup
	done.Go(func() { helper(v) })
	done.Wait()
	return v.text
}

func TestEnvironmentDecidesWhatRuns(t *testing.T) {
	t.Setenv("PATH", "")
	t.Setenv("ORDMQ_CACHE_DIR", t.TempDir())
	t.Setenv(Redis.Variable(), "")
	for value, want := range map[string]struct{ missingServer, extended string }{
		"":    {"skip", "skip"},
		"1":   {"fail", "skip"},
		"all": {"fail", "run"},
		"yes": {"fail", "fail"},
	} {
		t.Setenv(serversVariable, value)
		assert.Equal(t, want.missingServer, verdictOf(t, func(t testing.TB) { URL(t, Redis) }), value)
		assert.Equal(t, want.missingServer, verdictOf(t, func(t testing.TB) { Private(t, Redis, Options{}) }), value)
		assert.Equal(t, want.extended, verdictOf(t, Extended), value)
	}
	t.Setenv(serversVariable, "")
	t.Setenv(Redis.Variable(), "redis://127.0.0.1:1")
	assert.Equal(t, "redis://127.0.0.1:1", URL(t, Redis))
}

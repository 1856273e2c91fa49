package main

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/orderedmq/orderedmq/conformance/brokers"
	"github.com/orderedmq/orderedmq/internal/digest"
)

// buildParallelConsumer fetches and compiles the Java peer, once for each
// version of its sources, and returns its class path.
func buildParallelConsumer(ctx context.Context) (string, error) {
	const pom, program = "parallelconsumer/pom.xml", "parallelconsumer/Peer.java"
	var sources []string
	for _, file := range []string{pom, program} {
		text, err := os.ReadFile(file)
		if err != nil {
			return "", err
		}
		sources = append(sources, string(text))
	}
	cache, err := brokers.CacheDir()
	if err != nil {
		return "", err
	}
	dir := filepath.Join(cache, "parallelconsumer-"+digest.Of(sources...).String())
	classPath := dir + string(os.PathListSeparator) + filepath.Join(dir, "*")
	if _, err := os.Stat(filepath.Join(dir, "Peer.class")); err == nil { //nolint:gosec // The folder is in the user's own cache.
		return classPath, nil
	}
	for _, args := range [][]string{
		{"mvn", "--batch-mode", "--quiet", "--file", pom, "dependency:copy-dependencies", "-DincludeScope=runtime", "-DoutputDirectory=" + dir},
		{"javac", "-cp", classPath, "-d", dir, program},
	} {
		if _, err := output(exec.CommandContext(ctx, args[0], args[1:]...)); err != nil {
			return "", fmt.Errorf("building Parallel Consumer needs Maven and a JDK: %s: %w", args[0], err)
		}
	}
	return classPath, nil
}

// parallelConsumer runs Confluent's Parallel Consumer in key order. With warmUp
// it first drains the backlog untimed, for the sake of the JIT compiler.
func parallelConsumer(name, heap string, threads int, warmUp bool, target float64) contender {
	return contender{name: name, target: target, java: true, build: buildParallelConsumer, run: func(ctx context.Context, j *job) error {
		hosts, err := j.hosts("9092")
		if err != nil {
			return err
		}
		args := []string{"-cp", j.Built, "-XX:+UseParallelGC", "-Xms" + heap, "-Xmx" + heap}
		for name, value := range map[string]string{
			"servers": strings.Join(hosts, ","), "topic": j.Topic, "group": j.Group,
			"messages": strconv.Itoa(j.Messages), "keys": strconv.Itoa(j.Keys), "threads": strconv.Itoa(threads),
			"delay": fmt.Sprint(j.Delay.Milliseconds()), "slow": fmt.Sprint(j.Slow.Milliseconds()), "warm": strconv.FormatBool(warmUp),
		} {
			args = append(args, "-Dpeer."+name+"="+value)
		}
		out, err := output(exec.CommandContext(ctx, "java", append(args, "Peer")...))
		if err != nil {
			return err
		}
		j.tally = nil
		return json.Unmarshal(out, &j.sample)
	}}
}

// buildCommand brings ordmq up to date, and returns its path.
func buildCommand(ctx context.Context) (string, error) {
	program, err := filepath.Abs("../bin/ordmq")
	if err == nil {
		_, err = output(exec.CommandContext(ctx, "go", "build", "-C", "..", "-o", program, "./cmd/ordmq"))
	}
	return program, err
}

func command(run runner) []contender { return []contender{{name: us, run: run, build: buildCommand}} }

// timeCommand times ordmq from its start to its exit.
func timeCommand(ctx context.Context, j *job, input []byte, args ...string) ([]byte, error) {
	cmd := exec.CommandContext(ctx, j.Built, args...)
	cmd.Env, cmd.Stdin = append(os.Environ(), "ORDMQ_URL="+j.URL), bytes.NewReader(input)
	j.tally.begin()
	out, err := output(cmd)
	j.tally.add(j.Messages)
	return out, err
}

// line is a message as the command reads and writes it.
type line struct {
	Key        string `json:"key"`
	Body       string `json:"body,omitempty"`
	BodyBase64 []byte `json:"body_base64,omitempty"`
}

func ourProduceCommand(ctx context.Context, j *job) error {
	var input bytes.Buffer
	body := make([]byte, j.BodyBytes)
	for s := range j.stamps() {
		if err := json.NewEncoder(&input).Encode(line{Key: keyName(s.key), BodyBase64: s.fill(body)}); err != nil {
			return err
		}
	}
	_, err := timeCommand(ctx, j, input.Bytes(), "produce", j.Topic, "--groups", j.Group)
	return err
}

func ourConsumeCommand(ctx context.Context, j *job) error {
	out, err := timeCommand(ctx, j, nil, "consume", j.Topic, "--group", j.Group, "--count", strconv.Itoa(j.Messages))
	if err != nil {
		return err
	}
	printed := newTally(&j.workload, true)
	for text := range bytes.Lines(out) {
		var l line
		if err := json.Unmarshal(text, &l); err != nil {
			return err
		}
		printed.handle(append(l.BodyBase64, l.Body...))
	}
	return printed.wait(ctx)
}

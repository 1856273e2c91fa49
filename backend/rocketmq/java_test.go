package rocketmq_test

import (
	"bufio"
	"context"
	"fmt"
	"os/exec"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/orderedmq/orderedmq/backend"
	"github.com/orderedmq/orderedmq/conformance/brokers"
	"github.com/orderedmq/orderedmq/ordered"
)

func (f *fixture) java(mode string) *exec.Cmd {
	jvm, err := brokers.Java(f.ctx, brokers.RocketMQ, "")
	require.NoError(f, err)
	cmd := exec.CommandContext(f.ctx, jvm.Program, "-cp", jvm.ClassPath, "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC",
		"-Duser.home="+f.TempDir(), "-Drocketmq.client.rebalance.lockInterval=1000", // The test broker's locks are short.
		"testdata/Peer.java", mode, f.nameServers()[0], f.topic.Name, f.group)
	cmd.Stderr = f.Output()
	return cmd
}

// javaListener runs an orderly listener until the function that it returns is called.
func (f *fixture) javaListener(y *tally) (stop func()) {
	cmd := f.java("listen")
	stdin, err := cmd.StdinPipe()
	require.NoError(f, err)
	stdout, err := cmd.StdoutPipe()
	require.NoError(f, err)
	require.NoError(f, cmd.Start())
	var reading sync.WaitGroup
	reading.Go(func() {
		for lines := bufio.NewScanner(stdout); lines.Scan(); {
			if words := strings.Fields(lines.Text()); len(words) == 3 && words[0] == "message" {
				y.note("java", words[1], words[2])
			}
		}
		_ = cmd.Wait() // It is killed if the test fails.
	})
	f.Cleanup(reading.Wait)
	return func() {
		require.NoError(f, stdin.Close())
		reading.Wait()
	}
}

func checkSharesWithJava(t *testing.T, params string) {
	brokers.Extended(t)
	f := shared(t, 4)
	y := f.tally()
	stop := y.flow(f.producer(f.open("")), 0, 1, 2, 3)
	ours := f.consume(f.open(params), y.handler("go"))
	y.awaitOwners(map[string]int{"go": 4})
	stopJava := f.javaListener(y)
	y.awaitOwners(map[string]int{"go": 2, "java": 2})
	ours.stop()
	y.awaitOwners(map[string]int{"java": 4})

	err := f.sibling().consume(f.open(params), y.handler("stray")).result()
	assert.ErrorIs(t, err, backend.ErrConfig)
	assert.ErrorContains(t, err, "one group for each topic")

	ours = f.consume(f.open(params), y.handler("go"))
	y.awaitOwners(map[string]int{"go": 2, "java": 2})
	stopJava()
	y.awaitOwners(map[string]int{"go": 4})
	stop()
	y.awaitAll()
	ours.stop()
	assert.Zero(t, y.undone["go"], "repeats of what ours had handled")
	t.Log("repeats of what Java had handled:", y.undone["java"]) // It unlocks without waiting for its last commit.
}

func TestSharesAGroupWithJava(t *testing.T)         { checkSharesWithJava(t, "") }
func TestListenerSharesAGroupWithJava(t *testing.T) { checkSharesWithJava(t, listener) }

func checkReadsJava(t *testing.T, params string) {
	brokers.Extended(t)
	f := shared(t, 3)
	require.NoError(t, f.java("send").Run())
	f.topic.Partitioner = ordered.JavaHash
	client := f.open(params)
	p := f.producer(client)
	for key := range 4 {
		require.NoError(t, p.Send(f.ctx, ordered.Message{Key: fmt.Sprint("key-", key), Tag: "GO", Body: []byte(strings.Repeat("GO", 2000))}))
	}

	arrived := make(chan ordered.Delivery, 16)
	f.consume(client, func(_ context.Context, d *ordered.Delivery) error {
		arrived <- *d
		return nil
	})
	require.Eventually(t, func() bool { return len(arrived) == cap(arrived) }, patience, tick)
	tags, partitions := map[string][]string{}, map[string]int{}
	for range cap(arrived) {
		d := <-arrived
		assert.Equal(t, strings.Repeat(d.Tag, 2000), string(d.Body))
		assert.Empty(t, d.Headers)
		if _, seen := partitions[d.Key]; !seen {
			partitions[d.Key] = d.Partition
		}
		assert.Equal(t, partitions[d.Key], d.Partition, "Java puts %s elsewhere", d.Key)
		tags[d.Key] = append(tags[d.Key], d.Tag)
	}
	for key, got := range tags {
		assert.Equal(t, []string{"LZ4", "ZSTD", "ZLIB", "GO"}, got, key)
	}
}

func TestReadsJava(t *testing.T)         { checkReadsJava(t, "") }
func TestListenerReadsJava(t *testing.T) { checkReadsJava(t, listener) }

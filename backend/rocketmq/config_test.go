package rocketmq_test

import (
	"net"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/orderedmq/orderedmq/backend"
	"github.com/orderedmq/orderedmq/backend/rocketmq/internal/remoting"
	"github.com/orderedmq/orderedmq/conformance/brokers"
	"github.com/orderedmq/orderedmq/ordered"
)

// vacantAddress returns a port that was the test's own a moment ago.
func vacantAddress(t *testing.T) string {
	l, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	require.NoError(t, err)
	require.NoError(t, l.Close())
	return l.Addr().String()
}

func TestBadURLs(t *testing.T) {
	host := vacantAddress(t)
	for url, want := range map[string]string{
		host + "?lockttl=5s":                `unknown URL parameter "lockttl"`,
		host + "?lock_ttl=5":                "lock_ttl",
		host + "?consume=push":              "one of pull, listener",
		host + "?consume=listener&tls=true": "never verifies certificates",
		"key@" + host:                       "secret key",
		host + "/a.b":                       `namespace "a.b"`,
		"":                                  "no host",
	} {
		_, err := ordered.Open(t.Context(), "rocketmq://"+url)
		assert.ErrorIs(t, err, backend.ErrConfig, url)
		assert.ErrorContains(t, err, want)
	}

	_, err := ordered.Open(t.Context(), "rocketmq://key:hunter2@"+host)
	require.ErrorIs(t, err, backend.ErrUnreachable)
	assert.ErrorContains(t, err, host)
	assert.NotContains(t, err.Error(), "hunter2")
}

func TestBadTopics(t *testing.T) {
	f := shared(t, 4)
	client := f.open("")
	for want, topic := range map[string]ordered.Topic{
		`topic "a.b"`:    {Name: "a.b"},
		"127 characters": {Name: strings.Repeat("x", 128)},
		`group "a b"`:    {Name: f.topic.Name, Groups: []string{"a b"}},
		"does not exist": {Name: f.topic.Name + "-missing", Existing: true},
		"system topic":   {Name: "rmq_sys_orders"},
	} {
		_, err := client.Declare(f.ctx, topic)
		assert.ErrorIs(t, err, backend.ErrConfig, want)
		assert.ErrorContains(t, err, want)
	}

	_, err := client.Declare(f.ctx, ordered.Topic{Name: f.topic.Name, Partitions: 6})
	assert.ErrorIs(t, err, backend.ErrPartitionCount)
	partitions, err := f.open("").Declare(f.ctx, ordered.Topic{Name: f.topic.Name, Existing: true})
	require.NoError(t, err)
	assert.Equal(t, 4, partitions, "the topic was resized")

	assert.NoError(t, client.DeleteTopic(f.ctx, ordered.Topic{Name: f.topic.Name + "-missing"}))
}

func TestExistingTopicIsLeftAlone(t *testing.T) {
	f := shared(t, 1).sibling()
	f.configure(3, "6")
	f = f.on(ordered.Topic{Name: f.topic.Name, Existing: true})
	client := f.open("")
	partitions, err := client.Declare(f.ctx, f.topic)
	require.NoError(t, err)
	assert.Equal(t, 3, partitions)
	f.tally().send(f.producer(client), 1, 0, 1, 2)
	assert.Len(t, f.collect(client, 3), 3)

	record := remoting.Command{Code: remoting.GetConfig, Fields: remoting.Fields{"namespace": "ORDER_TOPIC_CONFIG", "key": f.topic.Name}}
	assert.Equal(t, remoting.NotFound, f.raw(f.nameServers()[0], record).Code)
}

func TestSeedsMayBeDownOrNamed(t *testing.T) {
	f := shared(t, 1)
	f.url = strings.Replace(f.url, "//127.0.0.1", "//"+vacantAddress(t)+",localhost", 1)
	client := f.open("")
	f.tally().send(f.producer(client), 3, 0)
	assert.Len(t, f.collect(client, 3), 3)
}

func TestNamespacesAreApart(t *testing.T) {
	f := shared(t, 1)
	inside := f.mustOpen(ordered.Config{URL: strings.Replace(f.url, "?", "/shop?", 1)})
	require.NoError(t, f.producer(inside).Send(f.ctx, ordered.Message{Key: "1", ID: "inside"}))
	require.NoError(t, f.producer(f.open("")).Send(f.ctx, ordered.Message{Key: "1", ID: "outside"}))
	assert.Equal(t, "inside", f.collect(inside, 1)[0].ID)
	assert.Equal(t, "outside", f.collect(f.open(""), 1)[0].ID)

	drained, err := f.open("").Drained(f.ctx, ordered.Topic{Name: "shop%" + f.topic.Name}, "shop%"+f.group)
	require.NoError(t, err)
	assert.True(t, drained, "the names are not those of RocketMQ's clients")
	assert.NoError(t, inside.DeleteTopic(f.ctx, f.topic))
}

// The client's logger has taken standard error before any test can replace it,
// so this looks at another process.
func TestClientLogsNothing(t *testing.T) {
	url := brokers.URL(t, brokers.RocketMQ)
	t.Parallel()
	home := t.TempDir()
	child := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^TestSeedsMayBeDownOrNamed$", "-test.v")
	child.Dir, child.Env = home, append(os.Environ(), "HOME="+home, "TMPDIR="+home, brokers.RocketMQ.Variable()+"="+url)
	var stderr strings.Builder
	child.Stderr = &stderr
	stdout, err := child.Output()
	require.NoError(t, err, "%s%s", stdout, &stderr)
	require.Contains(t, string(stdout), "--- PASS")
	assert.Empty(t, stderr.String())
	files, err := os.ReadDir(home)
	require.NoError(t, err)
	assert.Empty(t, files)
}

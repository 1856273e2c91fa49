package rabbitmq_test

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/orderedmq/orderedmq/backend"
)

const bulkySize = 256 << 10

func bulky(i int) []backend.Message {
	ms := numbered(i, i+1)
	ms[0].Body = bytes.Repeat([]byte{byte(i)}, bulkySize)
	return ms
}

func liveHeap() int64 {
	runtime.GC()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}

// claimAll returns the member's claims by partition.
func claimAll(t *testing.T, m *member, partitions int) []*claim {
	claims := make([]*claim, partitions)
	for range partitions {
		c := m.claim(t)
		claims[c.Partition] = c
	}
	return claims
}

// It measures the heap, so it runs alone.
func TestPrefetchedMessagesStayOutOfMemory(t *testing.T) {
	const partitions, n = 8, 300 // 75 MiB for one of eight inboxes, which holds 4
	d := connect(t, with(shared(t), "queue=classic"))
	topic := newTopic(t, d, partitions)
	w := newWriter(t, d, topic)
	for i := range n {
		store(t, w, 0, bulky(i))
	}
	temp := t.TempDir()
	t.Setenv("TMPDIR", temp)
	before := liveHeap()

	m := join(t, d, topic)
	claims := claimAll(t, m, partitions)
	eventually(t, "the broker has pushed everything", func() bool {
		lags, err := d.Lag(bounded(t), topic, billing)
		require.NoError(t, err)
		return lags[0].Messages == 0
	})
	eventually(t, "everything has arrived", func() bool {
		newest, err := claims[0].Cursor.Newest(bounded(t))
		require.NoError(t, err)
		return newest == n-1
	})
	assert.Less(t, liveHeap()-before, int64(12<<20))

	store(t, w, 1, numbered(0, 3))
	assert.Equal(t, numbered(0, 3), claims[1].fetch(t, 3), "the other partitions flow")

	got, err := claims[0].Cursor.Fetch(bounded(t), make([]backend.Record, 10), bulkySize*5/2)
	require.NoError(t, err)
	require.Equal(t, 2, got, "Fetch keeps to its bytes")
	for i := got; i < n-10; i++ {
		require.Equal(t, bulky(i), claims[0].fetch(t, 1))
	}
	assert.True(t, claims[0].Lease.Valid())
	m.leave()
	left, err := os.ReadDir(temp)
	require.NoError(t, err)
	assert.Empty(t, left)
}

func TestWithoutTemporaryFolderTheExcessComesAgain(t *testing.T) {
	const partitions, n = 8, 40
	d := connect(t, with(shared(t), "queue=classic"))
	topic := newTopic(t, d, partitions)
	w := newWriter(t, d, topic)
	for i := range n {
		store(t, w, 0, bulky(i))
	}
	t.Setenv("TMPDIR", filepath.Join(t.TempDir(), "missing"))

	var theirs backend.Topic
	for p := range partitions {
		theirs = existing(append(theirs.Queues, fmt.Sprint(topic.Name, ".billing.", p))...)
	}
	err := receive(t, join(t, d, theirs).result)
	require.ErrorIs(t, err, backend.ErrConfig)
	assert.ErrorContains(t, err, "TMPDIR")

	m := join(t, d, topic)
	c := claimAll(t, m, partitions)[0]
	eventually(t, "the driver says what to do", func() bool { return d.logged("TMPDIR") > 0 })
	for i := range n {
		select {
		case <-c.Lease.Revoked():
			c = m.claim(t)
		default:
		}
		require.Equal(t, bulky(i), c.fetch(t, 1))
		c.commit(t)
	}
}

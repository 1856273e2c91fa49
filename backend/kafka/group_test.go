package kafka_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func revoked(c claim) bool {
	select {
	case <-c.Lease.Revoked():
		return true
	default:
		return false
	}
}

func TestJoinerTakesHalfAndPausesNothingElse(t *testing.T) {
	f := shared(t, 8)
	first := f.join(true)
	before := first.take(8)

	second := f.via("", nil).join(true)
	moved := second.take(4)
	for partition, c := range before {
		_, gone := moved[partition]
		assert.Equal(t, gone, revoked(c), "partition %d", partition)
		assert.Equal(t, !gone, c.Lease.Valid(), "partition %d", partition)
	}

	second.leave()
	for partition := range first.take(4) {
		assert.Contains(t, moved, partition)
	}
	first.leave()
	assert.Empty(t, first.claims)
}

func TestDrainLongerThanTheSessionKeepsTheClaim(t *testing.T) {
	const session = 3 * time.Second
	f := shared(t, 1)
	f.store(f.writer(), 0, numbered(0, 3)...)
	first := f.via("session_timeout="+session.String(), nil).join(false)
	held := receive(t, first.claims)
	f.read(held, 2)

	first.stop()
	receive(t, held.Lease.Revoked())
	second := f.via("", nil).join(true)
	receive(t, second.joined) // The drain holds up no rebalance.
	select {
	case <-second.claims:
		require.Fail(t, "the partition has two owners")
	case <-held.Lease.Lost():
		require.Fail(t, "the lease ended during the drain")
	case <-time.After(2 * session):
	}

	f.commit(held, 1)
	held.release()
	assert.Equal(t, "2", bodies(f.read(receive(t, second.claims), 1)))
}

func TestSlowDrainDelaysOnlyItsPartition(t *testing.T) {
	f := shared(t, 4)
	first := f.join(false)
	held := first.take(4)
	first.stop()
	second := f.via("", nil).join(true)
	for partition := range 3 {
		receive(t, held[partition].Lease.Revoked())
		held[partition].release()
	}
	assert.NotContains(t, second.take(3), 3)
	assert.True(t, held[3].Lease.Valid())

	held[3].release()
	assert.Contains(t, second.take(1), 3)
}

func TestFormerOwnerCannotCommit(t *testing.T) {
	f := shared(t, 2)
	f.store(f.writer(), 1, numbered(0, 5)...)
	before := f.join(true).take(2)
	f.read(before[1], 5) // What it prefetched is not its successor's concern.

	successor := receive(t, f.via("", nil).join(true).claims)
	require.Equal(t, 1, successor.Partition)
	_, err := before[1].Cursor.Commit(testContext(t), 4, nil)
	require.ErrorContains(t, err, "no longer this member's")
	assert.EqualValues(t, 5, f.lag())
	assert.Equal(t, "0 1 2 3 4", bodies(f.read(successor, 5)))
}

func TestReleasedClaimIsOfferedAgainFromItsCommit(t *testing.T) {
	f := shared(t, 1)
	f.store(f.writer(), 0, numbered(0, 4)...)
	m, c := f.only()
	f.read(c, 4)
	f.commit(c, 1)
	c.release()

	again := receive(t, m.claims)
	assert.Equal(t, c.Log, again.Log)
	assert.Equal(t, "2 3", bodies(f.read(again, 2)))
}

func TestOneGroupReadsSeveralTopics(t *testing.T) {
	f := shared(t, 2)
	held := f.join(true).take(2)

	other := f.via("", nil)
	other.topic.Name, other.topic.Partitions = f.topic.Name+"-other", 3
	other.declare()
	m := other.join(true)
	m.take(3)
	m.leave()
	require.NoError(t, other.conn.Delete(testContext(t), other.topic))

	for _, c := range held {
		assert.True(t, c.Lease.Valid() && !revoked(c))
	}
}

func TestSuccessorSkipsWhatWasSettled(t *testing.T) {
	f := shared(t, 1)
	f.store(f.writer(), 0, numbered(0, 10)...)
	m, c := f.only()
	f.read(c, 10)
	assert.True(t, f.commit(c, 7, 2, 5))
	assert.EqualValues(t, 4, f.lag())
	m.leave()

	// An early commit of the successor keeps what it inherited.
	m, c = f.only()
	assert.Equal(t, "2", bodies(f.read(c, 1)))
	assert.True(t, f.commit(c, 2))
	assert.EqualValues(t, 3, f.lag())
	m.leave()

	_, c = f.only()
	assert.Equal(t, "5 8 9", bodies(f.read(c, 3)))
	f.commit(c, 9)
	assert.Zero(t, f.lag())
}

func TestExceptionsThatDoNotFitAreRepeatedNotSkipped(t *testing.T) {
	const count = 40_000
	f := shared(t, 1)
	w := f.writer()
	for from := 0; from < count; from += 4000 {
		f.store(w, 0, numbered(from, 4000)...)
	}
	var even []int64
	for pos := int64(0); pos < count; pos += 2 {
		even = append(even, pos)
	}
	m, c := f.only()
	f.read(c, count)
	assert.True(t, f.commit(c, 19_999, even[:10_000]...))
	assert.False(t, f.commit(c, count-1, even...))
	m.leave()

	left := int(f.lag())
	assert.Less(t, left, 30_000, "the exceptions that fit are kept")
	_, c = f.only()
	var repeated []int64
	for _, r := range f.read(c, left) {
		if r.Pos%2 == 0 {
			repeated = append(repeated, r.Pos)
		}
	}
	assert.Equal(t, even, repeated)
}

package mem_test

import (
	"context"
	"crypto/rand"
	"maps"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/orderedmq/orderedmq/backend"
	_ "github.com/orderedmq/orderedmq/backend/mem"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func open(t *testing.T, url string) backend.Conn {
	t.Helper()
	target, err := backend.ParseURL(url)
	require.NoError(t, err)
	conn, err := backend.Open(t.Context(), target)
	require.NoError(t, err)
	return conn
}

// fixture is a new topic. Its methods need a synctest bubble.
type fixture struct {
	*testing.T
	conn  backend.Conn
	topic backend.Topic
}

func declare(t *testing.T, url string, partitions int) fixture {
	t.Helper()
	f := fixture{t, open(t, url), backend.Topic{Name: rand.Text(), Partitions: partitions}}
	_, err := f.conn.Declare(t.Context(), f.topic)
	require.NoError(t, err)
	return f
}

func (f fixture) send(msgs ...backend.Message) {
	w, err := f.conn.Writer(f.Context(), f.topic)
	require.NoError(f, err)
	batches := []backend.Batch{{Messages: msgs}}
	w.Append(f.Context(), batches)
	require.NoError(f, batches[0].Err)
}

func (f fixture) lag() int64 {
	lags, err := f.conn.Lag(f.Context(), f.topic, "g")
	require.NoError(f, err)
	return lags[0].Messages
}

func (f fixture) fetch(c backend.Claim, limit, bytes int) []backend.Record {
	dst := make([]backend.Record, limit)
	n, err := c.Cursor.Fetch(f.Context(), dst, bytes)
	require.NoError(f, err)
	return dst[:n]
}

func positions(records []backend.Record) (all []int64) {
	for _, r := range records {
		all = append(all, r.Pos)
	}
	return all
}

// member gives a revoked claim up after drain.
type member struct {
	leave func() error

	mu     sync.Mutex
	claims map[int]backend.Claim
}

func (f fixture) join(group string, drain time.Duration) *member {
	m := &member{claims: map[int]backend.Claim{}}
	ctx, cancel := context.WithCancel(f.Context())
	done := make(chan error, 1)
	go func() {
		done <- f.conn.Join(ctx, backend.Member{Topic: f.topic, Group: group, Joined: func(bool) {}, Own: func(c backend.Claim) {
			m.mu.Lock()
			m.claims[c.Partition] = c
			m.mu.Unlock()
			select {
			case <-c.Lease.Revoked():
				time.Sleep(drain)
			case <-c.Lease.Lost():
			}
			m.mu.Lock()
			delete(m.claims, c.Partition)
			m.mu.Unlock()
		}})
	}()
	synctest.Wait()
	m.leave = sync.OnceValue(func() error { cancel(); return <-done })
	f.Cleanup(func() { _ = m.leave() })
	return m
}

func (m *member) owned() map[int]backend.Claim {
	synctest.Wait()
	m.mu.Lock()
	defer m.mu.Unlock()
	return maps.Clone(m.claims)
}

func TestContentIsCopiedBothWays(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := declare(t, "mem://", 1)
		message := func() backend.Message {
			return backend.Message{
				Key: "k", ID: "1", Tag: "t", Seq: 2, Headers: map[string]string{"h": "v"}, Body: []byte("body"), Time: time.UnixMilli(5),
			}
		}
		sent := message()
		f.send(sent, backend.Message{}, backend.Message{Body: []byte{}})
		sent.Body[0], sent.Headers["h"] = 'x', "x"
		for _, group := range []string{"a", "b"} {
			got := f.fetch(f.join(group, 0).owned()[0], 9, 99)
			assert.Equal(t, message(), got[0].Message)
			assert.Equal(t, 4, cap(got[0].Body))
			assert.Nil(t, got[1].Body)
			assert.Equal(t, []byte{}, got[2].Body)
			got[0].Body[0], got[0].Headers["h"] = 'y', "y"
		}
	})
}

func TestFetchWaitsAndKeepsToItsBudget(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := declare(t, "mem://", 1)
		c := f.join("g", 0).owned()[0]
		time.AfterFunc(24*time.Hour, func() { f.send(slices.Repeat([]backend.Message{{Key: "12345"}}, 5)...) })
		assert.Equal(t, []int64{0}, positions(f.fetch(c, 9, 1)))
		assert.Equal(t, []int64{1, 2}, positions(f.fetch(c, 9, 14)))
		assert.Equal(t, []int64{3}, positions(f.fetch(c, 1, 99)))
	})
}

func TestCommitsAddUpAcrossOwners(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := declare(t, "mem://", 1)
		f.send(make([]backend.Message, 8)...)
		for _, turn := range []struct {
			fetched, except []int64
			newest, lag     int64
		}{
			{fetched: []int64{0, 1, 2, 3, 4, 5}, except: []int64{1, 2, 4}, newest: 7, lag: 5},
			{fetched: []int64{1, 2}, except: []int64{1}, newest: 7, lag: 4},
			{fetched: []int64{1, 4, 6, 7}, except: []int64{4, 6}, newest: -1, lag: 2},
			{fetched: []int64{4}, newest: 6, lag: 1},
		} {
			m := f.join("g", 0)
			c := m.owned()[0]
			require.Equal(t, turn.fetched, positions(f.fetch(c, len(turn.fetched), 99)))
			newest, err := c.Cursor.Newest(t.Context())
			require.NoError(t, err)
			assert.Equal(t, turn.newest, newest)
			exact, err := c.Cursor.Commit(t.Context(), slices.Max(turn.fetched), turn.except)
			require.NoError(t, err)
			assert.True(t, exact)
			require.NoError(t, m.leave())

			_, err = c.Cursor.Commit(t.Context(), 7, nil)
			require.Error(t, err, "a former owner cannot commit")
			assert.Equal(t, turn.lag, f.lag())
		}
	})
}

func TestOffsetCommitsStopAtTheFirstException(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := declare(t, "mem://?commit=offset", 1)
		f.send(make([]backend.Message, 4)...)
		m := f.join("g", 0)
		f.fetch(m.owned()[0], 4, 99)
		exact, err := m.owned()[0].Cursor.Commit(t.Context(), 3, []int64{1})
		require.NoError(t, err)
		assert.False(t, exact)
		require.NoError(t, m.leave())
		assert.Equal(t, []int64{1, 2, 3}, positions(f.fetch(f.join("g", 0).owned()[0], 4, 99)))
	})
}

func TestRebalancesAreEvenAndSticky(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := declare(t, "mem://", 8)
		var members []*member
		leases := map[int]*backend.Lease{}
		moved := func() (n int) {
			total := 0
			for _, m := range members {
				owned := m.owned()
				assert.InDelta(t, 8/float64(len(members)), len(owned), 0.99)
				total += len(owned)
				for p, c := range owned {
					if leases[p] != c.Lease {
						leases[p] = c.Lease
						n++
					}
				}
			}
			assert.Equal(t, 8, total)
			return n
		}
		for len(members) < 10 {
			members = append(members, f.join("g", 0))
			assert.Equal(t, 8/len(members), moved())
		}
		for len(members) > 1 {
			held := len(members[0].owned())
			require.NoError(t, members[0].leave())
			members = members[1:]
			assert.Equal(t, held, moved())
		}
	})
}

func TestHandOverWaitsForTheOwner(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := declare(t, "mem://", 2)
		first := f.join("g", time.Minute)
		second := f.join("g", 0)
		assert.Empty(t, second.owned())
		assert.True(t, first.owned()[1].Lease.Valid())
		time.Sleep(time.Minute)
		assert.Len(t, second.owned(), 1)
	})
}

func TestDeletingATopicEndsItsUse(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := declare(t, "mem://", 1)
		f.send(backend.Message{})
		w, err := f.conn.Writer(t.Context(), f.topic)
		require.NoError(t, err)
		old := f.join("g", 0).owned()[0]
		standby := make(chan error)
		go func() {
			standby <- f.conn.Join(t.Context(), backend.Member{Topic: f.topic, Group: "g", Joined: func(bool) {}})
		}()
		synctest.Wait()

		require.NoError(t, f.conn.Delete(t.Context(), f.topic))
		require.ErrorIs(t, <-standby, backend.ErrTopicRecreated)
		_, err = f.conn.Declare(t.Context(), f.topic)
		require.NoError(t, err)
		batches := []backend.Batch{{Messages: make([]backend.Message, 1)}}
		w.Append(t.Context(), batches)
		require.ErrorIs(t, batches[0].Err, backend.ErrTopicRecreated)
		assert.Zero(t, f.lag())
		assert.NotEqual(t, old.Log, f.join("g", 0).owned()[0].Log)
	})
}

func TestClientsOfOneNameShareABroker(t *testing.T) {
	f := declare(t, "mem://a", 3)
	require.NoError(t, f.conn.Close(t.Context()))
	existing := backend.Topic{Name: f.topic.Name, Existing: true}
	partitions, err := open(t, "mem://a?commit=offset").Declare(t.Context(), existing)
	require.NoError(t, err)
	assert.Equal(t, 3, partitions)
	_, err = open(t, "mem://b").Declare(t.Context(), existing)
	require.ErrorIs(t, err, backend.ErrConfig)
}

func TestSizeLimit(t *testing.T) {
	f := declare(t, "mem://?max_message_bytes=10", 1)
	w, err := f.conn.Writer(t.Context(), f.topic)
	require.NoError(t, err)
	m := &backend.Message{Key: "k", Body: make([]byte, 9)}
	require.NoError(t, w.Check(m, 0))
	require.ErrorContains(t, w.Check(m, 1), "11 bytes, and max_message_bytes is 10")
}

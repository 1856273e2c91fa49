package outbox_test

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/orderedmq/orderedmq/dedup"
	"github.com/orderedmq/orderedmq/dedup/outbox"
	"github.com/orderedmq/orderedmq/dedup/sqlstore"
	"github.com/orderedmq/orderedmq/internal/sqldb"
	"github.com/orderedmq/orderedmq/internal/sqltest"
	"github.com/orderedmq/orderedmq/internal/storeurl"
	"github.com/orderedmq/orderedmq/ordered"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	patience = time.Minute
	poll     = 10 * time.Millisecond
)

var quiet = slog.New(slog.DiscardHandler)

type fixture struct {
	*storeurl.Store
	t   testing.TB
	box *outbox.Outbox
}

func open(t testing.TB, url string, config outbox.Config) fixture {
	t.Helper()
	f := fixture{Store: sqltest.Open(t, url, storeurl.Options{}), t: t}
	config.Logger = quiet
	var err error
	f.box, err = outbox.New(t.Context(), f.DB, "orders", config)
	require.NoError(t, err)
	return f
}

func each(t *testing.T, test func(t *testing.T, f fixture), dialects ...sqldb.Dialect) {
	t.Helper()
	t.Parallel()
	sqltest.Each(t, func(t *testing.T, url string) { test(t, open(t, url, outbox.Config{})) }, dialects...)
}

// begin adds messages in a transaction that it leaves open.
func (f fixture) begin(msgs ...ordered.Message) *sql.Tx {
	f.t.Helper()
	tx, err := f.DB.BeginTx(f.t.Context(), nil)
	require.NoError(f.t, err)
	require.NoError(f.t, outbox.Add(f.t.Context(), tx, f.box, msgs...))
	return tx
}

func (f fixture) add(msgs ...ordered.Message) {
	f.t.Helper()
	require.NoError(f.t, f.begin(msgs...).Commit())
}

// relay runs a relay until stop is called or the test ends.
func (f fixture) relay(producer ordered.OrderedProducer) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan error)
	go func() { done <- f.box.Relay(ctx, producer) }()
	stop = sync.OnceFunc(func() {
		cancel()
		assert.NoError(f.t, <-done)
	})
	f.t.Cleanup(stop)
	return stop
}

func (f fixture) awaitPending(want int64) {
	f.t.Helper()
	require.Eventually(f.t, func() bool {
		n, err := f.box.Pending(f.t.Context())
		return err == nil && n == want
	}, patience, poll)
}

func message(key, body string) ordered.Message { return ordered.Message{Key: key, Body: []byte(body)} }

// recorder is a producer that keeps what it is given.
type recorder struct {
	before func(ctx context.Context) error // if set, runs first and may fail the send

	mu   sync.Mutex
	msgs []ordered.Message
}

func (r *recorder) Send(ctx context.Context, msgs ...ordered.Message) error {
	if r.before != nil {
		if err := r.before(ctx); err != nil {
			return err
		}
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.msgs = append(r.msgs, msgs...)
	return nil
}

func (*recorder) Close(context.Context) error { return nil }

func (r *recorder) all() []ordered.Message {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.msgs)
}

// of returns "seq:body" for each message of a key, with bodies cut short.
func (r *recorder) of(key string) (lines []string) {
	for _, m := range r.all() {
		if m.Key == key {
			lines = append(lines, fmt.Sprintf("%d:%.10s", m.Seq, m.Body))
		}
	}
	return lines
}

func TestMessagesArriveAsAdded(t *testing.T) {
	each(t, func(t *testing.T, f fixture) {
		full := ordered.Message{
			Key: "a\x00\xff", ID: "id", Tag: "paid", Headers: map[string]string{"h": ""},
			Body: []byte{0, 255}, Time: time.UnixMilli(1_700_000_000_123),
		}
		given := []ordered.Message{full, {Key: "A"}, {Key: "a"}, {Key: "a "}, {Key: "a", Body: []byte{}}}
		f.add(given...)
		assert.Equal(t, ordered.Message{Key: "A"}, given[1], "the caller's message")

		var r recorder
		f.relay(&r)
		f.awaitPending(0)
		got := r.all()
		require.Len(t, got, len(given))
		full.Seq = 1
		assert.Equal(t, full, got[0])
		assert.Equal(t, []uint64{1, 1, 1, 2}, []uint64{got[1].Seq, got[2].Seq, got[3].Seq, got[4].Seq})
		assert.Nil(t, got[1].Body)
		assert.NotNil(t, got[4].Body)
		assert.NotEqual(t, got[1].ID, got[2].ID)
		assert.WithinDuration(t, time.Now(), got[1].Time, time.Hour)
	})
}

func TestRollbackSendsNothingAndLeavesNoGap(t *testing.T) {
	each(t, func(t *testing.T, f fixture) {
		var r recorder
		f.relay(&r)
		f.add(message("k", "first"))
		require.NoError(t, f.begin(message("k", "undone")).Rollback())
		f.add(message("k", "second"))
		f.awaitPending(0)
		assert.Equal(t, []string{"1:first", "2:second"}, r.of("k"))
	})
}

func TestLateCommitIsNotMissedAndBlocksNobody(t *testing.T) {
	each(t, func(t *testing.T, f fixture) {
		var r recorder
		f.relay(&r)
		late := f.begin(message("slow", "late"))
		f.add(slices.Repeat([]ordered.Message{message("quick", "")}, 100)...)
		f.awaitPending(0)
		assert.Len(t, r.all(), 100)
		require.NoError(t, late.Commit())
		f.awaitPending(0)
		assert.Equal(t, []string{"1:late"}, r.of("slow"))
	}, sqldb.Postgres, sqldb.MySQL)
}

func TestLockedRowIsNotSentAgain(t *testing.T) {
	each(t, func(t *testing.T, f fixture) {
		f.add(message("k", "1"))
		reader := f.begin()
		_, err := reader.ExecContext(t.Context(), "SELECT * FROM ordmq_outbox FOR SHARE")
		require.NoError(t, err)
		var r recorder
		f.relay(&r)
		require.Eventually(t, func() bool { return len(r.all()) > 0 }, patience, poll)
		assert.Never(t, func() bool { return len(r.all()) > 1 }, 300*time.Millisecond, poll)
		require.NoError(t, reader.Commit())
		f.add(message("k", "2"))
		f.awaitPending(0)
		assert.Equal(t, []string{"1:1", "2:2"}, r.of("k"))
	}, sqldb.Postgres, sqldb.MySQL)
}

func TestRacingWritersAndRelays(t *testing.T) {
	each(t, func(t *testing.T, f fixture) {
		const writers, rounds = 4, 25
		sqltest.Exec(t, f.Store, "CREATE TABLE commits (n INTEGER)")
		sqltest.Exec(t, f.Store, "INSERT INTO commits VALUES (0)")
		var r recorder
		stops := []func(){f.relay(&r), f.relay(&r), f.relay(&r)}

		// The counter says in which order the transactions committed.
		var order sync.Map
		write := func(id string, keys ...string) error {
			tx, err := f.DB.BeginTx(t.Context(), nil)
			if err != nil {
				return err
			}
			err = outbox.Add(t.Context(), tx, f.box, ordered.Message{Key: keys[0], ID: id}, ordered.Message{Key: keys[1], ID: id})
			_, updateErr := tx.ExecContext(t.Context(), "UPDATE commits SET n = n + 1")
			var n uint64
			readErr := tx.QueryRowContext(t.Context(), "SELECT n FROM commits").Scan(&n)
			order.Store(id, n)
			return errors.Join(err, updateErr, readErr, tx.Commit())
		}
		var running sync.WaitGroup
		for w := range writers {
			running.Go(func() {
				for i := range rounds {
					assert.NoError(t, write(fmt.Sprint(w, "-", i), []string{"a", "b", "a"}[w%2:]...))
					if w == 0 && i%10 == 9 {
						stops[i/10]()
					}
				}
			})
		}
		running.Wait()
		f.awaitPending(0)

		last := map[string]uint64{}
		for _, m := range r.all() {
			if m.Seq > last[m.Key] { // A stalled machine may cost a relay its lease, and cause repeats.
				last[m.Key]++
				require.Equal(t, last[m.Key], m.Seq)
			}
			committed, _ := order.Load(m.ID)
			require.Equal(t, committed, m.Seq)
		}
		assert.Equal(t, map[string]uint64{"a": writers * rounds, "b": writers * rounds}, last)
	})
}

func TestStandbySendsNothingUntilHandOver(t *testing.T) {
	each(t, func(t *testing.T, f fixture) {
		var first, second recorder
		stop := f.relay(&first)
		f.add(message("k", "1"))
		f.awaitPending(0)
		f.relay(&second)
		for range 10 {
			f.add(message("k", "n"))
			f.awaitPending(0)
		}
		stop()
		f.add(message("k", "last"))
		f.awaitPending(0)
		assert.Len(t, first.all(), 11)
		assert.Equal(t, []string{"12:last"}, second.of("k"))
	})
}

func TestFrozenRelayIsReplacedAndOnlyRepeats(t *testing.T) {
	each(t, func(t *testing.T, f fixture) {
		frozen, thaw := make(chan struct{}), make(chan struct{})
		freeze := sync.OnceFunc(func() { close(frozen); <-thaw })
		zombie := recorder{before: func(context.Context) error { freeze(); return nil }}
		f.add(message("k", "1"))
		stopZombie := f.relay(&zombie)
		<-frozen

		var successor recorder
		stop := f.relay(&successor)
		f.awaitPending(0)
		stop()
		// The zombie will delete its row, whose id must not have been used again.
		f.add(message("k", "2"))
		close(thaw)
		f.awaitPending(0)
		stopZombie()
		assert.Equal(t, []string{"1:1"}, successor.of("k"))
		assert.Equal(t, []string{"1:1", "2:2"}, zombie.of("k"))
		assert.Equal(t, successor.all()[0], zombie.all()[0], "a repeat has the same id")
	})
}

func TestLargeMessagesGoInBoundedBatches(t *testing.T) {
	each(t, func(t *testing.T, f fixture) {
		f.add(slices.Repeat([]ordered.Message{{Key: "k", Body: make([]byte, 1<<20)}}, 10)...)
		var r recorder
		var before []int
		r.before = func(context.Context) error { before = append(before, len(r.all())); return nil }
		stop := f.relay(&r)
		f.awaitPending(0)
		stop()
		assert.Equal(t, []int{0, 8}, before)
		assert.Len(t, r.all(), 10)
	})
}

func TestOutboxesAreSeparate(t *testing.T) {
	each(t, func(t *testing.T, f fixture) {
		other := f
		var err error
		other.box, err = outbox.New(t.Context(), f.DB, "Orders", outbox.Config{})
		require.NoError(t, err)
		f.add(message("k", "mine"))
		other.add(message("k", "other"))
		var r recorder
		other.relay(&r)
		other.awaitPending(0)
		f.awaitPending(1)
		assert.Equal(t, []string{"1:other"}, r.of("k"))
	})
}

func TestAddInAHandlerHappensOnce(t *testing.T) {
	each(t, func(t *testing.T, f fixture) {
		handler := dedup.Once(f.SQL, func(ctx context.Context, tx sqlstore.Tx, d *ordered.Delivery) error {
			if err := outbox.Add(ctx, tx, f.box, message(d.Key, "shipped")); err != nil || d.Attempt > 1 {
				return err
			}
			return assert.AnError
		})
		for attempt, want := range []error{assert.AnError, nil, nil} {
			d := &ordered.Delivery{Message: ordered.Message{Key: "k", ID: "1"}, Attempt: attempt + 1}
			require.ErrorIs(t, handler.Handle(t.Context(), d), want)
		}
		var r recorder
		f.relay(&r)
		f.awaitPending(0)
		assert.Equal(t, []string{"1:shipped"}, r.of("k"))
	})
}

func TestAddRefusesBadInput(t *testing.T) {
	each(t, func(t *testing.T, f fixture) {
		ctx, good := t.Context(), message("k", "good")
		require.ErrorContains(t, outbox.Add(ctx, f.DB, f.box, good), "*sql.DB is not a transaction")
		tx := f.begin()
		for want, bad := range map[string]ordered.Message{
			"message 2, key \"\": the key is empty": {},
			"leave Message.Seq at 0":                {Key: "k", Seq: 7},
			"reserved":                              {Key: "k", Headers: map[string]string{"ordmq-id": "x"}},
		} {
			require.ErrorContains(t, outbox.Add(ctx, tx, f.box, good, bad), want)
		}
		require.NoError(t, tx.Commit())
		f.awaitPending(0)
		_, err := outbox.New(ctx, f.DB, "", outbox.Config{})
		require.ErrorIs(t, err, ordered.ErrConfig)
	}, sqldb.SQLite)
}

func TestRelayEndsOnWhatCannotHeal(t *testing.T) {
	each(t, func(t *testing.T, f fixture) {
		f.add(message("k", "1"))
		for _, cause := range []error{ordered.ErrAuth, ordered.ErrClosed} {
			err := f.box.Relay(t.Context(), &recorder{before: func(context.Context) error { return cause }})
			require.ErrorIs(t, err, cause)
		}
		f.awaitPending(1)
		assert.Empty(t, f.held())
	}, sqldb.SQLite)
}

func TestRelayRidesOutACutConnection(t *testing.T) {
	t.Parallel()
	sqltest.Each(t, func(t *testing.T, url string) {
		f := open(t, url, outbox.Config{})
		var network sqltest.Network
		remote := fixture{Store: sqltest.Open(t, url, storeurl.Options{Dialer: network.Dial}), t: t}
		var err error
		remote.box, err = outbox.New(t.Context(), remote.DB, "orders", outbox.Config{Logger: quiet})
		require.NoError(t, err)

		// The database goes away between a send and the deletion of its rows.
		cut := sync.OnceFunc(network.Down)
		r := recorder{before: func(context.Context) error { cut(); return nil }}
		f.add(message("k", "1"))
		remote.relay(&r)
		require.Eventually(t, func() bool { return network.Refused() > 1 }, patience, poll)
		f.add(message("k", "2"))
		network.Up()
		f.awaitPending(0)
		assert.Equal(t, []string{"1:1", "2:2"}, r.of("k"))
	}, sqldb.Postgres, sqldb.MySQL)
}

func TestDDL(t *testing.T) {
	each(t, func(t *testing.T, f fixture) {
		config := outbox.Config{TablePrefix: "own_", ExistingTables: true}
		_, err := outbox.New(t.Context(), f.DB, "orders", config)
		require.ErrorContains(t, err, "outbox.DDL")
		script, err := outbox.DDL(string(f.Dialect), config)
		require.NoError(t, err)
		sqltest.Script(t, f.Store, script)
		f.box, err = outbox.New(t.Context(), f.DB, "orders", config)
		require.NoError(t, err)
		f.add(message("k", "1"))
		assert.Equal(t, []int{1}, sqltest.Column[int](t, f.Store, "SELECT count(*) FROM own_outbox"))
	})
}

// BenchmarkRelay drains a backlog of 200-byte messages into a producer that does
// nothing, so it measures the database's side.
func BenchmarkRelay(b *testing.B) {
	for _, dialect := range []sqldb.Dialect{sqldb.Postgres, sqldb.MySQL, sqldb.SQLite} {
		b.Run(string(dialect), func(b *testing.B) {
			f := open(b, sqltest.URL(b, dialect), outbox.Config{})
			msgs := make([]ordered.Message, b.N)
			for i := range msgs {
				msgs[i] = ordered.Message{Key: fmt.Sprint(i % 1000), Body: make([]byte, 200)}
			}
			f.add(msgs...)
			b.ResetTimer()
			ctx, cancel := context.WithCancel(b.Context())
			require.NoError(b, f.box.Relay(ctx, &countdown{left: b.N, done: cancel}))
			b.StopTimer()
			b.ReportMetric(float64(b.N)/b.Elapsed().Seconds(), "msgs/s")
		})
	}
}

type countdown struct {
	ordered.OrderedProducer
	left int
	done func()
}

func (c *countdown) Send(_ context.Context, msgs ...ordered.Message) error {
	if c.left -= len(msgs); c.left <= 0 {
		c.done()
	}
	return nil
}

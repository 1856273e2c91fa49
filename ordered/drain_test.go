package ordered_test

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/orderedmq/orderedmq/backend"
	"github.com/orderedmq/orderedmq/ordered"
)

// slowKeyA takes a second for key a and fails if it was cancelled meanwhile.
func slowKeyA(ctx context.Context, d *ordered.Delivery) error {
	if d.Key == "a" {
		time.Sleep(time.Second)
	}
	return ctx.Err()
}

func TestDrainRepeatsNothing(t *testing.T) {
	for url, drained := range map[string]string{exactCommits: "b1 a1", offsetCommits: "b1 a1 a2"} {
		bubble(t, url, func(f *fixture) {
			f.send("a1 a2 b1 a3")
			c := f.consume(ordered.ConsumerConfig{}, f.handler(slowKeyA))
			require.NoError(f, c.stop())
			assert.Equal(f, drained, f.noted(""), "a drain runs only what the commit needs")

			f.start(c.Consumer, f.handler(slowKeyA))
			pass(time.Minute)
			assert.Equal(f, "b1 a1 a2 a3", f.noted(""))
		})
	}
}

func TestHandOverRepeatsNothing(t *testing.T) {
	for _, url := range []string{exactCommits, offsetCommits} {
		bubble(t, url, func(f *fixture) {
			f.topic.Partitions = 4
			keys := strings.Fields("a b c d e f g h")
			for i := 1; i <= 20; i++ {
				for _, key := range keys {
					f.send(series(key, i, i))
				}
			}
			h := f.handler(func(_ context.Context, d *ordered.Delivery) error {
				if time.Sleep(time.Duration(d.Key[0]-'a'+1) * 10 * time.Millisecond); d.Seq%7 == 0 && d.Attempt == 1 {
					return errBoom
				}
				return nil
			})
			first := f.consume(ordered.ConsumerConfig{}, h)
			pass(200 * time.Millisecond)
			f.consume(ordered.ConsumerConfig{}, h)
			pass(300 * time.Millisecond)
			require.NoError(f, first.stop())
			pass(time.Minute)
			for _, key := range keys {
				assert.Equal(f, series(key, 1, 20), f.noted(key))
			}
		})
	}
}

func TestDrainDoesNotWaitForAKeyThatKeepsFailing(t *testing.T) {
	for url, want := range map[string]error{exactCommits: nil, offsetCommits: ordered.ErrDrainIncomplete} {
		bubble(t, url, func(f *fixture) {
			f.send("a1 b1")
			c := f.consume(ordered.ConsumerConfig{}, failing("a1", errBoom))
			pass(time.Minute)
			start := time.Now()
			assert.ErrorIs(f, c.stop(), want)
			assert.Zero(f, time.Since(start))
		})
	}
}

func TestDrainTimeoutCancelsAndSavesTheRest(t *testing.T) {
	bubble(t, exactCommits, func(f *fixture) {
		f.send("a1 b1 c1")
		start := time.Now()
		c := f.consume(ordered.ConsumerConfig{}, f.handler(func(ctx context.Context, d *ordered.Delivery) error {
			switch d.Key {
			case "a":
				<-ctx.Done()
				assert.Equal(f, 20*time.Second, time.Since(start))
			case "b":
				time.Sleep(time.Minute) // ignores its context
			}
			return ctx.Err()
		}))
		err := c.stop()
		require.ErrorIs(f, err, ordered.ErrDrainIncomplete)
		assert.ErrorContains(f, err, "DrainTimeout")
		assert.Less(f, time.Since(start), 22*time.Second)

		f.start(c.Consumer, f.handler(nil))
		assert.Equal(f, "c1 a1", f.noted(""), "b is still locked")
		pass(time.Minute)
		assert.Equal(f, "c1 a1 b1", f.noted(""))
	})
}

// packedCursor can only commit whole packs of four.
type packedCursor struct{ editedCursor }

func (c packedCursor) Commit(ctx context.Context, through int64, except []int64) (bool, error) {
	if through%4 != 3 || len(except) > 0 {
		return false, nil
	}
	return c.Cursor.Commit(ctx, through, nil)
}

func TestDrainFinishesAPack(t *testing.T) {
	withFaults(t, func(f *fixture, faults *faults) {
		faults.claim = func(c *backend.Claim) {
			c.Cursor = packedCursor{editedCursor{c.Cursor, func(r *backend.Record) error {
				r.PackEnd = r.Pos | 3
				return nil
			}}}
		}
		f.send(series("a", 1, 8))
		require.NoError(f, f.consume(ordered.ConsumerConfig{Window: 2}, f.handler(slowKeyA)).stop())
		assert.Equal(f, series("a", 1, 4), f.noted(""))
	})
}

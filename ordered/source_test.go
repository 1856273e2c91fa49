package ordered_test

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/orderedmq/orderedmq/backend"
	"github.com/orderedmq/orderedmq/dedup/memstore"
	"github.com/orderedmq/orderedmq/ordered"
)

// foreign makes every message look as if another client had sent only its body.
func foreign(log string) func(*backend.Claim) {
	return func(c *backend.Claim) {
		c.Log = log
		c.Cursor = editedCursor{c.Cursor, func(r *backend.Record) error {
			r.Message = ordered.Message{Body: r.Body, Headers: r.Headers}
			return nil
		}}
	}
}

func (f *fixture) sendBodies(bodies ...string) {
	for _, body := range bodies {
		f.sendMessages(ordered.Message{Key: "k", Body: []byte(body), Headers: map[string]string{"n": "7"}})
	}
}

func TestFieldsComeFromTheirSources(t *testing.T) {
	withFaults(t, func(f *fixture, faults *faults) {
		faults.claim = foreign("")
		f.sendBodies(`{"order":{"id":12345678901234567890}}`)
		f.consume(ordered.ConsumerConfig{
			Key: ordered.Source{JSON: "order.id"}, Seq: ordered.Source{Header: "n"},
			ID: ordered.Source{Func: func(m *ordered.Message) (string, error) { return "of-" + m.Key, nil }},
		}, ordered.HandlerFunc(func(_ context.Context, d *ordered.Delivery) error {
			f.note(fmt.Sprintln(d.Key, d.ID, d.Seq))
			return nil
		}))
		assert.Equal(f, "12345678901234567890 of-12345678901234567890 7\n", f.noted(""))
	})
}

func TestMessageWithoutItsKeyIsHeld(t *testing.T) {
	for body, want := range map[string]string{
		`{"other":1}`:              `no string or number at "key"`,
		`{"key":"a"`:               "not valid JSON",
		strings.Repeat("[", 1<<19): "not valid JSON",
	} {
		withFaults(t, func(f *fixture, faults *faults) {
			faults.claim = foreign("log")
			f.sendBodies(body, `{"key":"a"}`)
			c := f.consume(ordered.ConsumerConfig{Key: ordered.Source{JSON: "key"}}, f.handler(nil))
			pass(time.Minute)
			assert.Equal(f, "log@1", f.noted(""))
			assert.False(f, f.drained())
			stuck := c.Stuck()
			require.Len(f, stuck, 1)
			assert.Contains(f, stuck[0].Error, want)
			require.NoError(f, c.Skip(f.ctx, stuck[0].Key, stuck[0].ID))
			pass(time.Second)
			assert.True(f, f.drained())
		})
	}
}

func TestKeylessMessagesKeepTheirPartitionsOrder(t *testing.T) {
	withFaults(t, func(f *fixture, faults *faults) {
		faults.claim = foreign("log")
		f.sendBodies("x", "y")
		c := f.consume(ordered.ConsumerConfig{}, f.handler(taking(time.Second)))
		assert.Equal(f, 1, c.Stats().InFlight)
		pass(2 * time.Second)
		assert.Equal(f, "log@0 log@1", f.noted(""))
	})
}

func TestOnceAsksForAnIDWhereThereIsNone(t *testing.T) {
	withFaults(t, func(f *fixture, faults *faults) {
		faults.claim = foreign("")
		f.sendBodies("x", "y", "x")
		store := memstore.New(memstore.Config{})
		assert.ErrorContains(f, f.consume(ordered.ConsumerConfig{}, once(store, nil)).result(), "set ConsumerConfig.ID")
		c := f.consume(ordered.ConsumerConfig{ID: ordered.Source{ContentHash: true}}, once(store, nil))
		assert.Equal(f, ordered.Counts{Applied: 2, Duplicates: 1}, c.Stats().Counts)
	})
}

func TestBrokerIDsTellResendsApart(t *testing.T) {
	bubble(t, exactCommits, func(f *fixture) {
		f.send("a1 a1")
		c := f.consume(ordered.ConsumerConfig{ID: ordered.Source{Broker: true}}, once(memstore.New(memstore.Config{}), nil))
		assert.Equal(f, ordered.Counts{Applied: 2}, c.Stats().Counts)
	})
}

func TestInvalidJSONHoldsItsKey(t *testing.T) {
	bubble(t, exactCommits, func(f *fixture) {
		h := map[string]string{"order": "o"}
		f.sendMessages(ordered.Message{Key: "x", Headers: h, Body: []byte(`{"id":"o1"`)},
			ordered.Message{Key: "x", Headers: h, Body: []byte(`{"id":"o2"}`)})
		f.consume(ordered.ConsumerConfig{Key: ordered.Source{Header: "order"}, ID: ordered.Source{JSON: "id"}}, f.handler(nil))
		pass(time.Second)
		assert.Empty(f, f.noted(""))
	})
}

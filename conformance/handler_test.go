package conformance

import (
	"context"
	"strconv"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	_ "github.com/orderedmq/orderedmq/backend/mem"
	"github.com/orderedmq/orderedmq/dedup"
	"github.com/orderedmq/orderedmq/dedup/memstore"
	"github.com/orderedmq/orderedmq/ordered"
)

func deposits() []ordered.Message {
	msgs := make([]ordered.Message, 200)
	for i := range msgs {
		msgs[i] = ordered.Message{Key: "account-" + strconv.Itoa(i%2), Body: []byte(strconv.Itoa(i))}
	}
	return msgs
}

func TestRunHandlerAcceptsAnEffectUnderOnce(t *testing.T) {
	RunHandler(t, Config{URL: "mem://"}, deposits(), func() (ordered.Handler, func() [][]string) {
		store := memstore.New(memstore.Config{})
		handler := dedup.Once(store, func(_ context.Context, tx *memstore.Tx, d *ordered.Delivery) error {
			tx.Append(d.Key, string(d.Body))
			return nil
		})
		return handler, func() [][]string { return [][]string{store.List("account-0"), store.List("account-1")} }
	})
}

func TestRunHandlerRejectsAPlainCounter(t *testing.T) {
	p, err := Config{URL: "mem://"}.plan()
	require.NoError(t, err)
	err = compare(t.Context(), p, deposits(), func() (ordered.Handler, func() int64) {
		var n atomic.Int64
		return ordered.HandlerFunc(func(context.Context, *ordered.Delivery) error { n.Add(1); return nil }), n.Load
	})
	assert.ErrorContains(t, err, "clean run: 200\n")
}

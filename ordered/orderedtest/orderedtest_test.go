package orderedtest_test

import (
	"context"
	"errors"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/orderedmq/orderedmq/dedup"
	"github.com/orderedmq/orderedmq/dedup/memstore"
	"github.com/orderedmq/orderedmq/ordered"
	"github.com/orderedmq/orderedmq/ordered/orderedtest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestOnceHandler(t *testing.T) {
	store := memstore.New(memstore.Config{})
	h := dedup.Once(store, func(_ context.Context, tx *memstore.Tx, d *ordered.Delivery) error {
		tx.Append(d.Key, d.ID)
		if d.Attempt == 1 {
			return ordered.RetryAfter(time.Hour, errors.New("busy"))
		}
		return nil
	})
	paid, shipped := ordered.Message{Key: "order", ID: "paid"}, ordered.Message{Key: "order", ID: "shipped"}

	assert.Equal(t, orderedtest.Result{Counts: ordered.Counts{Applied: 2, Duplicates: 1, Failures: 2}},
		orderedtest.Run(t, h, paid, shipped, paid))
	assert.Equal(t, ordered.Counts{Duplicates: 1}, orderedtest.Run(t, h, shipped).Counts)
	assert.Equal(t, []string{"paid", "shipped"}, store.List("order"))
}

func TestFailuresAreReported(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		errNo := errors.New("no")
		verdicts := map[string]error{"fails": errNo, "held": ordered.Permanent(errNo), "discarded": ordered.Discard(errNo)}
		result := orderedtest.Run(t,
			ordered.HandlerFunc(func(_ context.Context, d *ordered.Delivery) error { return verdicts[d.Key] }),
			slices.Repeat([]ordered.Message{{Key: "fails"}, {Key: "held"}, {Key: "discarded"}, {Key: "fine"}}, 2)...)

		assert.Equal(t, ordered.Counts{Applied: 2, Discarded: 2, Failures: 4}, result.Counts)
		attempts := map[string]int{}
		for _, k := range result.Stuck {
			attempts[k.Key] = k.Attempts
		}
		assert.Equal(t, map[string]int{"fails": 3, "held": 1}, attempts)
	})
}

func TestBatchIsStuckOnItsCulprit(t *testing.T) {
	result := orderedtest.Run(t, ordered.Batch(10, func(_ context.Context, ds []*ordered.Delivery) error {
		if slices.ContainsFunc(ds, func(d *ordered.Delivery) bool { return d.ID == "2" }) {
			return errors.New("no")
		}
		return nil
	}), ordered.Message{Key: "k", ID: "1"}, ordered.Message{Key: "k", ID: "2"}, ordered.Message{Key: "k", ID: "3"})
	require.Len(t, result.Stuck, 1)
	assert.Equal(t, "2", result.Stuck[0].ID)
	assert.EqualValues(t, 1, result.Applied)
}

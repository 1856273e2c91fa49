package typed_test

import (
	"context"
	"fmt"
	"log"
	"math"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/orderedmq/orderedmq/dedup"
	"github.com/orderedmq/orderedmq/dedup/memstore"
	"github.com/orderedmq/orderedmq/ordered"
	"github.com/orderedmq/orderedmq/ordered/orderedtest"
	"github.com/orderedmq/orderedmq/ordered/typed"
)

type Payment struct {
	Cents int `json:"cents"`
}

func Example() {
	m, err := typed.Message("order-1", Payment{Cents: 995})
	if err != nil {
		log.Fatal(err)
	}
	h := typed.Handler(func(_ context.Context, d *ordered.Delivery, p Payment) error {
		fmt.Println(d.Key, "paid", p.Cents)
		return nil
	})
	if err := h.Handle(context.Background(), &ordered.Delivery{Message: m}); err != nil {
		log.Fatal(err)
	}
	// Output: order-1 paid 995
}

func TestUndecodableBodyHoldsItsKey(t *testing.T) {
	store := memstore.New(memstore.Config{})
	for name, h := range map[string]ordered.Handler{
		"plain": typed.Handler(func(context.Context, *ordered.Delivery, Payment) error { return nil }),
		"once": dedup.Once(store, typed.Effect(func(_ context.Context, tx *memstore.Tx, _ *ordered.Delivery, p Payment) error {
			tx.Append("cents", fmt.Sprint(p.Cents))
			return nil
		})),
	} {
		result := orderedtest.Run(t, h,
			ordered.Message{Key: "good", Body: []byte(`{"cents":5,"added_later":1}`)},
			ordered.Message{Key: "bad", Body: []byte(`{"cents":"five"}`)})
		require.Len(t, result.Stuck, 1, name)
		assert.True(t, result.Stuck[0].Held, name)
		assert.Contains(t, result.Stuck[0].Error, "decode the body as typed_test.Payment", name)
	}
	assert.Equal(t, []string{"5"}, store.List("cents"))
}

func TestSendIsAllOrNothing(t *testing.T) {
	client, err := ordered.Open(t.Context(), "mem://")
	require.NoError(t, err)
	defer client.Close(t.Context())
	producer, err := client.Producer(t.Context(), ordered.Topic{Name: "numbers"}, ordered.ProducerConfig{})
	require.NoError(t, err)

	require.ErrorIs(t, typed.Send(t.Context(), producer, "k", 1, math.NaN()), ordered.ErrNotSent)
	require.NoError(t, typed.Send(t.Context(), producer, "k", 1, 2, 3))
	assert.EqualValues(t, 3, producer.Stats().Sent)
}

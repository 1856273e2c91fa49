package memstore_test

import (
	"context"
	"fmt"
	"strconv"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"go.uber.org/goleak"

	"github.com/orderedmq/orderedmq/dedup"
	"github.com/orderedmq/orderedmq/dedup/memstore"
	"github.com/orderedmq/orderedmq/dedup/storetest"
	"github.com/orderedmq/orderedmq/ordered"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestStore(t *testing.T) {
	storetest.Run(t, func(_ *testing.T, config storetest.Config) storetest.Subject[*memstore.Tx] {
		store := memstore.New(memstore.Config{Retention: config.Retention, ParkedBytes: config.ParkedBytes})
		return storetest.Subject[*memstore.Tx]{
			Store: store,
			Append: func(_ context.Context, tx *memstore.Tx, log storetest.Log, value string) error {
				tx.Append(log.Name, value)
				return nil
			},
			Len: func(_ context.Context, _ *memstore.Tx, log storetest.Log) (int, error) {
				return len(store.List(log.Name)), nil
			},
			List: func(_ context.Context, log storetest.Log) ([]string, error) { return store.List(log.Name), nil },
		}
	})
}

func TestKeysThatShareAValueLoseNoUpdate(t *testing.T) {
	store := memstore.New(memstore.Config{})
	handler := dedup.Once(store, func(_ context.Context, tx *memstore.Tx, _ *ordered.Delivery) error {
		total, _ := strconv.Atoi(tx.Get("total"))
		tx.Set("total", strconv.Itoa(total+1))
		assert.Equal(t, strconv.Itoa(total+1), tx.Get("total"))
		return nil
	})
	var keys sync.WaitGroup
	for key := range 8 {
		keys.Go(func() {
			for id := range 200 {
				d := &ordered.Delivery{Message: ordered.Message{Key: fmt.Sprint(key), ID: fmt.Sprint(id)}}
				assert.NoError(t, handler.Handle(t.Context(), d))
			}
		})
	}
	keys.Wait()
	assert.Equal(t, "1600", store.Get("total"))
	assert.False(t, store.Traits().Durable)
}

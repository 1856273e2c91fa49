package main

import (
	"context"
	"io"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/orderedmq/orderedmq/conformance/brokers"
)

func TestOrders(t *testing.T) {
	t.Run("mem", func(t *testing.T) { testOrders(t, "mem://") })
	for _, kind := range []brokers.Kind{brokers.RabbitMQ, brokers.Kafka, brokers.RocketMQ} {
		t.Run(string(kind), func(t *testing.T) {
			t.Parallel()
			testOrders(t, brokers.URL(t, kind))
		})
	}
}

func testOrders(t *testing.T, url string) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	defer cancel()
	var out strings.Builder
	require.NoError(t, run(ctx, &out, url, 50))
	assert.Contains(t, out.String(), "order-hasty  SHIPPED  rejected: it cannot follow [CREATED]\n")
	assert.Contains(t, out.String(), "OK: 203 events, each handled in its order's sequence; 50 orders completed, 1 rejected\n")

	turns := slices.Compact(regexp.MustCompile(`order-\d+`).FindAllString(out.String(), -1))
	assert.Greater(t, len(turns), 100, "the orders should interleave")
}

func TestAuditNoticesWrongDelivery(t *testing.T) {
	for name, order := range map[string][]int{
		"swapped":  {0, 2, 1, 3, 4, 5, 6},
		"lost":     {0, 1, 2, 4, 5, 6},
		"repeated": {0, 1, 1, 2, 3, 4, 5, 6},
	} {
		events, shop := script(1), newShop(io.Discard)
		for _, i := range order {
			shop.apply(events[i].Key, events[i].Tag)
		}
		assert.ErrorContains(t, shop.audit(events), "order-1001 was sent as", name)
	}
}

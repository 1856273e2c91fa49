package admin_test

import (
	"context"
	"encoding/json"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"

	_ "github.com/orderedmq/orderedmq/backend/mem"
	"github.com/orderedmq/orderedmq/ordered"
	"github.com/orderedmq/orderedmq/ordered/admin"
)

func ExampleHandler() {
	ctx := context.Background()
	client, err := ordered.Open(ctx, "mem://admin-example")
	if err != nil {
		log.Panic(err)
	}
	defer client.Close(ctx)
	consumer, err := client.Consumer(ctx, ordered.Topic{Name: "orders"}, ordered.ConsumerConfig{Group: "billing"})
	if err != nil {
		log.Panic(err)
	}

	// Serve this where only operators reach it. The page is at /ordmq/.
	mux := http.NewServeMux()
	mux.Handle("/ordmq/", admin.Handler(admin.Config{Actions: true}, consumer))

	answer := httptest.NewRecorder()
	mux.ServeHTTP(answer, httptest.NewRequestWithContext(ctx, http.MethodGet, "http://localhost/ordmq/state", nil))
	var state admin.State
	if err := json.Unmarshal(answer.Body.Bytes(), &state); err != nil {
		log.Panic(err)
	}
	for _, c := range state.Consumers {
		fmt.Printf("%s / %s: %d stuck keys\n", c.Topic, c.Group, len(c.Stuck))
	}
	// Output: orders / billing: 0 stuck keys
}

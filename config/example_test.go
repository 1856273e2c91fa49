package config_test

import (
	"context"
	"fmt"
	"log"

	_ "github.com/orderedmq/orderedmq/backend/mem"
	"github.com/orderedmq/orderedmq/config"
	"github.com/orderedmq/orderedmq/ordered"
)

func ExampleLoad() {
	ctx := context.Background()
	file, err := config.Load("testdata/ordmq.yaml")
	if err != nil {
		log.Fatal(err)
	}
	topic, settings, err := file.Consumer("billing")
	if err != nil {
		log.Fatal(err)
	}
	client, err := ordered.OpenConfig(ctx, file.Broker)
	if err != nil {
		log.Fatal(err)
	}
	defer client.Close(ctx)

	if _, err := client.Consumer(ctx, topic, settings); err != nil {
		log.Print(err)
		return
	}
	fmt.Println(topic.Name, topic.Partitions, topic.Groups, settings.Concurrency)
	// Output: orders 16 [audit billing] 256
}

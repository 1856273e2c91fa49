package redisstore_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"strconv"

	"github.com/redis/go-redis/v9"

	"github.com/orderedmq/orderedmq/dedup"
	"github.com/orderedmq/orderedmq/dedup/redisstore"
	"github.com/orderedmq/orderedmq/ordered"
)

// wallet adds each message's amount to its key's balance, unless that overdraws it.
func wallet(ctx context.Context, tx *redisstore.Tx, d *ordered.Delivery) error {
	amount, err := strconv.Atoi(string(d.Body))
	if err != nil {
		return ordered.Permanent(err)
	}
	key := redisstore.Key(d.Key, "balance")
	balance, err := tx.Read().Get(ctx, key).Int()
	if err != nil && !errors.Is(err, redis.Nil) {
		return err
	}
	if balance+amount < 0 {
		return ordered.Discard(errors.New("insufficient funds"))
	}
	tx.Queue("SET", key, balance+amount)
	return nil
}

// A wallet whose balance is exact, however often a payment is delivered.
func Example() {
	ctx := context.Background()
	client := redis.NewClient(&redis.Options{Addr: "localhost:6379"})
	store, err := redisstore.New(ctx, client, redisstore.Config{})
	if err != nil {
		log.Fatal(err)
	}
	handler := dedup.Once(store, wallet) // for Consumer.Consume

	payment := &ordered.Delivery{Message: ordered.Message{Key: "wallet-7", ID: "payment-1", Body: []byte("100")}}
	for range 3 {
		if err := handler.Handle(ctx, payment); err != nil {
			log.Fatal(err)
		}
	}
	fmt.Println(client.Get(ctx, redisstore.Key("wallet-7", "balance")).Val()) // 100
}

func ExampleKey() {
	fmt.Println(redisstore.Key("wallet-7", "balance"))
	// Output: {wallet-7}:balance
}

// Package ordered handles the messages of one key in order, and different keys
// in parallel, the same way on RabbitMQ, RocketMQ and Kafka.
//
// [Open] a [Client] on a broker's URL, after importing its driver:
//
//	import _ "github.com/orderedmq/orderedmq/backend/kafka"
//
// A [Producer] sends each key to one partition of a [Topic]. A [Consumer] shares
// the partitions with the other members of its group, and keeps a queue for
// each key in them.
//
// # Guarantees
//
// A message is settled when it is applied, recognised as a duplicate, filtered
// out, or given up by the user's explicit choice.
//
//   - Durable: a send that returned nil reaches every group of the topic.
//   - Ordered: a message is not started before its key's earlier ones are settled.
//   - Serial: calls for one key never overlap while ownership holds, nor ever
//     within one consumer.
//   - Independent: a slow or failing key delays only itself, while a worker is
//     free and its backlog fits the window or the store.
//   - Clean: after a drain that finished, no settled message is handled again.
//     A crash may repeat messages, never skip them.
//   - Once: with package dedup, each effect is stored exactly once, in order.
//   - Bounded: memory and goroutines are limited by configuration.
//   - Faithful: a message arrives as sent, or is refused before it leaves.
package ordered

// Package all registers every driver of this module, so that a program's broker
// is a matter of its URL alone. To link only one broker's client, import that
// driver instead.
package all

import (
	_ "github.com/orderedmq/orderedmq/backend/kafka"    // kafka://
	_ "github.com/orderedmq/orderedmq/backend/mem"      // mem://
	_ "github.com/orderedmq/orderedmq/backend/rabbitmq" // amqp:// and amqps://
	_ "github.com/orderedmq/orderedmq/backend/rocketmq" // rocketmq://
)

package drivertest

import "go.uber.org/goleak"

const rocketMQClient = "github.com/apache/rocketmq-client-go/v2/"

// rocketMQLeftovers names the functions in which rocketmq-client-go leaves
// goroutines that nothing can stop. A client that was not shut down has others
// too, so ignoring these hides no leak of ours.
var rocketMQLeftovers = []string{
	// Importing the client starts this one, for good.
	"github.com/patrickmn/go-cache.(*janitor).Run",

	// Each client's timers sleep for up to 10 s before they look for a shutdown,
	// and its connection to a name server lasts until it has idled for 120 s.
	rocketMQClient + "internal.(*rmqClient).Start.func1.1",
	rocketMQClient + "internal.(*rmqClient).Start.func1.3",
	rocketMQClient + "internal.(*rmqClient).Start.func1.4",
	rocketMQClient + "internal/remote.(*remotingClient).receiveResponse",

	// With consume=listener, pulls last for up to 30 s, listeners for 5 s, and
	// statistics sleep for a minute, an hour or a month.
	rocketMQClient + "consumer.(*pushConsumer).pullMessage",
	rocketMQClient + "consumer.(*pushConsumer).consumeMessageOrderly",
	rocketMQClient + "consumer.(*statsItemSet).init.func4",
	rocketMQClient + "consumer.(*statsItemSet).init.func5",
	rocketMQClient + "consumer.(*statsItemSet).init.func6",
	rocketMQClient + "consumer.(*pushConsumer).Start.func1.3",
	rocketMQClient + "internal.(*rmqClient).RebalanceIfNotPaused", // if a shutdown interrupts it, for 3 s
}

// IgnoreRocketMQ returns the options with which goleak passes rocketMQLeftovers.
func IgnoreRocketMQ() []goleak.Option {
	options := make([]goleak.Option, len(rocketMQLeftovers))
	for i, name := range rocketMQLeftovers {
		options[i] = goleak.IgnoreAnyFunction(name)
	}
	return options
}

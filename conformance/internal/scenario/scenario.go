// Package scenario holds the suite's workloads, and runs them: each sends
// messages under faults, heals, drains, and has its history checked.
package scenario

import (
	"github.com/orderedmq/orderedmq/conformance/internal/history"
)

// Scenario is a script, and the guarantees that it puts to the test.
type Scenario struct {
	Name, About string
	guarantees  []history.Guarantee
	// alone marks a scenario that would disturb the others.
	alone  bool
	script func(*run)
}

// Shorter names for the table.
const (
	durable     = history.Durable
	inOrder     = history.Ordered
	serial      = history.Serial
	independent = history.Independent
	clean       = history.Clean
	once        = history.Once
	bounded     = history.Bounded
	faithful    = history.Faithful
)

// All lists the scenarios. Those that mostly wait come first, to start early.
var All = []Scenario{
	define("crash", "consumers killed, and frozen past their ownership", crash, durable, inOrder, serial),
	define("partition", "a consumer whose network goes silent", partition, durable, inOrder, serial),
	define("network", "connections cut and delayed, replies dropped, a send that trails its retry", network, durable, inOrder, serial),
	define("once", "an effect under kills, freezes, resends and connections cut at commit", exactlyOnce, durable, inOrder, serial, once),
	define("dead-letters", "messages given up while owners race", deadLetters, durable, inOrder, once, faithful),
	define("parking", "a failing key with more behind it than memory holds", parking, durable, inOrder, independent, once, bounded, faithful),
	define("sequences", "numbered messages that arrive out of order on different queues", sequences, durable, inOrder, once, faithful),
	define("move", "an outbox moving between brokers and partition counts under traffic", move, durable, inOrder, once),
	define("churn", "a large load while consumers join and leave", churn, durable, inOrder, serial, clean),
	define("storm", "consumers that leave as soon as they join", storm, durable, inOrder, serial, clean),
	define("handlers", "errors, panics, hangs, discards, a filter and a hot key", handlers, durable, inOrder, serial, clean),
	define("poison", "a failing key and a blocked one, across a hand-over", poison, durable, inOrder, serial, independent),
	define("producers", "two producers on one key, and cancelled sends", producers, durable, inOrder, faithful),
	define("content", "keys, ids, tags, headers and bodies that brokers mishandle", content, durable, inOrder, faithful),
	define("backlog", "a backlog many times the window, behind handlers that wait", backlog, durable, inOrder, bounded),
	define("store-outage", "the store unreachable for a while", storeOutage, durable, inOrder, once),
	{
		Name: "broker-restart", About: "the broker killed and restarted under traffic",
		script: brokerRestart, guarantees: []history.Guarantee{durable, inOrder, serial}, alone: true,
	},
}

func define(name, about string, script func(*run), guarantees ...history.Guarantee) Scenario {
	return Scenario{Name: name, About: about, script: script, guarantees: guarantees}
}

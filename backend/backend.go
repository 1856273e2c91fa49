// Package backend is the contract between the engine in package ordered and
// the drivers that carry messages to a broker, as database/sql/driver is for
// SQL. Applications do not use it; they import a driver for its side effect.
//
// Drivers transport and classify errors. Partitioning, ordering, batching,
// retries, backpressure and the commit policy belong to the engine.
//
// Every method that takes a context returns promptly once it ends, whatever
// the broker does.
package backend

import "context"

// Conn is a handle on one broker or cluster. It reconnects by itself and is
// safe for concurrent use.
type Conn interface {
	// Declare creates what is missing of the topic and its groups, unless the
	// topic is Existing, and returns the partition count that the broker has.
	// It never resizes a topic: the engine reports a count that differs.
	//
	// The other methods get a Topic whose Partitions is that count.
	Declare(ctx context.Context, t Topic) (partitions int, err error)

	// Writer returns a writer for a declared topic.
	Writer(ctx context.Context, t Topic) (Writer, error)

	// Join makes m a member of its group, and blocks. It offers m its share
	// of the partitions, and moves them as members come and go.
	//
	// When ctx ends, Join revokes every lease, keeps renewing them until the
	// calls of m.Own have returned, leaves the group and returns nil. It may
	// instead give up with an error, also only after those calls returned.
	// Unless that error is [Fatal], the engine pauses and joins again.
	Join(ctx context.Context, m Member) error

	// Lag reports the group's backlog in each partition.
	Lag(ctx context.Context, t Topic, group string) ([]Lag, error)

	// Delete removes the topic, its messages and the progress of t.Groups.
	// A topic that does not exist is no error.
	Delete(ctx context.Context, t Topic) error

	// Close frees all connections and waits for the driver's goroutines.
	// Writers are closed, and Join has returned, before it is called.
	Close(ctx context.Context) error
}

// Topic describes a partitioned stream of messages.
type Topic struct {
	Name       string
	Partitions int
	// Groups must get every message sent from now on, running or not.
	Groups []string
	// Existing forbids creating or changing anything.
	Existing bool
	// Queues, Exchange and RoutingKeys name the parts of an Existing topic on
	// RabbitMQ: one queue or routing key for each partition. Other drivers
	// ignore them.
	Queues      []string
	Exchange    string
	RoutingKeys []string
}

// Lag is a group's backlog in one partition.
type Lag struct {
	// Messages counts what the group has not committed.
	Messages int64
	// AtLeast is set if Messages omits what consumers hold uncommitted, as on
	// RabbitMQ while a consumer is attached.
	AtLeast bool
}

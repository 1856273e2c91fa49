package ordered

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/orderedmq/orderedmq/backend"
)

const (
	defaultPartitions = 8
	maxPartitions     = 4096
)

// Topic describes a partitioned stream of messages. Its producers and consumers
// should share one value. Whichever comes first creates it.
type Topic struct {
	Name string `yaml:"name"`
	// Partitions defaults to 8, and can be up to 4096. It bounds how many
	// consumers of a group can work, not how many keys run at once. A broker
	// that has another count is an error, since keys would move.
	Partitions int `yaml:"partitions"`
	// Groups names the groups that must not miss a message. RabbitMQ keeps
	// messages only for groups that exist, so there a producer creates them.
	Groups []string `yaml:"groups"`

	// Partitioner defaults to [Murmur2]. Choose another, or a PartitionFunc
	// that returns a number from 0 to n-1, to agree with existing producers.
	Partitioner   Partitioner                 `yaml:"partitioner"`
	PartitionFunc func(key string, n int) int `yaml:"-"`

	// Existing adopts somebody else's topic: nothing is created, and the
	// partition count is the broker's.
	Existing bool `yaml:"existing"`
	// Queues, Exchange and RoutingKeys name the parts of an Existing topic on
	// RabbitMQ, with one queue or routing key for each partition.
	Queues      []string `yaml:"queues"`
	Exchange    string   `yaml:"exchange"`
	RoutingKeys []string `yaml:"routing_keys"`

	// Scope is the name under which a store keeps the topic's markers,
	// sequences and parked messages. It defaults to Name. A topic that takes
	// over from another sets it to the name that the first one used.
	Scope string `yaml:"scope"`
}

func (t Topic) scope() string { return cmp.Or(t.Scope, t.Name) }

// Validate returns an error that names the first field that cannot work on any
// broker.
func (t Topic) Validate() error {
	_, specErr := t.spec()
	_, partitionerErr := t.partitioner()
	return cmp.Or(specErr, partitionerErr)
}

// spec validates t, and returns it as a driver needs it.
func (t Topic) spec(moreGroups ...string) (backend.Topic, error) {
	spec := backend.Topic{
		Name: t.Name, Partitions: t.Partitions, Existing: t.Existing,
		Groups: slices.Compact(slices.Sorted(slices.Values(slices.Concat(t.Groups, moreGroups)))),
		Queues: slices.Clone(t.Queues), Exchange: t.Exchange, RoutingKeys: slices.Clone(t.RoutingKeys),
	}
	if !t.Existing {
		spec.Partitions = cmp.Or(t.Partitions, defaultPartitions)
	}
	switch {
	case t.Name == "":
		return spec, invalid("Topic.Name is empty")
	case t.Partitions < 0 || t.Partitions > maxPartitions:
		return spec, invalid("Topic.Partitions is %d, want 1 to %d", t.Partitions, maxPartitions)
	case slices.Contains(spec.Groups, ""):
		return spec, invalid("Topic.Groups has an empty name")
	case !t.Existing && (len(t.Queues) > 0 || t.Exchange != "" || len(t.RoutingKeys) > 0):
		return spec, invalid("Topic.Queues, Exchange and RoutingKeys need Topic.Existing")
	}
	return spec, nil
}

func invalid(format string, args ...any) error {
	return fmt.Errorf("ordered: %w: %s", ErrConfig, fmt.Sprintf(format, args...))
}

func topicError(name string, err error) error {
	return fmt.Errorf("ordered: topic %q: %w", name, err)
}

// Declare creates a topic and its groups if they are missing, and returns its
// partition count. Producers and consumers do this themselves.
func (c *Client) Declare(ctx context.Context, t Topic) (partitions int, err error) {
	spec, err := c.declare(ctx, t)
	return spec.Partitions, err
}

func (c *Client) declare(ctx context.Context, t Topic, moreGroups ...string) (backend.Topic, error) {
	spec, err := t.spec(moreGroups...)
	if err := cmp.Or(err, c.checkOpen()); err != nil {
		return backend.Topic{}, err
	}
	n, err := c.conn.Declare(ctx, spec)
	switch {
	case err != nil:
		return backend.Topic{}, topicError(t.Name, err)
	case n < 1:
		return backend.Topic{}, topicError(t.Name, errors.New("the broker reports no partitions"))
	case spec.Partitions != 0 && spec.Partitions != n:
		return backend.Topic{}, topicError(t.Name, fmt.Errorf(
			"%w: the broker has %d and Topic.Partitions asks for %d; set it to %d, or move to a new topic",
			ErrPartitionCount, n, spec.Partitions, n))
	}
	spec.Partitions = n
	return spec, nil
}

// DeleteTopic removes a topic with its messages and the progress of t.Groups.
// It refuses an Existing topic, which is somebody else's.
func (c *Client) DeleteTopic(ctx context.Context, t Topic) error {
	spec, err := t.spec()
	if err := cmp.Or(err, c.checkOpen()); err != nil {
		return err
	}
	if t.Existing {
		return invalid("topic %q is Existing, so it is not ours to delete", t.Name)
	}
	if err := c.conn.Delete(ctx, spec); err != nil {
		return topicError(t.Name, err)
	}
	return nil
}

// Lag is a group's backlog in one partition: Messages that it has not
// committed, or AtLeast that many. Parked messages are in the store instead.
type Lag = backend.Lag

// Lag returns a group's backlog in each partition of a topic. It creates nothing.
func (c *Client) Lag(ctx context.Context, t Topic, group string) ([]Lag, error) {
	probe := t
	probe.Existing, probe.Groups = true, nil
	spec, err := c.declare(ctx, probe, group)
	if err != nil {
		return nil, err
	}
	spec.Existing = t.Existing
	return c.lag(ctx, spec, group)
}

func (c *Client) lag(ctx context.Context, spec backend.Topic, group string) ([]Lag, error) {
	lags, err := c.conn.Lag(ctx, spec, group)
	if err != nil {
		return nil, topicError(spec.Name, err)
	}
	return lags, nil
}

// Drained reports whether a group is known to have committed all of a topic.
// RabbitMQ does not tell what consumers hold, so there it is false until they
// have stopped. It does not look at parked messages; see [Parked.Keys].
func (c *Client) Drained(ctx context.Context, t Topic, group string) (bool, error) {
	lags, err := c.Lag(ctx, t, group)
	if err != nil {
		return false, err
	}
	return !slices.ContainsFunc(lags, func(l Lag) bool { return l.Messages > 0 || l.AtLeast }), nil
}

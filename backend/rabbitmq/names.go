package rabbitmq

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/orderedmq/orderedmq/backend"
)

const (
	// maxShortString bounds names and most properties in AMQP. The client ends
	// the whole connection over a longer one.
	maxShortString = 255
	// maxNames bounds the names of a topic and a group together, which leaves
	// room for every suffix below.
	maxNames      = 200
	maxPartitions = 1024
)

// topic names the parts of a topic on the broker.
type topic struct{ backend.Topic }

// foreign reports whether somebody else chose the names.
func (t topic) foreign() bool { return len(t.Queues)+len(t.RoutingKeys) > 0 }

// exchange returns where to publish. The nameless exchange routes by queue name.
func (t topic) exchange() string {
	if len(t.Queues) > 0 && len(t.RoutingKeys) == 0 {
		return t.Exchange
	}
	return cmp.Or(t.Exchange, t.Name)
}

// routingKey includes the partition count, so that a producer that has missed
// the topic's recreation with another count reaches no queue, not a wrong one.
func (t topic) routingKey(partition int) string {
	switch {
	case len(t.RoutingKeys) > 0:
		return t.RoutingKeys[partition]
	case len(t.Queues) > 0:
		return t.Queues[partition]
	default:
		return fmt.Sprintf("%d-of-%d", partition, t.Partitions)
	}
}

// countMark names the exchange whose existence says that the topic has n partitions.
func (t topic) countMark(n int) string { return t.Name + ".ordmq-partitions." + strconv.Itoa(n) }

func (t topic) validate() error {
	named := slices.Concat(t.Queues, t.RoutingKeys, []string{t.Exchange})
	switch {
	case !t.Existing && (t.foreign() || t.Exchange != ""):
		return t.invalid("Queues, Exchange and RoutingKeys need Existing")
	case t.Exchange != "" && !t.foreign():
		return t.invalid("Exchange needs RoutingKeys, one for each partition")
	case len(t.Queues) > 0 && len(t.RoutingKeys) > 0 && len(t.Queues) != len(t.RoutingKeys):
		return t.invalid("it has %d Queues but %d RoutingKeys", len(t.Queues), len(t.RoutingKeys))
	case slices.Contains(t.Queues, "") || len(slices.Compact(slices.Sorted(slices.Values(t.Queues)))) < len(t.Queues):
		return t.invalid("a name in Queues is empty or repeated")
	case slices.ContainsFunc(named, func(name string) bool { return len(name) > maxShortString }):
		return t.invalid("a queue, exchange or routing key is longer than %d bytes", maxShortString)
	case max(t.Partitions, len(t.Queues)) > maxPartitions:
		return t.invalid("it has more than %d partitions", maxPartitions)
	case !t.Existing && strings.HasPrefix(t.Name+".", "amq."):
		return t.invalid(`RabbitMQ reserves names that start with "amq."`)
	}
	for _, name := range append([]string{""}, t.Groups...) {
		if err := t.group(name).validate(); err != nil {
			return err
		}
	}
	return nil
}

func (t topic) invalid(format string, args ...any) error {
	return fmt.Errorf("%w: topic %q: %s", backend.ErrConfig, t.Name, fmt.Sprintf(format, args...))
}

// group names the parts of a consumer group on the broker.
type group struct {
	topic
	name   string
	prefix string
}

// escapeDots keeps group "b.c" of topic "a" apart from group "c" of topic "a.b".
var escapeDots = strings.NewReplacer("%", "%25", ".", "%2E")

func (t topic) group(name string) group {
	return group{topic: t, name: name, prefix: t.Name + "." + escapeDots.Replace(name) + "."}
}

func (g group) validate() error {
	switch {
	case len(g.prefix) > maxNames+len(".."):
		return g.invalid("its name and a group's are longer than %d bytes together", maxNames)
	case strings.ContainsAny(g.prefix, "\r\n") || !utf8.ValidString(g.prefix):
		return g.invalid("its name and its groups' must be UTF-8 without line breaks")
	}
	return nil
}

// readable returns why the group cannot tell which queues are its own, or nil.
func (g group) readable() error {
	if g.foreign() && len(g.Queues) == 0 {
		return g.invalid("reading it needs Queues, one for each partition")
	}
	return g.validate()
}

func (g group) queue(partition int) string {
	if len(g.Queues) > 0 {
		return g.Queues[partition]
	}
	return g.prefix + strconv.Itoa(partition)
}

func (g group) members(n int) string { return g.prefix + "ordmq-members-" + strconv.Itoa(n) }
func (g group) slot(n int) string    { return g.prefix + "ordmq-slot-" + strconv.Itoa(n) }
func (g group) owner(p int) string   { return g.prefix + "ordmq-owner-" + strconv.Itoa(p) }
func (g group) prefetchMark() string { return g.prefix + "ordmq-prefetch" }

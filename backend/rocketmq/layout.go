package rocketmq

import (
	"cmp"
	"fmt"
	"hash/crc32"
	"slices"
	"strconv"
	"strings"
)

// layout says how many of a topic's queues each broker has. Partitions are
// numbered through it in order, as RocketMQ's own producers number queues.
type layout []shard

type shard struct {
	broker string
	queues int
}

// maxQueues bounds what a name server can make the driver allocate.
const maxQueues = 1 << 16

// planLayout spreads partitions evenly over brokers. The remainder starts at a
// broker chosen by the topic, so that small topics do not all share one.
func planLayout(topic string, partitions int, brokers []string) layout {
	brokers = slices.Sorted(slices.Values(brokers))
	n := len(brokers)
	shift := int(crc32.ChecksumIEEE([]byte(topic)) % uint32(n))
	var l layout
	for i, broker := range brokers {
		if queues := (partitions + (i+shift)%n) / n; queues > 0 {
			l = append(l, shard{broker, queues})
		}
	}
	return l
}

// parseLayout reads RocketMQ's order configuration, such as "a:4;b:4".
func parseLayout(text string) (layout, error) {
	var l layout
	for _, item := range strings.FieldsFunc(text, func(r rune) bool { return r == ';' }) {
		broker, count, _ := strings.Cut(item, ":")
		queues, err := strconv.Atoi(count)
		if err != nil || queues < 0 || queues > maxQueues-l.partitions() || l.index(broker) >= 0 {
			return nil, fmt.Errorf("%q is not a list of broker:queues", text)
		}
		if queues > 0 {
			l = append(l, shard{broker, queues})
		}
	}
	return l, nil
}

func (l layout) String() string {
	items := make([]string, len(l))
	for i, s := range l {
		items[i] = s.broker + ":" + strconv.Itoa(s.queues)
	}
	return strings.Join(items, ";")
}

func (l layout) index(broker string) int {
	return slices.IndexFunc(l, func(s shard) bool { return s.broker == broker })
}

func (l layout) sorted() layout {
	return slices.SortedFunc(slices.Values(l), func(a, b shard) int { return cmp.Compare(a.broker, b.broker) })
}

// with returns l, corrected and extended by what the running brokers report.
func (l layout) with(running layout) layout {
	l = slices.Clone(l)
	for _, s := range running {
		if i := l.index(s.broker); i >= 0 {
			l[i] = s
		} else {
			l = append(l, s)
		}
	}
	return l
}

func (l layout) partitions() int {
	n := 0
	for _, s := range l {
		n += s.queues
	}
	return n
}

// queues returns the queue of each partition.
func (l layout) queues(topic string) []queue {
	queues := make([]queue, 0, l.partitions())
	for _, s := range l {
		for id := range s.queues {
			queues = append(queues, queue{Topic: topic, BrokerName: s.broker, QueueId: id})
		}
	}
	return queues
}

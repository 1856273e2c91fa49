package kafka

import (
	"cmp"
	"context"
	"encoding/binary"
	"fmt"
	"maps"
	"slices"

	"github.com/segmentio/kafka-go/protocol"
	"github.com/segmentio/kafka-go/protocol/consumer"
	"github.com/segmentio/kafka-go/protocol/joingroup"
	"github.com/segmentio/kafka-go/protocol/syncgroup"

	"github.com/orderedmq/orderedmq/backend"
)

// assignor names the rules that Java's CooperativeStickyAssignor also keeps, so
// that either client can lead a mixed group.
const assignor = "cooperative-sticky"

// consumerVersion is the first version of a subscription that lists holdings.
const consumerVersion = 1

// userData is the assignor's part of a subscription. Java has only Generation.
type userData struct {
	Generation int32
	Format     uint8
	// Partitions spares the leader a look-up, which could miss a new topic, or
	// one that it may not see.
	Partitions int32
}

const userDataFormat = 1

// encodeSubscription lists no topic for a member that wants no more partitions.
func encodeSubscription(t backend.Topic, wanted bool, held []int32, generation int32) ([]byte, error) {
	s := consumer.Subscription{
		Version:         consumerVersion,
		OwnedPartitions: []consumer.TopicPartition{{Topic: t.Name, Partitions: held}},
	}
	if wanted {
		s.Topics = []string{t.Name}
	}
	var err error
	if s.UserData, err = binary.Append(nil, binary.BigEndian, userData{generation, userDataFormat, int32(t.Partitions)}); err != nil {
		return nil, err
	}
	return protocol.Marshal(consumerVersion, s)
}

// unmarshal reads a message that starts with its version. Later versions only
// add fields at the end.
func unmarshal[T consumer.Subscription | consumer.Assignment](b []byte) (v T, err error) {
	if len(b) < 2 { // A member that is given nothing may be sent nothing.
		return v, nil
	}
	err = protocol.Unmarshal(b, int16(min(binary.BigEndian.Uint16(b), consumerVersion)), &v)
	return v, err
}

func decodeAssignment(b []byte, t backend.Topic) (map[int32]bool, error) {
	assignment, err := unmarshal[consumer.Assignment](b)
	if err != nil {
		return nil, fmt.Errorf("reading the assignment: %w", err)
	}
	assigned := map[int32]bool{}
	for _, topic := range assignment.AssignedPartitions {
		for _, partition := range topic.Partitions {
			// One beyond the count means a resize, which the watcher reports.
			if topic.Topic == t.Name && partition >= 0 && int(partition) < t.Partitions {
				assigned[partition] = true
			}
		}
	}
	return assigned, nil
}

// demand is a group's interest in one topic.
type demand struct {
	partitions  int
	subscribers []string
	holders     map[int32][]string
}

// lead computes every member's assignment. Members may read different topics.
func (c *conn) lead(ctx context.Context, members []joingroup.ResponseMember) ([]syncgroup.RequestAssignment, error) {
	demands, err := readDemands(members)
	if err != nil {
		return nil, err
	}
	shares := map[string][]consumer.TopicPartition{}
	for _, topic := range slices.Sorted(maps.Keys(demands)) {
		d := demands[topic]
		if d.partitions == 0 && len(d.subscribers) > 0 { // Only other clients read it.
			l, err := c.lookup(ctx, topic)
			if l == nil {
				return nil, err
			}
			d.partitions = len(l.leaders)
		}
		for id, partitions := range d.assign() {
			shares[id] = append(shares[id], consumer.TopicPartition{Topic: topic, Partitions: partitions})
		}
	}
	assignments := make([]syncgroup.RequestAssignment, len(members))
	for i, m := range members {
		b, err := protocol.Marshal(consumerVersion, consumer.Assignment{Version: consumerVersion, AssignedPartitions: shares[m.MemberID]})
		if err != nil {
			return nil, err
		}
		assignments[i] = syncgroup.RequestAssignment{MemberID: m.MemberID, Assignment: b}
	}
	return assignments, nil
}

func readDemands(members []joingroup.ResponseMember) (map[string]*demand, error) {
	demands := map[string]*demand{}
	demandFor := func(topic string) *demand {
		if demands[topic] == nil {
			demands[topic] = &demand{holders: map[int32][]string{}}
		}
		return demands[topic]
	}
	for _, m := range members {
		s, err := unmarshal[consumer.Subscription](m.Metadata)
		if err != nil {
			return nil, fmt.Errorf("reading the subscription of member %q: %w", m.MemberID, err)
		}
		var data userData
		_, err = binary.Decode(s.UserData, binary.BigEndian, &data)
		ours := err == nil && data.Format == userDataFormat
		for _, topic := range s.Topics {
			d := demandFor(topic)
			d.subscribers = append(d.subscribers, m.MemberID)
			if ours {
				d.partitions = max(d.partitions, int(data.Partitions))
			}
		}
		for _, held := range s.OwnedPartitions {
			d := demandFor(held.Topic)
			for _, partition := range held.Partitions {
				d.holders[partition] = append(d.holders[partition], m.MemberID)
			}
		}
	}
	return demands, nil
}

// assign spreads the partitions evenly and moves as few as it can. One that
// must move goes to nobody for as long as a member holds it.
func (d *demand) assign() map[string][]int32 {
	kept := map[string][]int32{}
	var free []int32
	for partition := range int32(d.partitions) {
		switch holders := d.holders[partition]; len(holders) {
		case 0:
			free = append(free, partition)
		case 1:
			kept[holders[0]] = append(kept[holders[0]], partition)
		}
	}
	// Those who hold the most get the remainder.
	members := slices.SortedFunc(slices.Values(d.subscribers), func(a, b string) int {
		return cmp.Or(cmp.Compare(len(kept[b]), len(kept[a])), cmp.Compare(a, b))
	})
	shares := map[string][]int32{}
	for rank, id := range members {
		quota := d.partitions / len(members)
		if rank < d.partitions%len(members) {
			quota++
		}
		keep := min(quota, len(kept[id]))
		gain := min(quota-keep, len(free))
		shares[id], free = slices.Concat(kept[id][:keep], free[:gain]), free[gain:]
	}
	return shares
}

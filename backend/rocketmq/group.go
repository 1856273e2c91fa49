package rocketmq

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/apache/rocketmq-client-go/v2/consumer"

	"github.com/orderedmq/orderedmq/backend"
	"github.com/orderedmq/orderedmq/backend/rocketmq/internal/remoting"
	"github.com/orderedmq/orderedmq/internal/wait"
)

// roster is a group's members as one broker lists them.
type roster struct {
	// readers are the sorted ids of those that share the topic.
	readers []string
	// ours are the readers that run this driver.
	ours []string
	// elsewhere is set if this driver reads another topic in the group, and
	// listenerElsewhere if it does so with consume=listener.
	elsewhere, listenerElsewhere bool
}

func newRoster(ids []string, topic string) roster {
	var r roster
	mark := topicMark(topic)
	// An id appears twice until the broker notices that its old connection is dead.
	for _, id := range slices.Compact(slices.Sorted(slices.Values(ids))) {
		switch parts := memberID.FindStringSubmatch(id); {
		case parts == nil:
			r.readers = append(r.readers, id)
		case parts[2] == mark:
			r.readers, r.ours = append(r.readers, id), append(r.ours, id)
		default:
			r.elsewhere = true
			r.listenerElsewhere = r.listenerElsewhere || parts[1] == "listener"
		}
	}
	return r
}

// mixed reports whether other clients are in the group.
func (r roster) mixed() bool { return len(r.ours) < len(r.readers) }

// share returns the queues of member id. They are divided as RocketMQ's clients
// do by default, and then those of the absent members go to the rest of ours.
func (r roster) share(id string, queues []queue, absent map[string]bool) map[queue]bool {
	all := make([]*queue, len(queues))
	for i := range queues {
		all[i] = &queues[i]
	}
	var orphans []*queue
	var present []string
	for _, other := range r.ours {
		if absent[other] {
			orphans = append(orphans, consumer.AllocateByAveragely("", other, all, r.readers)...)
		} else {
			present = append(present, other)
		}
	}
	share := map[queue]bool{}
	for _, q := range slices.Concat(
		consumer.AllocateByAveragely("", id, all, r.readers),
		consumer.AllocateByAveragely("", id, orphans, present),
	) {
		share[*q] = true
	}
	return share
}

func (m *member) roster(ctx context.Context, broker peer) (roster, error) {
	list, err := result[struct{ ConsumerIDList []string }](
		ask(ctx, broker, remoting.ListMembers, remoting.Fields{"consumerGroup": m.group}))
	if hasCode(err, remoting.SystemError) && !backend.Fatal(err) { // the reply for an empty group
		err = nil
	}
	return newRoster(list.ConsumerIDList, m.route.topic), err
}

// checkTopics returns an error if the group also reads another topic, and has
// a member that cannot stand that. RocketMQ's clients divide a topic among all
// members of the group, and depend on its one subscription, which each
// heartbeat replaces.
func (m *member) checkTopics(ctx context.Context, broker peer, r roster) error {
	conflict := r.listenerElsewhere || r.elsewhere && m.conn.listen
	if !conflict && r.mixed() {
		// Asking takes a right that consuming does not, so an error is no answer.
		group, _ := result[struct{ SubscriptionTable map[string]struct{} }](
			ask(ctx, broker, remoting.DescribeGroup, remoting.Fields{"consumerGroup": m.group}))
		delete(group.SubscriptionTable, m.route.topic)
		delete(group.SubscriptionTable, m.retryTopic())
		conflict = len(group.SubscriptionTable) > 0
	}
	if !conflict {
		return nil
	}
	return fmt.Errorf("%w: group %s also reads a topic other than %s, which neither RocketMQ's own clients nor "+
		"consume=listener can share; use one group for each topic", backend.ErrConfig, m.group, m.route.topic)
}

// admit checks the group before joining it, so that a newcomer that does not
// fit fails without disturbing the others.
func (m *member) admit(ctx context.Context) error {
	const leaving = 500 * time.Millisecond // A listener leaves only by disconnecting.
	asking, cancel := context.WithTimeout(ctx, surveyTimeout)
	defer cancel()
	check := func() error {
		for _, s := range m.route.layout {
			address, err := m.route.address(s.broker)
			if err != nil {
				continue
			}
			if r, err := m.roster(asking, m.conn.at(address)); err == nil {
				return m.checkTopics(asking, m.conn.at(address), r)
			}
		}
		return nil // The sessions check again, and report what is wrong.
	}
	if check() == nil || !wait.Sleep(ctx, leaving) {
		return ctx.Err()
	}
	return check()
}

func (m *member) retryTopic() string { return "%RETRY%" + m.group }

// heartbeat makes the connection to broker a member of the group.
func (m *member) heartbeat(ctx context.Context, broker peer) error {
	type subscription struct {
		Topic      string `json:"topic"`
		Expression string `json:"subString"`
		Type       string `json:"expressionType"`
		Version    int    `json:"subVersion"` // 0 yields to the filter of any other client
	}
	type consumerData struct {
		Group         string         `json:"groupName"`
		Type          string         `json:"consumeType"`
		Model         string         `json:"messageModel"`
		From          string         `json:"consumeFromWhere"`
		Subscriptions []subscription `json:"subscriptionDataSet"`
	}
	_, err := post(ctx, broker, remoting.Heartbeat, struct {
		ID        string         `json:"clientID"`
		Consumers []consumerData `json:"consumerDataSet"`
	}{m.id, []consumerData{{m.group, "CONSUME_PASSIVELY", "CLUSTERING", "CONSUME_FROM_FIRST_OFFSET", []subscription{
		{m.route.topic, "*", "TAG", 0},
		{m.retryTopic(), "*", "TAG", 0}, // Leaving it out would cancel it for the other clients.
	}}}})
	return err
}

// unregister takes the connection to broker out of the group. Whether or not
// it was in it, the broker then tells all members to rebalance.
func (m *member) unregister(ctx context.Context, broker peer) error {
	_, err := ask(ctx, broker, remoting.Unregister, remoting.Fields{"clientID": m.id, "consumerGroup": m.group})
	return err
}

// createGroup is for brokers that do not create groups by themselves.
func (m *member) createGroup(ctx context.Context, broker peer) error {
	if m.existing {
		return fmt.Errorf("%w: group %s does not exist; create it with mqadmin updateSubGroup", backend.ErrConfig, m.group)
	}
	_, err := post(ctx, broker, remoting.CreateGroup, map[string]string{"groupName": m.group})
	return err
}

// A frozen member keeps its connection, and so its share, for two minutes,
// however soon its locks expire. Each member of ours therefore renews one more
// lock, on a queue that exists only by its name. Whoever can take that lock
// knows that the member has stopped. All take it as the same client, and so agree.
const absentee = "ordmq1-absent"

func (m *member) presence(id string) queue { return queue{Topic: m.route.topic, BrokerName: id} }

// rollCall returns those of ids that have stopped renewing their locks.
func (m *member) rollCall(ctx context.Context, broker peer, ids []string) (map[string]bool, error) {
	absent := map[string]bool{}
	if len(ids) == 0 {
		return absent, nil
	}
	locks := make([]queue, len(ids))
	for i, id := range ids {
		locks[i] = m.presence(id)
	}
	taken, err := lock(ctx, broker, m.group, absentee, locks...)
	for q := range taken {
		absent[q.BrokerName] = true
	}
	return absent, err
}

// reappear takes the member's presence back after a roll call has taken it.
func (m *member) reappear(ctx context.Context, broker peer) error {
	if err := unlock(ctx, broker, m.group, absentee, m.presence(m.id)); err != nil {
		return err
	}
	_, err := lock(ctx, broker, m.group, m.id, m.presence(m.id))
	return err
}

package rabbitmq

import (
	"context"
	"math"

	amqp "github.com/rabbitmq/amqp091-go"
)

const noSlot = math.MaxInt

// roster spreads a group's partitions over its members, which the broker would
// all give to the first. Each of n members holds one of the exclusive queues
// slot 0 to n-1, and slot s reads the partitions p for which p mod n is s.
// While members disagree, the partitions' locks keep them apart.
//
// Its calls block until the broker answers or the link ends.
type roster struct {
	link  *link
	group group
	slot  int
	// channel consumes from the empty queue whose consumers are the members.
	// Counting those is silent, whereas the broker logs each look at a slot.
	channel   *amqp.Channel
	cancelled <-chan amqp.Delivery
}

// share returns which partitions are the member's now.
func (r *roster) share() (func(partition int) bool, error) {
	if r.group.Existing { // With nothing to meet in, the first to come reads a queue.
		return func(int) bool { return true }, nil
	}
	n, err := r.countConsumers()
	if replied(err, amqp.NotFound, "") { // The queue's node is down, or its last consumer has just left.
		n, err = r.countSlots()
	} else if err == nil && r.slot >= n {
		err = r.moveBelow(n)
	}
	slot := r.slot
	return func(partition int) bool { return n > 0 && partition%n == slot }, err
}

func (r *roster) countConsumers() (int, error) {
	select {
	case _, open := <-r.cancelled:
		if !open {
			r.unsubscribe()
		}
	default:
	}
	var err error
	if r.channel == nil {
		err = r.subscribe()
	}
	var q amqp.Queue
	if err == nil {
		q, err = inspectOn(r.channel, r.group.members())
	}
	if err != nil {
		r.unsubscribe()
	}
	return q.Consumers, err
}

func (r *roster) subscribe() (err error) {
	if r.channel, err = r.link.Channel(); err != nil {
		return err
	}
	name := r.group.members()
	// Durable only because RabbitMQ is phasing out shared transient queues.
	if _, err = r.channel.QueueDeclare(name, true, true, false, false, classicQueue()); err == nil {
		r.cancelled, err = r.channel.Consume(name, "", true, false, false, false, nil)
	}
	return err
}

func (r *roster) unsubscribe() {
	if r.channel != nil {
		_ = r.channel.Close()
	}
	r.channel, r.cancelled = nil, nil
}

// countSlots takes the lowest free slot, and counts up to the first gap.
func (r *roster) countSlots() (int, error) {
	for slot := 0; slot < r.slot; slot++ {
		if err := r.tryMove(slot); err != nil {
			return 0, err
		}
	}
	for n := r.slot + 1; ; n++ {
		_, err := inspect(context.Background(), r.link, r.group.slot(n))
		if replied(err, amqp.NotFound, "") {
			return n, nil
		}
		if err != nil && !replied(err, amqp.ResourceLocked, "") {
			return 0, err
		}
	}
}

// moveBelow takes a free slot below n, if there is one. A newcomer's is n-1.
func (r *roster) moveBelow(n int) error {
	for slot := n - 1; slot >= 0 && r.slot >= n; slot-- {
		if err := r.tryMove(slot); err != nil {
			return err
		}
	}
	return nil
}

func (r *roster) tryMove(slot int) error {
	if taken, err := r.link.tryLock(r.group.slot(slot)); !taken {
		return err
	}
	err := r.vacate()
	r.slot = slot
	return err
}

func (r *roster) vacate() error {
	if r.slot == noSlot {
		return nil
	}
	return r.link.unlock(r.group.slot(r.slot))
}

func (r *roster) leave() {
	_ = r.vacate() // The slot goes with the link anyway.
	r.unsubscribe()
}

// classicQueue overrides the virtual host's default type.
func classicQueue() amqp.Table { return amqp.Table{amqp.QueueTypeArg: amqp.QueueTypeClassic} }

// tryLock takes the exclusive queue of that name, unless another link has it.
// It cannot be cancelled, which would leave a lock that nobody knows of.
func (l *link) tryLock(name string) (bool, error) {
	err := l.tell(context.Background(), func(ch *amqp.Channel) error {
		_, err := ch.QueueDeclare(name, false, false, true, false, classicQueue())
		return err
	})
	if replied(err, amqp.ResourceLocked, "") || replied(err, amqp.NotFound, "") { // The holder's node may be down.
		return false, nil
	}
	return err == nil, err
}

func (l *link) unlock(name string) error {
	return l.tell(context.Background(), func(ch *amqp.Channel) error { return deleteQueue(ch, name) })
}

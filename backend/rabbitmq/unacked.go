package rabbitmq

// unacked numbers the messages of a subscription, and turns commits of those
// positions into acknowledgements. A delivery holds one message or a pack.
type unacked struct {
	next int64 // the next message's position
	// open is the position at which the delivery that is being read began.
	open int64
	// tag is that of the last delivery read whole. A channel counts from 1.
	tag uint64
	// deliveries are read whole and not acknowledged, in order.
	deliveries []span
}

// span is a delivery, and the positions of its messages.
type span struct {
	tag         uint64
	first, last int64
}

type ack struct {
	tag        uint64
	andEarlier bool
}

// add returns the next position. last says that it completes a delivery.
func (u *unacked) add(last bool) int64 {
	pos := u.next
	u.next++
	if last {
		u.tag++
		u.deliveries = append(u.deliveries, span{u.tag, u.open, pos})
		u.open = u.next
	}
	return pos
}

// empty reports whether every message so far is acknowledged.
func (u *unacked) empty() bool { return len(u.deliveries) == 0 && u.open == u.next }

// settle forgets the deliveries whose messages are all settled, and returns how
// to acknowledge them. It is exact unless that leaves out a settled message.
func (u *unacked) settle(through int64, except []int64) (acks []ack, exact bool) {
	// settled counts such positions from first to last, for ascending ranges.
	settled := func(first, last int64) int64 {
		last = min(last, through)
		n := max(last-first+1, 0)
		for ; len(except) > 0 && except[0] <= last; except = except[1:] {
			if except[0] >= first {
				n--
			}
		}
		return n
	}
	exact = true
	kept := u.deliveries[:0]
	for _, d := range u.deliveries {
		switch n := settled(d.first, d.last); {
		case n <= d.last-d.first:
			kept = append(kept, d)
			exact = exact && n == 0
		case len(kept) == 0:
			acks = append(acks[:0], ack{d.tag, true})
		default:
			acks = append(acks, ack{d.tag, false})
		}
	}
	u.deliveries = kept
	return acks, exact && settled(u.open, u.next-1) == 0
}

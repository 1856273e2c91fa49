package rabbitmq

import (
	"sync"
	"time"

	"github.com/gammazero/deque"

	"github.com/orderedmq/orderedmq/backend"
	"github.com/orderedmq/orderedmq/internal/wait"
)

const (
	// readAhead is the memory that a member's inboxes share, in equal parts of
	// at least minInbox.
	readAhead = 32 << 20
	minInbox  = 256 << 10
	// maxStall is how long a full inbox holds up the link before it spills.
	maxStall = 100 * time.Millisecond
)

// inbox holds what the broker has pushed and the engine has not fetched.
//
// Prefetch counts messages, so it does not bound memory. Nor can the driver
// simply stop reading: the link also carries the other partitions and the
// lease, and the broker closes it once a write has been blocked for 30 s. So a
// full inbox holds up the link only for an engine that is catching up quickly,
// and otherwise keeps the excess in temporary files.
type inbox struct {
	limit   int
	intake  sync.Locker // held to stop the link from reading
	arrived wait.Signal
	drained wait.Signal // poked when half of limit is free

	mu      sync.Mutex // guards the fields below
	parcels deque.Deque[parcel]
	bytes   int // in memory
	spill   spill
	dropped int  // deliveries since spill failed
	packs   bool // whether any has been taken out
}

// parcel is a delivery, in memory unless it has a place on disk.
type parcel struct {
	message backend.Message
	packed  bool
	place   place
}

func newInbox(partitions int, intake sync.Locker) *inbox {
	return &inbox{
		limit: max(readAhead/partitions, minInbox), intake: intake,
		arrived: wait.NewSignal(), drained: wait.NewSignal(),
	}
}

// put adds a delivery. After one that it could not add, it drops all others.
func (in *inbox) put(m backend.Message, packed bool) error {
	p := parcel{message: m, packed: packed}
	if in.keep(p) {
		return nil
	}
	in.intake.Lock()
	defer in.intake.Unlock()
	if !in.spilling() && in.keepSoon(p) {
		return nil
	}
	return in.store(p)
}

// keep adds p in memory, if there is room.
func (in *inbox) keep(p parcel) bool {
	in.mu.Lock()
	defer in.mu.Unlock()
	if in.dropped > 0 {
		in.dropped++
		return true
	}
	size := p.message.Size()
	if in.bytes > 0 && in.bytes+size > in.limit {
		return false
	}
	in.bytes += size
	in.parcels.PushBack(p)
	in.arrived.Poke()
	return true
}

func (in *inbox) keepSoon(p parcel) bool {
	timeout := time.After(maxStall)
	select {
	case <-in.drained: // From before the inbox filled up.
	default:
	}
	for !in.keep(p) {
		select {
		case <-in.drained:
		case <-timeout:
			return false
		}
	}
	return true
}

func (in *inbox) spilling() bool {
	in.mu.Lock()
	defer in.mu.Unlock()
	return in.spill.current != nil
}

func (in *inbox) store(p parcel) error {
	in.mu.Lock()
	defer in.mu.Unlock()
	place, err := in.spill.write(&p.message)
	if err != nil {
		in.dropped++
		return err
	}
	in.parcels.PushBack(parcel{packed: p.packed, place: place})
	in.arrived.Poke()
	return nil
}

// takeLocked removes the first delivery, of which there must be one.
func (in *inbox) takeLocked() (m backend.Message, packed bool, err error) {
	p := in.parcels.Front()
	if p.place.segment != nil {
		if p.message, err = in.spill.read(p.place); err != nil {
			return m, false, err
		}
		in.spill.free(p.place)
	} else {
		before := in.bytes
		in.bytes -= p.message.Size()
		if in.bytes == 0 || before > in.limit/2 && in.bytes <= in.limit/2 {
			in.drained.Poke()
		}
	}
	in.parcels.PopFront()
	in.packs = in.packs || p.packed
	return p.message, p.packed, nil
}

// estimate returns how many messages the inbox and that many more deliveries
// hold. With packs it errs on the high side.
func (in *inbox) estimate(deliveries int) int64 {
	in.mu.Lock()
	defer in.mu.Unlock()
	n := int64(in.parcels.Len() + in.dropped + deliveries)
	if in.packs {
		n *= packMessages
	}
	return n
}

// exhausted reports whether only a new subscription can bring more.
func (in *inbox) exhausted() bool {
	in.mu.Lock()
	defer in.mu.Unlock()
	return in.dropped > 0 && in.parcels.Len() == 0
}

// discard frees everything. The broker still has it.
func (in *inbox) discard() {
	in.mu.Lock()
	defer in.mu.Unlock()
	for p := range in.parcels.IterPopFront() {
		if p.place.segment != nil {
			in.spill.free(p.place)
		}
	}
}

package ordered

import (
	"bytes"
	"math"
	"time"

	"github.com/orderedmq/orderedmq/backend"
	"github.com/orderedmq/orderedmq/internal/wait"
)

// slot is the scheduler's record of an unsettled message.
type slot struct {
	links[slot]       // in its share, by position
	behind      *slot // the next in its lane
	d           *Delivery
	lane        *lane // nil if the message is to be settled unseen
	share       *share
	pos         int64
	packEnd     int64
	size        int
	arrived     int64 // Unix nanoseconds
	mark        int   // share.arrivedBytes when it arrived
	passed      bool  // by the share's cursor
}

// share is the part of the window that belongs to one claim.
type share struct {
	claim     *claim // for the scheduler's callers
	partition int
	capacity  int    // as in backend.Claim
	keyless   string // the lane of messages that follow the partition's order

	slots       list[slot, *slot]
	held, bytes int
	// cursor is the oldest slot that has not yet been offered to a worker.
	cursor *slot
	unseen int  // slots that it has not passed
	listed bool // in scheduler.fresh
	// limit is the position below which messages may start.
	limit   int64
	running int
	dropped bool

	high        int64 // the highest position that is settled
	reach       int64 // the end of the pack that high is in
	uncommitted int   // settled since progress was last taken
	settled     uint64

	// aged is the oldest slot whose message still shares its fetch's memory.
	aged         *slot
	arrivedBytes int

	starved bool        // in window.starved
	room    wait.Signal // poked when the share may be able to fetch again
	dirty   wait.Signal // poked when there is something to commit
	hurry   wait.Signal // poked when the broker waits for that commit
	quiet   wait.Signal // poked when a share that is not open has nothing running
}

// Values of share.limit.
const (
	open   = math.MaxInt64
	halted = 0
)

func newShare(c *claim, partition, capacity int, keyless string) *share {
	return &share{
		claim: c, partition: partition, capacity: capacity, keyless: keyless, limit: open,
		high: -1, reach: -1,
		room: wait.NewSignal(), dirty: wait.NewSignal(), hurry: wait.NewSignal(), quiet: wait.NewSignal(),
	}
}

// window bounds the unsettled messages of all shares together. One budget lets
// a hot partition use what the others do not.
type window struct {
	limit, byteLimit int
	// chunk and chunkBytes are the size of a fetch, and what a share may hold
	// even when the window is full. They are small enough that all partitions
	// together add at most half to the limits.
	chunk, chunkBytes int

	held, bytes int
	starved     []*share
	free        *slot // linked by behind
}

// readAhead is about how many messages wait for a worker. The rest of the window
// is for those that wait for their key: filling it with more would only push the
// working set out of the processor's cache.
const readAhead = 2048

func newWindow(limit, byteLimit, partitions int) window {
	return window{
		limit: limit, byteLimit: byteLimit,
		chunk: max(min(limit/4/partitions, max(readAhead/partitions, 64)), 1), chunkBytes: max(byteLimit/4/partitions, 1),
	}
}

func (w *window) hasRoom() bool { return w.held < w.limit && w.bytes < w.byteLimit }

func (w *window) belowFloor(sh *share) bool { return sh.held < w.chunk && sh.bytes < w.chunkBytes }

// mayFetch reports whether sh may fetch a chunk. If not, sh.room will be poked.
func (w *window) mayFetch(sh *share) bool {
	if sh.unseen >= w.chunk {
		return false
	}
	if w.hasRoom() || w.belowFloor(sh) {
		return true
	}
	if !sh.starved {
		sh.starved = true
		w.starved = append(w.starved, sh)
	}
	return false
}

// tight reports whether sh has little room left, in the window or at the broker.
func (w *window) tight(sh *share) bool {
	return w.held >= w.limit/4*3 || w.bytes >= w.byteLimit/4*3 || sh.capacity > 0 && sh.held >= sh.capacity/4*3
}

func (w *window) insert(sh *share, d *Delivery, r *backend.Record, now time.Time) *slot {
	sl := w.free
	if sl == nil {
		sl = new(slot)
	} else {
		w.free = sl.behind
	}
	size := d.Size()
	*sl = slot{d: d, share: sh, pos: r.Pos, packEnd: r.PackEnd, size: size, arrived: now.UnixNano(), mark: sh.arrivedBytes}
	sh.slots.push(sl)
	if sh.cursor == nil {
		sh.cursor = sl
	}
	if sh.aged == nil {
		sh.aged = sl
	}
	sh.unseen++
	sh.arrivedBytes += size + deliveryBytes
	sh.held, sh.bytes = sh.held+1, sh.bytes+size
	w.held, w.bytes = w.held+1, w.bytes+size
	return sl
}

// pass notes that sl no longer waits for the cursor.
func (w *window) pass(sl *slot) {
	if sl.passed {
		return
	}
	sl.passed = true
	if sl.share.unseen--; sl.share.unseen == w.chunk-1 {
		sl.share.room.Poke()
	}
}

// deliveryBytes is about what a message takes besides its content.
const deliveryBytes = 200

// detachStragglers copies the messages that many later ones have overtaken.
// Each would otherwise keep the whole of its fetch in memory.
func (w *window) detachStragglers(sh *share) {
	live := sh.bytes + sh.held*deliveryBytes
	for ; sh.aged != nil && sh.arrivedBytes-sh.aged.mark-live > w.chunkBytes; sh.aged = sh.aged.next {
		d := *sh.aged.d
		d.Body = bytes.Clone(d.Body)
		sh.aged.d = &d
	}
}

// settle removes a slot as progress that is to be committed.
func (w *window) settle(sl *slot) {
	sh := sl.share
	sh.high = max(sh.high, sl.pos)
	sh.reach = max(sh.reach, sl.pos, sl.packEnd)
	sh.settled++
	w.remove(sl)
	if sh.uncommitted++; sh.uncommitted == 1 {
		sh.dirty.Poke()
	}
	if sh.capacity > 0 && (sh.uncommitted >= sh.capacity/4 || sh.cursor == nil && sh.held+sh.uncommitted >= sh.capacity) {
		sh.hurry.Poke()
	}
}

func (w *window) remove(sl *slot) {
	sh := sl.share
	w.pass(sl)
	if sh.cursor == sl {
		sh.cursor = sl.next
	}
	if sh.aged == sl {
		sh.aged = sl.next
	}
	sh.slots.remove(sl)
	sh.held, sh.bytes = sh.held-1, sh.bytes-sl.size
	w.held, w.bytes = w.held-1, w.bytes-sl.size
	*sl = slot{behind: w.free}
	w.free = sl

	switch {
	case len(w.starved) == 0:
	case w.hasRoom():
		for _, waiting := range w.starved {
			waiting.starved = false
			waiting.room.Poke()
		}
		clear(w.starved)
		w.starved = w.starved[:0]
	case sh.starved && w.belowFloor(sh):
		sh.room.Poke()
	}
}

// progress returns what to commit, reusing except. Through is -1 if nothing is
// settled.
func (sh *share) progress(except []int64) (through int64, _ []int64) {
	except = except[:0]
	for sl := sh.slots.head; sl != nil && sl.pos < sh.high; sl = sl.next {
		except = append(except, sl.pos)
	}
	sh.uncommitted = 0
	return sh.high, except
}

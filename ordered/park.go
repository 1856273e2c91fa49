package ordered

import (
	"cmp"
	"errors"
	"strconv"
	"sync"

	"github.com/orderedmq/orderedmq/internal/codec"
	"github.com/orderedmq/orderedmq/ordered/ledger"
)

const (
	// movesAtOnce bounds the concurrent writes of parked messages.
	movesAtOnce = 8
	// parkedPage is how many parked messages a turn runs before it gives way.
	parkedPage = 256
)

// parkStuck moves the backlog of stuck keys to the store, so that their
// partitions can commit past it.
func (s *session) parkStuck() {
	for failures := 0; s.sched.restless.Wait(s.work); {
		var moves []move
		s.update(func() {
			lanes := s.sched.worthParking()
			for _, l := range lanes[:min(len(lanes), movesAtOnce)] {
				moves = append(moves, s.sched.beginMove(l))
			}
		})
		if len(moves) == 0 {
			continue
		}
		errs := make([]error, len(moves))
		var wg sync.WaitGroup
		for i, m := range moves {
			wg.Go(func() { errs[i] = m.share.claim.park(m) })
		}
		wg.Wait()
		if err := errors.Join(errs...); err == nil {
			failures = 0
		} else { // Meanwhile the window fills, which pushes back on the broker.
			failures++
			s.rideOut(s.work, "parking", failures, err)
		}
		s.sched.restless.Poke()
	}
}

// park carries out a move.
func (c *claim) park(m move) error {
	key := m.ds[0].Key
	parked := make([]ledger.Parked, len(m.ds))
	for i := range parked {
		parked[i] = encodeParked(&m.ds[i])
	}
	err := errLeaseLost
	if c.Lease.Valid() {
		err = c.binding.ledger.Park(c.calls, c.scope, key, parked)
	}
	var known bool
	c.update(func() {
		_, known = c.sched.indexed[key]
		c.sched.endMove(m, err == nil)
		if err == nil {
			c.counts.Parked += uint64(len(parked))
		}
	})
	if err == nil && !known && !c.cfg.Sequenced {
		c.log.Info("key parked in the store", "key", key, "partition", c.Partition)
	}
	return err
}

func encodeParked(d *Delivery) ledger.Parked {
	p := ledger.Parked{ID: d.ID, Seq: d.Ref().Seq, Data: codec.Append(make([]byte, 0, d.Size()+32), &d.Message)}
	if p.Seq != 0 {
		// A sequenced message is known by its number, and may have no id.
		p.ID = strconv.FormatUint(p.Seq, 10)
	}
	return p
}

func decodeParked(page []ledger.Parked) ([]Message, error) {
	var decoder codec.Decoder
	msgs := make([]Message, len(page))
	for i, p := range page {
		var err error
		if msgs[i], _, err = decoder.Next(p.Data); err != nil {
			return nil, err
		}
	}
	return msgs, nil
}

// runParked runs a page of a key's parked messages, and then removes those that
// are settled. A crash between the two leaves duplicates, which markers catch.
func (c *claim) runParked(w *worker) result {
	t, store := &w.turn, c.binding.ledger
	key, size := t.lane.name, max(parkedPage, c.binding.batch)
	if t.trouble.failing() {
		size = 1
	}
	page, err := store.Peek(c.calls, c.scope, key, size, c.cfg.WindowBytes/4/c.cfg.Concurrency)
	var msgs []Message
	if err == nil {
		msgs, err = decodeParked(page)
	}
	r := result{trouble: t.trouble}
	if err == nil {
		r = c.runPage(w, msgs)
		ids := make([]string, r.settled)
		for i := range ids {
			ids[i] = page[i].ID
		}
		if len(ids) > 0 || len(page) == 0 {
			err = store.Unpark(c.calls, c.scope, key, ids)
		}
	}
	switch {
	case err != nil && !r.rest:
		r = c.failed(nil, r.trouble, postponed(err), w)
	case err == nil && len(page) == 0:
		return result{trouble: t.trouble, skip: t.skip} // They are about a message in the window, if any.
	}
	t.skip.answer(cmp.Or(err, ErrNotStuck)) // Unless runPage has.
	r.settled, r.parked = 0, true
	return r
}

func (c *claim) runPage(w *worker, msgs []Message) result {
	ds := make([]*Delivery, len(msgs))
	for i, m := range msgs {
		ds[i] = &Delivery{Message: m}
		c.address(ds[i])
		c.intake.classify(ds[i])
	}
	r, settled := result{trouble: w.turn.trouble}, 0
	for skip := w.turn.skip; settled < len(ds) && !r.rest && !r.lost; skip = nil {
		batch, size := ds[settled:], 1
		for size < min(len(batch), r.trouble.batchSize(c.binding.batch)) && batchable(batch[size-1], batch[size]) {
			size++
		}
		for _, d := range batch[:size] {
			d.Attempt = r.trouble.attempt(d)
		}
		c.mu.Lock()
		stopping := c.share.limit != open || c.sched.paused
		w.calls, w.current = w.calls+1, batch[0]
		c.mu.Unlock()
		if stopping {
			break
		}
		r = c.step(w, batch[:size], r.trouble, skip)
		settled += r.settled
	}
	r.settled = settled
	return r
}

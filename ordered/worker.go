package ordered

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/orderedmq/orderedmq/internal/wait"
)

// pool is the goroutines that run handlers. It grows on demand up to
// Concurrency, and is guarded by Consumer.mu.
type pool struct {
	workers map[*worker]struct{}
	idle    int
	work    sync.Cond
	// rousing is set while a worker is on its way to look for work. That one
	// rouses the next if it leaves some, so fast handlers stay on a few
	// goroutines and slow ones fan out.
	rousing bool
	left    wait.Signal // poked when a worker ends
}

func (p *pool) init(mu *sync.Mutex) {
	p.workers, p.work.L, p.left = map[*worker]struct{}{}, mu, wait.NewSignal()
}

// worker is guarded by Consumer.mu, except that its goroutine reads turn and
// writes counts without it while the turn lasts.
type worker struct {
	turn   turn
	counts Counts // of the turn
	// calls counts the calls begun, so that a watcher can tell a long one.
	calls, watched uint64
	current        *Delivery // the first message of the last call
	since          time.Time // when the watcher first saw that call
	warnAfter      time.Duration
}

// observe reports whether it is time to warn that w's call has not returned.
func (w *worker) observe(now time.Time) bool {
	if w.watched != w.calls {
		w.watched, w.since, w.warnAfter = w.calls, now, hangAfter
	}
	if now.Sub(w.since) < w.warnAfter {
		return false
	}
	w.warnAfter *= 2
	return true
}

func (w *worker) hung() bool {
	return w.turn.lane != nil && w.watched == w.calls && w.warnAfter > hangAfter
}

func (c *Consumer) rouseLocked() {
	p := &c.pool
	switch {
	case p.rousing || !c.sched.hasWork():
	case p.idle > 0:
		p.rousing = true
		p.idle--
		p.work.Signal()
	case len(p.workers) < c.cfg.Concurrency && c.session != nil:
		p.rousing = true
		w := new(worker)
		p.workers[w] = struct{}{}
		go c.work(w)
	}
}

var errGoexit = errors.New("the handler called runtime.Goexit")

func (c *Consumer) work(w *worker) {
	p := &c.pool
	defer func() {
		if t := &w.turn; t.lane != nil { // The handler ended the goroutine, as t.FailNow does.
			r := t.share.claim.failed(t.ds, t.trouble, errGoexit, w)
			r.parked = len(t.ds) == 0
			c.mu.Lock()
			c.finishLocked(w, r)
		}
		delete(p.workers, w)
		p.left.Poke()
		c.rouseLocked()
		c.mu.Unlock()
	}()

	c.mu.Lock()
	p.rousing = false
	for c.session != nil {
		if !c.sched.take(&w.turn) {
			p.idle++
			p.work.Wait()
			p.rousing = false
			continue
		}
		if w.calls++; len(w.turn.ds) > 0 {
			w.current = w.turn.ds[0]
		}
		c.rouseLocked()
		c.mu.Unlock()
		r := w.turn.share.claim.runTurn(w)
		c.mu.Lock()
		c.finishLocked(w, r)
	}
}

func (c *Consumer) finishLocked(w *worker, r result) {
	c.counts.add(w.counts)
	w.counts, w.current = Counts{}, nil
	l := w.turn.lane
	c.sched.finish(&w.turn, r)
	if !l.resting {
		return
	}
	if l.skip != nil { // It came during the turn.
		c.sched.wake(l)
	} else if !r.trouble.held {
		l.alarm = time.AfterFunc(time.Until(r.trouble.due), func() {
			c.update(func() {
				if l.trouble == r.trouble && l.resting {
					c.sched.wake(l)
				}
			})
		})
	}
}

// dismiss ends the session, and waits for the workers that are not inside a
// handler. One that is has ignored its context; it keeps its key locked.
func (c *Consumer) dismiss() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.session, c.parked, c.pool.idle = nil, parkedView{}, 0
	c.sched.indexed = nil // The next handler may have another store, or none.
	c.pool.work.Broadcast()
	for len(c.pool.workers) > c.sched.running && c.session == nil {
		c.mu.Unlock()
		c.pool.left.WaitFor(context.Background(), tickInterval)
		c.mu.Lock()
	}
}

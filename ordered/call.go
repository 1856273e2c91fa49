package ordered

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"sync"
	"time"

	"github.com/orderedmq/orderedmq/ordered/ledger"
)

// runTurn does a worker's turn, without the consumer's lock.
func (c *claim) runTurn(w *worker) result {
	t := &w.turn
	if len(t.ds) == 0 {
		return c.runParked(w)
	}
	return c.step(w, t.ds, t.trouble, t.skip)
}

// step tries to settle consecutive messages of a lane that has trouble t.
func (c *claim) step(w *worker, ds []*Delivery, t *trouble, skip *skipRequest) result {
	if !c.Lease.Valid() {
		c.Lease.Lose()
		skip.answer(errNoLongerOwned)
		return result{trouble: t, lost: true}
	}
	var outcomes []ledger.Outcome
	var err error
	applied := &w.counts.Applied
	switch d := ds[0]; {
	case skip != nil && t.failing() && skip.id == d.ID:
		n := t.note()
		n.Skipped = true
		ds = ds[:1]
		if outcomes, err = c.bury(d, &n); err == nil {
			outcomes[0].Note = string(n.encode()) // The store may have it as a dead letter already.
		}
		defer func() { skip.answer(err) }()
	case skip != nil:
		skip.answer(ErrNotStuck)
		return result{trouble: t}
	case d.flaw != nil:
		err = Permanent(d.flaw)
	case d.filtered:
		applied = &w.counts.Filtered
		outcomes, err = c.bury(d, nil)
	default:
		if outcomes, err = c.call(ds); err != nil && len(ds) == 1 {
			applied = &w.counts.Discarded
			outcomes, err = c.giveUp(w, ds, t, err)
		}
	}
	if err == nil && outcomes == nil {
		*applied += uint64(len(ds))
		return result{settled: len(ds), trouble: t.afterSettling(len(ds))}
	}

	var settled int
	var parked bool
	for err == nil && settled < len(ds) {
		o := outcomes[settled]
		if err = c.conclude(w, ds[settled], o, applied); err == nil {
			parked = parked || o.Waiting || o.State == ledger.Early
			settled++
		}
	}
	r := result{trouble: t.afterSettling(settled)}
	if err != nil {
		if outcomes != nil {
			ds = ds[settled : settled+1]
		}
		r = c.failed(ds, r.trouble, err, w)
	}
	r.settled, r.parked = settled, parked
	return r
}

// call runs the handler. It returns no outcomes if all of ds were applied.
func (c *claim) call(ds []*Delivery) (outcomes []ledger.Outcome, err error) {
	ctx := c.calls
	if c.cfg.HandlerTimeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, c.cfg.HandlerTimeout)
		defer cancel()
	}
	if hook := c.client.hooks.Handle; hook != nil {
		var done func(error)
		ctx, done = hook(ctx, c.cfg.Group, ds)
		defer func() { done(err) }()
	}
	defer catchPanic(&err)
	if c.handler != nil {
		return nil, c.handler.Handle(ctx, ds[0])
	}
	if outcomes, err = c.binding.apply(ctx, c.scope, ds); err != nil {
		return nil, err
	}
	if outcomes != nil && len(outcomes) != len(ds) {
		return nil, fmt.Errorf("the store returned %d outcomes for %d messages", len(outcomes), len(ds))
	}
	return outcomes, nil
}

// panicError is a panic in the user's code. The stack is for the log only.
type panicError struct{ value, stack string }

func (e *panicError) Error() string { return "panic: " + e.value }

// catchPanic, when deferred, turns a panic into an error.
func catchPanic(err *error) {
	if v := recover(); v != nil {
		*err = &panicError{value: fmt.Sprint(v), stack: string(debug.Stack())}
	}
}

// giveUp settles one message whose call failed with err, if the user has chosen
// that. Otherwise it returns err.
func (c *claim) giveUp(w *worker, ds []*Delivery, t *trouble, err error) ([]ledger.Outcome, error) {
	if c.calls.Err() != nil || errors.Is(err, ErrPostponed) || errors.Is(err, errWrapped) {
		return nil, err
	}
	d := ds[0]
	v, steered := errors.AsType[*verdict](err)
	switch {
	case steered && v.action == discard:
		c.logFailure("message discarded", d, err)
		return c.bury(d, nil)
	case c.cfg.MaxAttempts > 0 && (d.Attempt >= c.cfg.MaxAttempts || steered && v.action == hold):
		w.counts.Failures++
		return c.bury(d, new(t.afterFailure(ds, err, backoff{}, time.Now()).note()))
	default:
		return nil, err
	}
}

// bury settles d without its effect. With a note, the outcome is Dead, unless a
// rival owner applied d first: so it is never both applied and dead.
func (c *claim) bury(d *Delivery, n *note) ([]ledger.Outcome, error) {
	o := ledger.Outcome{State: ledger.Applied}
	if n != nil {
		o = ledger.Outcome{State: ledger.Dead, Note: string(n.encode())}
	}
	// A flawed message has no identity to trust, and no rival could apply it.
	if c.binding.ledger != nil && d.flaw == nil {
		var err error
		if o, err = c.binding.ledger.Bury(c.calls, c.scope, d.Ref(), o.Note, n != nil && n.Skipped); err != nil {
			return nil, postponed(err)
		}
	}
	return []ledger.Outcome{o}, nil
}

func postponed(err error) error {
	if errors.Is(err, ErrPostponed) {
		return err
	}
	return fmt.Errorf("%w: %w", ErrPostponed, err)
}

// conclude does what an outcome leaves to do before d may be committed.
func (c *claim) conclude(w *worker, d *Delivery, o ledger.Outcome, applied *uint64) error {
	switch o.State {
	case ledger.Applied:
		*applied++
	case ledger.Duplicate:
		w.counts.Duplicates++
	case ledger.Dead:
		return c.publishDead(w, d, decodeNote([]byte(o.Note)))
	case ledger.Partial:
		return Permanent(errPartial(o))
	case ledger.Early:
		if len(w.turn.ds) == 0 {
			return postponed(errors.New("the store calls a message early that it offered as next"))
		}
		if err := c.binding.ledger.Park(c.calls, c.scope, d.Key, []ledger.Parked{encodeParked(d)}); err != nil {
			return postponed(fmt.Errorf("parking message %d until its predecessor comes: %w", d.Seq, err))
		}
		w.counts.Parked++
	}
	return nil
}

// failed returns the result for a lane whose first messages failed.
func (c *claim) failed(ds []*Delivery, t *trouble, err error, w *worker) result {
	if c.calls.Err() != nil { // Cancellation is no attempt.
		return result{trouble: t, lost: true}
	}
	t = t.afterFailure(ds, err, backoff{first: c.cfg.MinBackoff, limit: c.cfg.MaxBackoff}, time.Now())
	d := &Delivery{Message: Message{Key: w.turn.lane.name}, Partition: c.Partition, Attempt: t.attempts}
	if len(ds) > 0 {
		d = ds[0]
	}
	switch {
	case t.postponed > 0:
		if noteworthy(t.postponed) {
			c.logFailure("message postponed; its key waits", d, err)
		}
	case t.held:
		w.counts.Failures++
		c.logFailure("message failed for good; its key is held until it is retried or skipped", d, err)
	default:
		w.counts.Failures++
		c.logFailure("handler failed; its key waits for a retry", d, err)
	}
	return result{trouble: t, rest: true}
}

func (c *claim) logFailure(what string, d *Delivery, err error) {
	omitted, ok := c.failureLog.allow(time.Now())
	if !ok {
		return
	}
	log := c.log
	if omitted > 0 {
		log = log.With("earlier_lines_omitted", omitted)
	}
	if p, panicked := errors.AsType[*panicError](err); panicked {
		log = log.With("stack", p.stack)
	}
	log.Warn(what, "key", d.Key, "id", d.ID, "partition", d.Partition, "attempt", d.Attempt, "error", err)
}

// throttle keeps an outage, in which every key fails, from flooding the log.
type throttle struct {
	mu              sync.Mutex
	second          time.Time
	passed, omitted int
}

const failureLinesPerSecond = 100

func (t *throttle) allow(now time.Time) (omitted int, ok bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if now.Sub(t.second) >= time.Second {
		t.second, t.passed = now, 0
	}
	if t.passed == failureLinesPerSecond {
		t.omitted++
		return 0, false
	}
	omitted, t.omitted = t.omitted, 0
	t.passed++
	return omitted, true
}

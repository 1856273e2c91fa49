package main

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// A tally checks and times the messages of one run, the same way for every
// contender: from the start of the first to the end of the last.
type tally struct {
	w    *workload
	goal int64
	// turns holds twice the last finished seq of each key, plus one while the
	// next is running. It is nil if order is not promised.
	turns []atomic.Uint32
	seen  []atomic.Uint32 // a bit for each message, if order is not promised

	// waits holds when each paced message was sent, and later how long it took.
	waits []atomic.Int64
	epoch time.Time

	count, probes atomic.Int64
	starting      sync.Once
	first, last   instant
	done          chan struct{}
	failed        chan error
}

type instant struct {
	time time.Time
	cpu  time.Duration
}

func now() instant { return instant{time.Now(), cpuTime()} }

func newTally(w *workload, inOrder bool) *tally {
	t := &tally{
		w: w, goal: int64(min(cmp.Or(w.Limit, w.Messages), w.Messages-w.Stuck)),
		epoch: time.Now(), done: make(chan struct{}), failed: make(chan error, 1),
	}
	if inOrder {
		t.turns = make([]atomic.Uint32, w.Keys+1)
	} else {
		t.seen = make([]atomic.Uint32, w.Messages/32+1)
	}
	if w.Pace > 0 {
		t.waits = make([]atomic.Int64, w.Messages)
	}
	return t
}

// handle is the workload's handler.
func (t *tally) handle(body []byte) {
	if s := stampOf(body); s.seq == 0 {
		t.probes.Add(1)
	} else {
		t.enter(s)
		time.Sleep(t.w.cost(s))
		t.leave(s)
	}
}

func (t *tally) enter(s stamp) {
	t.begin()
	if t.waits != nil {
		t.waits[s.index].Store(int64(time.Since(t.epoch)) - t.waits[s.index].Load())
	}
	if t.turns == nil {
		if bit := uint32(1) << (s.index % 32); t.seen[s.index/32].Or(bit)&bit != 0 {
			t.fail(fmt.Errorf("message %d of %s came twice", s.seq, keyName(s.key)))
		}
	} else if turn := t.turns[s.key].Swap(2*s.seq - 1); turn != 2*s.seq-2 {
		t.fail(fmt.Errorf("out of order: message %d of %s started when %d had finished", s.seq, keyName(s.key), turn/2))
	}
}

func (t *tally) leave(s stamp) {
	if t.turns != nil {
		t.turns[s.key].Store(2 * s.seq)
	}
	t.add(1)
}

func (t *tally) sending(s stamp) {
	if t.waits != nil {
		t.waits[s.index].Store(int64(time.Since(t.epoch)))
	}
}

func (t *tally) begin() { t.starting.Do(func() { t.first = now() }) }

// add counts finished messages.
func (t *tally) add(n int) {
	if count := t.count.Add(int64(n)); count >= t.goal && count-int64(n) < t.goal {
		t.last = now()
		close(t.done)
	}
}

// fail ends the run, unless err is nil.
func (t *tally) fail(err error) {
	if err != nil {
		select {
		case t.failed <- err:
		default:
		}
	}
}

// wait returns nil once every message has finished, each in its turn.
func (t *tally) wait(ctx context.Context) error {
	select {
	case err := <-t.failed:
		return err
	case <-ctx.Done():
		return fmt.Errorf("only %d of %d messages finished: %w", t.count.Load(), t.goal, ctx.Err())
	case <-t.done:
		return t.failure()
	}
}

func (t *tally) failure() error {
	select {
	case err := <-t.failed:
		return err
	default:
		return nil
	}
}

// until polls for a condition that has no event.
func (t *tally) until(ctx context.Context, what string, met func() bool) error {
	for !met() {
		select {
		case err := <-t.failed:
			return err
		case <-ctx.Done():
			return fmt.Errorf("waiting for %s: %w", what, ctx.Err())
		case <-time.After(time.Millisecond):
		}
	}
	return nil
}

// record adds the figures of a finished tally to s.
func (t *tally) record(s *sample) {
	s.Rate = float64(t.goal) / t.last.time.Sub(t.first.time).Seconds()
	s.CPUMicros = float64((t.last.cpu - t.first.cpu).Microseconds()) / float64(t.goal)
	if t.waits != nil {
		waits := make([]float64, len(t.waits))
		for i := range waits {
			waits[i] = millis(time.Duration(t.waits[i].Load()))
		}
		s.LatencyMillis = median(waits)
	}
}

func millis(d time.Duration) float64 { return d.Seconds() * 1000 }

func median(values []float64) float64 {
	sorted := slices.Sorted(slices.Values(values))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}

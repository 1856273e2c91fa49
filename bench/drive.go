package main

import (
	"context"
	"time"

	"golang.org/x/sync/errgroup"
)

// A runner does a job's work, and returns once its tally has finished.
type runner func(ctx context.Context, j *job) error

// A sink connects a client for sending.
type sink func(ctx context.Context, j *job) (sender, error)

type sender struct {
	// send does not keep body.
	send func(ctx context.Context, key uint32, body []byte) error
	// flush is set if send does not wait for the broker.
	flush func(ctx context.Context) error
}

// probe sends messages that open the connections to every partition.
func (s sender) probe(ctx context.Context, j *job) (sent int64, err error) {
	for key := range uint32(max(64, 2*j.Partitions)) {
		if err := s.send(ctx, key, stamp{key: key}.fill(make([]byte, stampBytes))); err != nil {
			return 0, err
		}
		sent++
	}
	return sent, s.settle(ctx)
}

func (s sender) settle(ctx context.Context) error {
	if s.flush == nil {
		return nil
	}
	return s.flush(ctx)
}

// sendAll sends the job's traffic. Each key belongs to one of its senders.
func (s sender) sendAll(ctx context.Context, j *job, starting func()) error {
	shares := make([][]stamp, max(j.Senders, 1))
	for st := range j.stamps() {
		share := &shares[int(st.key)%len(shares)]
		*share = append(*share, st)
	}
	noise()
	starting()
	start := time.Now()
	var senders errgroup.Group
	for _, share := range shares {
		senders.Go(func() error {
			body := make([]byte, j.BodyBytes)
			for _, st := range share {
				if j.Pace > 0 {
					time.Sleep(time.Until(start.Add(time.Duration(st.index) * j.Pace)))
					j.tally.sending(st)
				}
				if err := s.send(ctx, st.key, st.fill(body)); err != nil {
					return err
				}
			}
			return nil
		})
	}
	if err := senders.Wait(); err != nil {
		return err
	}
	return s.settle(ctx)
}

// producing times sends, from the first until the broker has confirmed the last.
func producing(open sink) runner {
	return func(ctx context.Context, j *job) error {
		s, err := open(ctx, j)
		if err != nil {
			return err
		}
		if _, err := s.probe(ctx, j); err != nil {
			return err
		}
		if err := s.sendAll(ctx, j, j.tally.begin); err != nil {
			return err
		}
		j.tally.add(j.Messages)
		return nil
	}
}

// endToEnd sends while a consumer runs, once that has shown that it is reading.
func endToEnd(open sink, consume runner) runner {
	return func(ctx context.Context, j *job) error {
		s, err := open(ctx, j)
		if err != nil {
			return err
		}
		probes, err := s.probe(ctx, j)
		if err != nil {
			return err
		}
		both, ctx := errgroup.WithContext(ctx)
		both.Go(func() error { return consume(ctx, j) })
		both.Go(func() error {
			if err := j.tally.until(ctx, "the probes", func() bool { return j.tally.probes.Load() >= probes }); err != nil {
				return err
			}
			return s.sendAll(ctx, j, func() {})
		})
		return both.Wait()
	}
}

// A source reads with a raw client until ctx ends. It emits each partition's
// messages in order.
type source func(ctx context.Context, j *job, emit func(delivery)) error

type delivery struct {
	partition int
	body      []byte
	ack       func() error // nil if the source sees to that
}

// A dispatcher decides on which goroutine each delivery is handled.
type dispatcher func(j *job, handle func(delivery)) (emit func(delivery))

func inline(_ *job, handle func(delivery)) func(delivery) { return handle }

// peerBuffer is how many messages a peer may read ahead: our default window.
const peerBuffer = 32 << 10

func unorderedPool(j *job, handle func(delivery)) func(delivery) {
	queue := startWorkers(j.Concurrency, peerBuffer, handle)
	return func(d delivery) { queue <- d }
}

// hashLanes gives each lane room for many times its share, since short queues
// would let one slow lane stop the reader.
func hashLanes(j *job, handle func(delivery)) func(delivery) {
	lanes := startLanes(j.Concurrency, 16*peerBuffer/j.Concurrency, handle)
	return func(d delivery) {
		hash := uint64(stampOf(d.body).key) * 0x9e3779b97f4a7c15
		hash = (hash ^ hash>>32) * 0x9e3779b97f4a7c15
		lanes[hash>>32%uint64(len(lanes))] <- d
	}
}

func partitionLanes(j *job, handle func(delivery)) func(delivery) {
	lanes := startLanes(j.Partitions, peerBuffer, handle)
	return func(d delivery) { lanes[d.partition] <- d }
}

func startLanes(n, room int, handle func(delivery)) []chan<- delivery {
	lanes := make([]chan<- delivery, n)
	for i := range lanes {
		lanes[i] = startWorkers(1, room, handle)
	}
	return lanes
}

// startWorkers starts goroutines that end with the process.
func startWorkers(n, room int, handle func(delivery)) chan<- delivery {
	queue := make(chan delivery, room)
	for range n {
		go func() {
			for d := range queue {
				handle(d)
			}
		}()
	}
	return queue
}

// consuming runs the workload's handler on a raw client.
func consuming(read source, dispatch dispatcher) runner {
	return func(ctx context.Context, j *job) error { return consumeRaw(ctx, j, read, dispatch, j.tally.handle) }
}

func consumeRaw(ctx context.Context, j *job, read source, dispatch dispatcher, handle func(body []byte)) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	emit := dispatch(j, func(d delivery) {
		handle(d.body)
		if d.ack != nil {
			j.tally.fail(d.ack())
		}
	})
	go func() {
		if err := read(ctx, j, emit); ctx.Err() == nil {
			j.tally.fail(err)
		}
	}()
	return j.tally.wait(ctx)
}

// hottestKeyAlone makes the calls of the busiest key and no others, without a
// broker. No consumer that makes a call for each message can finish sooner.
func hottestKeyAlone(_ context.Context, j *job) error {
	var calls uint32
	for s := range j.stamps() {
		if int64(s.index) < j.tally.goal {
			calls = max(calls, s.seq)
		}
	}
	j.tally.begin()
	for range calls {
		time.Sleep(j.Delay)
	}
	j.tally.add(int(j.tally.goal))
	return nil
}

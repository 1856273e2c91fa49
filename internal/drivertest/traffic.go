package drivertest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/orderedmq/orderedmq/ordered"
)

// Traffic keeps numbered messages flowing through a topic while a test disturbs
// the broker. It checks that no key's message is skipped or overtaken.
type Traffic struct {
	stopSending, stopConsuming context.CancelFunc
	senders, consumers         sync.WaitGroup

	mu            sync.Mutex
	sent, handled []uint64 // The highest number of each key.
	repeats       int
	err           error
}

// StartTraffic sends from one goroutine for each key, and runs the consumers.
// The caller must call [Traffic.Finish].
func StartTraffic(producer *ordered.Producer, keys int, consumers ...*ordered.Consumer) *Traffic {
	t := &Traffic{sent: make([]uint64, keys), handled: make([]uint64, keys)}
	sending, stopSending := context.WithCancel(context.Background())
	consuming, stopConsuming := context.WithCancel(context.Background())
	t.stopSending, t.stopConsuming = stopSending, stopConsuming
	for key := range keys {
		t.senders.Go(func() {
			for seq := uint64(1); sending.Err() == nil; seq++ {
				if err := producer.Send(consuming, ordered.Message{Key: strconv.Itoa(key), Seq: seq}); err != nil {
					t.fail(err)
					return
				}
				t.mu.Lock()
				t.sent[key] = seq
				t.mu.Unlock()
				time.Sleep(10 * time.Millisecond) // Leaves the processor to the brokers.
			}
		})
	}
	for _, c := range consumers {
		t.consumers.Go(func() { t.fail(c.Consume(consuming, ordered.HandlerFunc(t.handle))) })
	}
	return t
}

func (t *Traffic) handle(_ context.Context, d *ordered.Delivery) error {
	key, err := strconv.Atoi(d.Key)
	t.mu.Lock()
	defer t.mu.Unlock()
	switch {
	case t.err != nil:
	case err != nil || key < 0 || key >= len(t.handled):
		t.err = fmt.Errorf("key %q was never sent", d.Key)
	case d.Seq <= t.handled[key]:
		t.repeats++
	case d.Seq == t.handled[key]+1:
		t.handled[key]++
	default:
		t.err = fmt.Errorf("key %d: message %d followed message %d", key, d.Seq, t.handled[key])
	}
	return nil
}

func (t *Traffic) fail(err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.err = errors.Join(t.err, err)
}

// Flowing waits until every key has had a message handled that was sent after
// the call.
func (t *Traffic) Flowing(ctx context.Context) error { return t.await(ctx, 2) }

// await waits until each key is handled to ahead beyond what is sent now.
func (t *Traffic) await(ctx context.Context, ahead uint64) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	for key, sent := range slices.Clone(t.sent) {
		for t.err == nil && t.handled[key] < sent+ahead {
			if ctx.Err() != nil {
				return fmt.Errorf("key %d: %d sent, %d handled: %w", key, t.sent[key], t.handled[key], ctx.Err())
			}
			t.mu.Unlock()
			time.Sleep(10 * time.Millisecond)
			t.mu.Lock()
		}
	}
	return t.err
}

// Finish stops sending, waits until all is handled and stops the consumers. It
// returns how many messages were sent, and how many were handled again.
func (t *Traffic) Finish(ctx context.Context) (sent, repeats int, err error) {
	defer context.AfterFunc(ctx, t.stopConsuming)()
	t.stopSending()
	t.senders.Wait()
	err = t.await(ctx, 0)
	t.stopConsuming()
	t.consumers.Wait()
	for _, n := range t.sent {
		sent += int(n)
	}
	return sent, t.repeats, cmp.Or(t.err, err)
}

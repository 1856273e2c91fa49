package main

import (
	"encoding/binary"
	"iter"
	"math/rand/v2"
	"strconv"
	"sync"
	"time"
)

// traffic is a sequence of messages. Equal values give equal messages.
type traffic struct {
	Messages, Keys, Partitions, BodyBytes int
	// Zipf draws keys with s=1.1. Otherwise they take turns.
	Zipf bool
	// Stuck is how many of the messages belong to one more key, spread evenly.
	Stuck int
	// Numbered messages carry their number within the key as Seq.
	Numbered bool
}

// workload is traffic, and what is done with it.
type workload struct {
	traffic
	// Limit ends a run after that many messages, for peers that are slow.
	Limit int
	// Delay is how long a handler call takes, and Slow how long one in 100 does.
	Delay, Slow          time.Duration
	Concurrency, Senders int
	// Pace is the interval between sends, for measuring latency.
	Pace time.Duration
	// Lag holds up each write to the broker.
	Lag  time.Duration
	Pack bool
}

func (w workload) scaled(scale float64) workload {
	for _, n := range []*int{&w.Messages, &w.Limit, &w.Stuck} {
		if *n > 0 {
			*n = max(int(float64(*n)*scale), 16)
		}
	}
	w.Messages = max(w.Messages, w.Stuck+16)
	return w
}

// cost returns how long the handler takes over a message.
func (w *workload) cost(s stamp) time.Duration {
	// Scrambled, or keys that take turns would be always slow or never.
	if w.Slow > 0 && (s.index*2654435761>>8)%100 == 0 {
		return w.Slow
	}
	return w.Delay
}

// A stamp starts each body. Seq counts a key's messages from 1, and index the
// traffic's from 0. A stamp without a seq is a probe, which only warms up.
type stamp struct{ key, seq, index uint32 }

const stampBytes = 12

func stampOf(body []byte) stamp {
	be := binary.BigEndian
	return stamp{key: be.Uint32(body), seq: be.Uint32(body[4:]), index: be.Uint32(body[8:])}
}

// noise pads bodies, so that compression flatters nobody.
var noise = sync.OnceValue(func() []byte {
	b := make([]byte, 4<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b) // It never fails.
	return b
})

// fill makes body the message with this stamp.
func (s stamp) fill(body []byte) []byte {
	copy(body, noise()[int(s.index)*len(body)%(len(noise())-len(body)):])
	binary.BigEndian.PutUint32(body, s.key)
	binary.BigEndian.PutUint32(body[4:], s.seq)
	binary.BigEndian.PutUint32(body[8:], s.index)
	return body
}

func keyName(key uint32) string { return "key-" + strconv.Itoa(int(key)) }

func (t traffic) stuckKey() uint32 { return uint32(t.Keys) }

func (t traffic) stamps() iter.Seq[stamp] {
	return func(yield func(stamp) bool) {
		zipf := rand.NewZipf(rand.New(rand.NewPCG(1, 2)), 1.1, 1, uint64(t.Keys-1))
		seqs, turn := make([]uint32, t.Keys+1), 0
		for i := range t.Messages {
			var key uint32
			switch {
			case (i+1)*t.Stuck/t.Messages > i*t.Stuck/t.Messages:
				key = t.stuckKey()
			case t.Zipf:
				key = uint32(zipf.Uint64())
			default:
				key = uint32(turn % t.Keys)
				turn++
			}
			seqs[key]++
			if !yield(stamp{key: key, seq: seqs[key], index: uint32(i)}) {
				return
			}
		}
	}
}

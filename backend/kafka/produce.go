package kafka

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"sync"
	"time"

	kafkago "github.com/segmentio/kafka-go"
	"github.com/segmentio/kafka-go/protocol"
	"github.com/segmentio/kafka-go/protocol/produce"

	"github.com/orderedmq/orderedmq/backend"
	"github.com/orderedmq/orderedmq/backend/kafka/internal/records"
)

// sequence numbers the batches of one partition.
type sequence struct {
	next records.Stamp
	// unsure is the batch that may or may not be stored under next.
	unsure batchID
	// broken means that the broker will not take next.
	broken bool
	// fenced means that the broker knows a later epoch of next's producer id.
	fenced bool
}

// batchID tells a repeated batch from another. Its zero value is no batch.
type batchID struct {
	first, last string
	count       int
}

func idOf(msgs []backend.Message) batchID {
	return batchID{msgs[0].ID, msgs[len(msgs)-1].ID, len(msgs)}
}

// stamp returns the number for a partition's next batch. A broker acknowledges
// a number that it has seen whatever the content, so a batch that follows an
// abandoned one starts a new epoch. That also fences the abandoned one, should
// it still be on its way, which a new producer id would not. A fenced
// id is given up, since the broker may have seen its next epoch's numbers too.
func (w *writer) stamp(ctx context.Context, b *backend.Batch) (records.Stamp, error) {
	s := &w.sequences[b.Partition]
	if s.broken || s.unsure != (batchID{}) && s.unsure != idOf(b.Messages) {
		next := records.Stamp{Producer: s.next.Producer, Epoch: s.next.Epoch + 1}
		if s.fenced || next.Epoch == math.MaxInt16 {
			var err error
			if next, err = w.conn.newProducer(ctx); err != nil {
				return next, err
			}
		}
		*s = sequence{next: next}
	}
	return s.next, nil
}

// settle records what became of a batch that was, or may have been, sent.
func (w *writer) settle(b *backend.Batch, err error) {
	s := &w.sequences[b.Partition]
	switch code := codeOf(err); {
	case err == nil, code == kafkago.DuplicateSequenceNumber:
		s.next.Sequence = (s.next.Sequence + int32(len(b.Messages))) & math.MaxInt32
		s.unsure, b.Err = batchID{}, nil
		return
	case code == kafkago.OutOfOrderSequenceNumber, code == kafkago.UnknownProducerId, code == kafkago.InvalidProducerEpoch:
		s.broken, s.fenced = true, code == kafkago.InvalidProducerEpoch
	case code == kafkago.TopicAuthorizationFailed:
		err = notSent(err)
	case !errors.Is(err, backend.ErrRefused) && !errors.Is(err, backend.ErrNotSent):
		s.unsure = idOf(b.Messages)
	}
	w.fail(b, err)
}

func (w *writer) fail(b *backend.Batch, err error) {
	b.Err = prefixed(err)
	w.topic.stale.Poke()
}

func notSent(err error) error { return fmt.Errorf("%w: %w", backend.ErrNotSent, err) }

// Append implements [backend.Writer]. It takes one request, unless the batches
// are very large or a leader has just moved.
func (w *writer) Append(ctx context.Context, batches []backend.Batch) {
	l := w.topic.layout()
	call, ok := producePool.Get().(*produceCall)
	if !ok {
		call = &produceCall{batches: map[int32]*backend.Batch{}}
	}
	for len(batches) > 0 {
		address := l.leaders[batches[0].Partition].address
		batches = batches[w.encode(ctx, call, l, address, batches):]
		if len(call.batches) > 0 {
			w.send(ctx, call, address)
		}
		clear(call.batches)
	}
	producePool.Put(call)
}

// produceCall is a request and the batches in it, by partition.
type produceCall struct {
	request request
	batches map[int32]*backend.Batch
}

var producePool sync.Pool

// encode fills call with the first batches, for as long as they go to address,
// and returns how many it has dealt with.
func (w *writer) encode(ctx context.Context, call *produceCall, l *layout, address string, batches []backend.Batch) int {
	const noTransaction, allReplicas = -1, -1
	req := newRequest(call.request, protocol.Produce, w.conn.pool.clientID).
		int16(noTransaction).int16(allReplicas).int32(brokerTimeout).int32(1).string(l.name).int32(0)
	atCount, now, n := len(req)-4, time.Now(), 0
	for ; n < len(batches) && len(req) < maxRequest && l.leaders[batches[n].Partition].address == address; n++ {
		b := &batches[n]
		longer, err := w.appendBatch(ctx, req, l, b, now)
		if err != nil {
			w.fail(b, notSent(err))
			continue
		}
		req, call.batches[int32(b.Partition)] = longer, b
	}
	binary.BigEndian.PutUint32(req[atCount:], uint32(len(call.batches)))
	call.request = req
	return n
}

func (w *writer) appendBatch(ctx context.Context, req request, l *layout, b *backend.Batch, now time.Time) (request, error) {
	if l.err != nil {
		return nil, l.err
	}
	if l.leaders[b.Partition].address == "" {
		return nil, errNoLeader(b.Partition)
	}
	stamp, err := w.stamp(ctx, b)
	if err != nil {
		return nil, err
	}
	req = req.int32(int32(b.Partition)).int32(0)
	start := len(req)
	if req, err = w.encoder.Append(req, b.Messages, stamp, now); err != nil {
		return nil, err
	}
	binary.BigEndian.PutUint32(req[start-4:], uint32(len(req)-start))
	return req, nil
}

func (w *writer) send(ctx context.Context, call *produceCall, address string) {
	var res *produce.Response
	connected := false
	err := w.conn.pool.use(ctx, address, slowTimeout, func(l *link) (err error) {
		connected = true
		if err = l.send(call.request); err == nil {
			res, err = receive[*produce.Response](l)
		}
		return err
	})
	switch {
	case !connected:
		err = notSent(err)
	case err == nil:
		for _, topic := range res.Topics {
			for _, p := range topic.Partitions {
				if b := call.batches[p.Partition]; b != nil {
					w.settle(b, brokerError(p.ErrorCode, p.ErrorMessage))
					delete(call.batches, p.Partition)
				}
			}
		}
		err = errMalformed // For any batch that the answer left out.
	}
	for _, b := range call.batches {
		w.settle(b, err)
	}
}

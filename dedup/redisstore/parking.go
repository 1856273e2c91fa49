package redisstore

import (
	"context"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/orderedmq/orderedmq/dedup/internal/rules"
	"github.com/orderedmq/orderedmq/internal/digest"
	"github.com/orderedmq/orderedmq/ordered/ledger"
)

// A queue lives in its key's slot and the index in its group's, so no script can
// change both. They are kept in step like this:
//
//	Park:   take the queue's permit; file the key under a new token; enqueue if
//	        the permit is unchanged, or else start again.
//	Unpark: read the token; dequeue, which revokes the permit if the queue is
//	        empty; in that case unfile the key if the token is unchanged.
//
// Unpark can unfile a key only if it read Park's token. Then it dequeued after
// Park took the permit, and either saw the messages or stopped them. So a queue
// is never without its entry, wherever either of them stops.
const (
	permitTTL = time.Minute // only so that an unused one goes away

	sizeEmpty   = -1
	sizeRevoked = -2
)

// An entry is a queue's member. It sorts as the queue does, being the message's
// padded number and its arrival, then the size of its data and the digests of
// its id and its marker. The payload is the id's length, the id and the data.
const (
	arrivalDigits = 16
	entrySize     = seqDigits + arrivalDigits // where the size starts
	entryDigests  = 2 * digest.Size
)

var errCorrupt = errors.New("a parked message is corrupt")

// Park implements [ledger.Parking].
func (s *Store) Park(ctx context.Context, scope ledger.Scope, key string, ms []ledger.Parked) error {
	p, sum := s.space(scope).place(key), keySum(scope, key)
	for {
		token := rand.Text()
		permit, err := s.client.SetArgs(ctx, p.name(kindPermit, sum), token, redis.SetArgs{Mode: "NX", Get: true, TTL: permitTTL}).Result()
		if errors.Is(err, redis.Nil) {
			permit = token
		} else if err != nil {
			return failed("park", err)
		}
		filed, err := fileScript.Run(ctx, s.client, s.index(scope).indexKeys(), sum[:], token, key, scope.Partition, s.config.ParkedBytes).Bool()
		if err != nil {
			return failed("park", err)
		} else if !filed {
			return ledger.ErrFull
		}
		switch size, err := s.enqueue(ctx, scope, key, permit, ms); {
		case err != nil:
			return failed("park", err)
		case size == sizeEmpty:
			return s.Unpark(ctx, scope, key, nil)
		case size != sizeRevoked:
			return failed("park", s.resize(ctx, scope, sum, token, size))
		}
	}
}

// enqueueRun is how many messages one script takes. The commits of all other
// keys wait for it, so it is kept under a millisecond.
const enqueueRun = 48

// enqueue returns what enqueueScript last did.
func (s *Store) enqueue(ctx context.Context, scope ledger.Scope, key, permit string, ms []ledger.Parked) (size int64, err error) {
	p, sum := s.space(scope).place(key), keySum(scope, key)
	size = sizeEmpty
	for run := range slices.Chunk(ms, enqueueRun) {
		keys, args := p.queueKeys(sum), append(make([]any, 0, 1+3*len(run)), permit)
		for _, m := range run {
			id, marker := digest.Of(m.ID), rules.Marker(scope, ledger.Ref{Key: key, ID: m.ID, Seq: m.Seq})
			payload := make([]byte, 0, binary.MaxVarintLen64+len(m.ID)+len(m.Data))
			payload = append(append(binary.AppendUvarint(payload, uint64(len(m.ID))), m.ID...), m.Data...)
			keys = append(keys, p.name(kindMarker, marker))
			args = append(args, padded(m.Seq), strconv.Itoa(len(m.Data))+string(id[:])+string(marker[:]), payload)
		}
		if size, err = enqueueScript.Run(ctx, s.client, keys, args...).Int64(); err != nil || size == sizeRevoked {
			break
		}
	}
	return size, err
}

// Unpark implements [ledger.Parking].
func (s *Store) Unpark(ctx context.Context, scope ledger.Scope, key string, ids []string) error {
	sum := keySum(scope, key)
	token, err := s.client.HGet(ctx, s.index(scope).details, "t"+string(sum[:])).Result()
	if err != nil && !errors.Is(err, redis.Nil) {
		return failed("unpark", err)
	}
	args := make([]any, len(ids))
	for i, id := range ids {
		sum := digest.Of(id)
		args[i] = sum[:]
	}
	size, err := dequeueScript.Run(ctx, s.client, s.space(scope).place(key).queueKeys(sum), args...).Int64()
	if err == nil {
		err = s.resize(ctx, scope, sum, token, size)
	}
	return failed("unpark", err)
}

// resize stores a size rather than a difference, so that the next call for the
// key makes up for one that was lost or overtaken.
func (s *Store) resize(ctx context.Context, scope ledger.Scope, key digest.Sum, token string, size int64) error {
	return resizeScript.Run(ctx, s.client, s.index(scope).indexKeys(), key[:], token, size, scope.Topic).Err()
}

// Peek implements [ledger.Parking].
func (s *Store) Peek(ctx context.Context, scope ledger.Scope, key string, n, bytes int) ([]ledger.Parked, error) {
	if n <= 0 {
		return nil, nil
	}
	p, sum := s.space(scope).place(key), keySum(scope, key)
	for missing := ""; ; {
		ms, fields, err := s.head(ctx, p, sum, n, bytes)
		if err != nil || len(ms) == 0 {
			return nil, failed("peek", err)
		}
		payloads, err := s.client.HMGet(ctx, p.name(kindData, sum), fields...).Result()
		if err != nil {
			return nil, failed("peek", err)
		}
		// A rival may have unparked a message meanwhile, but hardly twice.
		if gone := slices.Index(payloads, nil); gone >= 0 && fields[gone] != missing {
			missing = fields[gone]
			continue
		}
		for i, payload := range payloads {
			text, _ := payload.(string)
			b := []byte(text)
			length, at := binary.Uvarint(b)
			if at <= 0 || length > uint64(len(b)-at) {
				return nil, failed("peek", errCorrupt)
			}
			ms[i].ID, ms[i].Data = string(b[at:][:length]), b[at:][length:]
		}
		return ms, nil
	}
}

// head returns the messages that Peek may return, with only their numbers, and
// the fields that hold their payloads.
func (s *Store) head(ctx context.Context, p place, key digest.Sum, n, bytes int) (ms []ledger.Parked, fields []string, err error) {
	order := redis.NewStringSliceCmd(ctx, "zrange", p.name(kindOrder, key), 0, n-1)
	stored := redis.NewStringCmd(ctx, "get", p.name(kindCounter, key))
	if err := s.batcher.await(ctx, func(t *batch) { t.cmds = append(t.cmds, order, stored) }); err != nil {
		return nil, nil, err
	}
	if err := firstError(order, stored); err != nil {
		return nil, nil, err
	}
	counter, err := leadingSeq(stored.Val())
	if err != nil {
		return nil, nil, err
	}
	var sizes []int
	for _, entry := range order.Val() {
		digests := len(entry) - entryDigests
		if digests <= entrySize {
			return nil, nil, errCorrupt
		}
		seq, seqErr := leadingSeq(entry)
		size, sizeErr := strconv.Atoi(entry[entrySize:digests])
		if seqErr != nil || sizeErr != nil {
			return nil, nil, errCorrupt
		}
		ms, sizes, fields = append(ms, ledger.Parked{Seq: seq}), append(sizes, size), append(fields, "p"+entry[digests:][:digest.Size])
	}
	n = rules.Head(len(ms), bytes, counter, func(i int) (uint64, int) { return ms[i].Seq, sizes[i] })
	return ms[:n], fields[:n], nil
}

// firstError does not count a missing value as an error.
func firstError(cmds ...redis.Cmder) error {
	for _, cmd := range cmds {
		if err := cmd.Err(); err != nil && !errors.Is(err, redis.Nil) {
			return fmt.Errorf("%s: %w", cmd.Name(), err)
		}
	}
	return nil
}

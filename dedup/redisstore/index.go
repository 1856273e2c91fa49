package redisstore

import (
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/orderedmq/orderedmq/ordered/ledger"
)

// Annotate implements [ledger.Parking].
func (s *Store) Annotate(ctx context.Context, scope ledger.Scope, key string, note []byte) error {
	sum := keySum(scope, key)
	return failed("annotate", annotateScript.Run(ctx, s.client, s.index(scope).indexKeys(), sum[:], note).Err())
}

// Keys implements [ledger.Parking].
func (s *Store) Keys(ctx context.Context, scope ledger.Scope, cursor string, n int) (keys []ledger.Key, next string, err error) {
	after, err := hex.DecodeString(cursor)
	if err != nil {
		return nil, "", fmt.Errorf("redisstore: %.40q is not a cursor", cursor)
	}
	n, x := max(n, 1), s.index(scope)
	ids, err := s.client.ZRangeArgs(ctx, redis.ZRangeArgs{
		Key: x.members, ByLex: true, Start: "(" + string(after), Stop: "+", Count: int64(n),
	}).Result()
	if err == nil {
		keys, err = s.details(ctx, x, ids)
	}
	if err == nil {
		err = s.measure(ctx, scope, keys)
	}
	if err != nil {
		return nil, "", failed("list parked keys", err)
	}
	if len(ids) == n {
		next = hex.EncodeToString([]byte(ids[n-1]))
	}
	return keys, next, nil
}

// details returns what the index says about the keys that are still in it.
func (s *Store) details(ctx context.Context, x index, ids []string) (keys []ledger.Key, err error) {
	pipe, cmds := s.client.Pipeline(), make([]*redis.SliceCmd, len(ids))
	for i, id := range ids {
		cmds[i] = pipe.HMGet(ctx, x.details, "k"+id, "p"+id, "s"+id, "n"+id)
	}
	if _, err := pipe.Exec(ctx); err != nil {
		return nil, err
	}
	for _, cmd := range cmds {
		text := func(i int) string {
			value, _ := cmd.Val()[i].(string)
			return value
		}
		if cmd.Val()[0] == nil {
			continue
		}
		partition, partitionErr := strconv.Atoi(text(1))
		since, sinceErr := strconv.ParseInt(text(2), 10, 64)
		if err := errors.Join(partitionErr, sinceErr); err != nil {
			return nil, err
		}
		keys = append(keys, ledger.Key{Key: text(0), Partition: partition, Since: time.UnixMicro(since), Note: append([]byte(nil), text(3)...)})
	}
	return keys, nil
}

// measure adds what each key's own slot says about it.
func (s *Store) measure(ctx context.Context, scope ledger.Scope, keys []ledger.Key) error {
	type replies struct {
		length        *redis.IntCmd
		first         *redis.StringSliceCmd
		size, counter *redis.StringCmd
	}
	pipe, sp, all := s.client.Pipeline(), s.space(scope), make([]replies, len(keys))
	for i, k := range keys {
		p, sum := sp.place(k.Key), keySum(scope, k.Key)
		all[i] = replies{
			pipe.ZCard(ctx, p.name(kindOrder, sum)), pipe.ZRange(ctx, p.name(kindOrder, sum), 0, 0),
			pipe.Get(ctx, p.name(kindSize, sum)), pipe.Get(ctx, p.name(kindCounter, sum)),
		}
	}
	cmds, _ := pipe.Exec(ctx)
	if err := firstError(cmds...); err != nil {
		return err
	}
	for i, r := range all {
		k := &keys[i]
		var counterErr, firstErr error
		k.Messages = r.length.Val()
		k.Bytes, _ = r.size.Int64() // missing if the queue is empty
		k.Counter, counterErr = leadingSeq(r.counter.Val())
		for _, entry := range r.first.Val() {
			k.First, firstErr = leadingSeq(entry)
		}
		if err := errors.Join(counterErr, firstErr); err != nil {
			return err
		}
	}
	return nil
}

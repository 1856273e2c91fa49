package stores

import (
	"context"

	"github.com/orderedmq/orderedmq/conformance"
	"github.com/orderedmq/orderedmq/dedup/redisstore"
	"github.com/orderedmq/orderedmq/internal/storeurl"
)

func init() {
	for _, scheme := range []string{"redis", "rediss"} {
		conformance.RegisterStore(scheme, openRedis)
	}
}

// lists keeps the lists as Redis lists.
type lists struct {
	*storeurl.Store
	name string
}

func openRedis(ctx context.Context, t conformance.StoreTarget) (none conformance.Store[*redisstore.Tx], _ error) {
	s, err := open(ctx, t)
	if err != nil {
		return none, err
	}
	return conformance.Store[*redisstore.Tx]{Store: s.Redis, Effects: lists{s, t.Name}, Commit: "rpush"}, nil
}

func (l lists) of(key string) string { return redisstore.Key(key, l.name) }

func (l lists) Append(_ context.Context, tx *redisstore.Tx, key, id string) error {
	tx.Queue("RPUSH", l.of(key), id)
	return nil
}

func (l lists) Read(ctx context.Context, key string) ([]string, error) {
	return l.Client.LRange(ctx, l.of(key), 0, -1).Result()
}

func (l lists) Remove(ctx context.Context, keys []string) error {
	for _, key := range keys {
		if err := l.Client.Del(ctx, l.of(key)).Err(); err != nil {
			return err
		}
	}
	return nil
}

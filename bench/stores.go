package main

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/orderedmq/orderedmq/dedup"
	"github.com/orderedmq/orderedmq/dedup/outbox"
	"github.com/orderedmq/orderedmq/dedup/redisstore"
	"github.com/orderedmq/orderedmq/dedup/sqlstore"
	"github.com/orderedmq/orderedmq/internal/storeurl"
	"github.com/orderedmq/orderedmq/ordered"
)

// A bank keeps a balance for each key. Each message's effect is to add 1 to it.
type bank struct {
	*job
	*storeurl.Store
}

const credit = "UPDATE wallets SET balance = balance + 1 WHERE id = $1"

func (b bank) balanceKey(key string) string { return redisstore.Key(key, b.Group+":balance") }

// onRedis gives run a store under the job's own prefix, and audits it afterwards.
func onRedis(run func(context.Context, bank) error) runner {
	return func(ctx context.Context, j *job) (err error) {
		store, err := storeurl.Open(ctx, j.StoreURL, storeurl.Options{Redis: redisstore.Config{Prefix: j.Group}})
		if err != nil {
			return err
		}
		b := bank{j, store}
		defer func() { err = errors.Join(err, b.clearRedis(context.WithoutCancel(ctx))) }()
		if err := run(ctx, b); err != nil {
			return err
		}
		keys := make([]string, j.Keys+1)
		for key := range keys {
			keys[key] = b.balanceKey(keyName(uint32(key)))
		}
		balances, err := b.Client.MGet(ctx, keys...).Result()
		if err != nil {
			return err
		}
		var total int64
		for _, balance := range balances {
			n, _ := strconv.ParseInt(fmt.Sprint(balance), 10, 64) // A missing one is zero.
			total += n
		}
		return b.audit(total)
	}
}

func (b bank) clearRedis(ctx context.Context) error {
	for cursor := uint64(0); ; {
		keys, next, err := b.Client.Scan(ctx, cursor, "*"+b.Group+"*", 10_000).Result()
		if err == nil && len(keys) > 0 {
			err = b.Client.Unlink(ctx, keys...).Err()
		}
		if cursor = next; err != nil || cursor == 0 {
			return err
		}
	}
}

// onPostgres gives run a store in the job's own schema, and audits it afterwards.
func onPostgres(config sqlstore.Config, run func(context.Context, bank) error) runner {
	return func(ctx context.Context, j *job) error {
		return inSchema(ctx, j, config, func(b bank) error {
			_, err := b.DB.ExecContext(ctx, fmt.Sprintf(`
				CREATE TABLE seen (id BIGINT PRIMARY KEY);
				CREATE TABLE wallets (id BIGINT PRIMARY KEY, balance BIGINT);
				INSERT INTO wallets SELECT generate_series(0, %d), 0;
				ANALYZE wallets`, j.Keys))
			if err != nil {
				return err
			}
			if err := run(ctx, b); err != nil {
				return err
			}
			var total int64
			if err := b.DB.QueryRowContext(ctx, "SELECT sum(balance) FROM wallets").Scan(&total); err != nil {
				return err
			}
			return b.audit(total)
		})
	}
}

func inSchema(ctx context.Context, j *job, config sqlstore.Config, run func(bank) error) (err error) {
	separator := "?"
	if strings.Contains(j.StoreURL, "?") {
		separator = "&"
	}
	url := j.StoreURL + separator + "search_path=" + j.Group
	if _, err := queryPostgres(ctx, url, "CREATE SCHEMA "+j.Group); err != nil {
		return err
	}
	defer func() {
		_, dropErr := queryPostgres(context.WithoutCancel(ctx), url, "DROP SCHEMA "+j.Group+" CASCADE")
		err = errors.Join(err, dropErr)
	}()
	store, err := storeurl.Open(ctx, url, storeurl.Options{SQL: config})
	if err != nil {
		return err
	}
	defer store.Close()
	store.DB.SetMaxIdleConns(32)
	return run(bank{j, store})
}

// audit compares the sum of the balances with the messages that were handled.
func (b bank) audit(total int64) error {
	if total < b.tally.goal || total > int64(b.Messages) {
		return fmt.Errorf("the store holds %d effects after %d of %d messages", total, b.tally.goal, b.Messages)
	}
	return nil
}

// consumeCommitted stops the clock at the last commit, not at the last call.
func (b bank) consumeCommitted(ctx context.Context, h ordered.Handler) error {
	return b.consume(ctx, h, func(c *ordered.Consumer) error {
		err := b.tally.until(ctx, "the last commits", func() bool { return int64(c.Stats().Applied) >= b.tally.goal })
		b.tally.last = now()
		return err
	})
}

var errStuck = errors.New("this key fails on purpose")

func (b bank) onceOnRedis(stuckFails bool) ordered.Handler {
	return dedup.Once(b.Redis, func(_ context.Context, tx *redisstore.Tx, d *ordered.Delivery) error {
		if stuckFails && stampOf(d.Body).key == b.stuckKey() {
			return errStuck
		}
		b.tally.handle(d.Body)
		tx.Queue("INCRBY", b.balanceKey(d.Key), 1)
		return nil
	})
}

func ourOnceOnRedis(ctx context.Context, b bank) error {
	return b.consumeCommitted(ctx, b.onceOnRedis(true))
}

// ourDrain parks the stuck key, and times it in a new consumer whose handler works.
func ourDrain(ctx context.Context, b bank) error {
	err := b.consume(ctx, b.onceOnRedis(true), func(c *ordered.Consumer) error {
		return b.tally.until(ctx, "parking", func() bool { return c.Stats().ParkedMessages >= int64(b.Stuck) })
	})
	if err != nil {
		return err
	}
	b.tally = newTally(&b.workload, true)
	b.tally.goal = int64(b.Stuck)
	return b.consumeCommitted(ctx, b.onceOnRedis(false))
}

func ourLeased(ctx context.Context, b bank) error {
	return b.consumeCommitted(ctx, dedup.Leased(b.Redis, dedup.LeaseConfig{}, func(ctx context.Context, d *ordered.Delivery) error {
		b.tally.handle(d.Body)
		return b.Client.IncrBy(ctx, b.balanceKey(d.Key), 1).Err()
	}))
}

func ourOnceOnPostgres(ctx context.Context, b bank) error {
	return b.consumeCommitted(ctx, dedup.Once(b.SQL, func(ctx context.Context, tx sqlstore.Tx, d *ordered.Delivery) error {
		b.tally.handle(d.Body)
		_, err := tx.ExecContext(ctx, credit, stampOf(d.Body).key)
		return err
	}))
}

// perPartition applies an effect on a raw client, with a goroutine for each partition.
func perPartition(read source, dispatch dispatcher, apply func(bank, context.Context, stamp) error) func(context.Context, bank) error {
	return func(ctx context.Context, b bank) error {
		return consumeRaw(ctx, b.job, read, dispatch, func(body []byte) {
			if b.tally.count.Load() < b.tally.goal { // Afterwards the store is being cleared.
				s := stampOf(body)
				b.tally.enter(s)
				b.tally.fail(apply(b, ctx, s))
				b.tally.leave(s)
			}
		})
	}
}

func (b bank) checkRunMark(ctx context.Context, s stamp) error {
	marker := b.Group + ":seen:" + strconv.Itoa(int(s.index))
	if seen, err := b.Client.Exists(ctx, marker).Result(); err != nil || seen == 1 {
		return err
	}
	if err := b.Client.IncrBy(ctx, b.balanceKey(keyName(s.key)), 1).Err(); err != nil {
		return err
	}
	return b.Client.Set(ctx, marker, 1, 24*time.Hour).Err()
}

func (b bank) transactionEach(ctx context.Context, s stamp) error {
	tx, err := b.DB.BeginTx(ctx, nil)
	if err != nil {
		return err
	}
	defer func() { _ = tx.Rollback() }() // It does nothing after Commit.
	result, err := tx.ExecContext(ctx, "INSERT INTO seen VALUES ($1) ON CONFLICT DO NOTHING", s.index)
	if err != nil {
		return err
	}
	if fresh, err := result.RowsAffected(); err != nil || fresh == 0 {
		return err
	}
	if _, err := tx.ExecContext(ctx, credit, s.key); err != nil {
		return err
	}
	return tx.Commit()
}

// ourRelay times an outbox in PostgreSQL from full to empty.
func ourRelay(ctx context.Context, j *job) error {
	return inSchema(ctx, j, sqlstore.Config{}, func(b bank) error {
		box, err := b.fullOutbox(ctx)
		if err != nil {
			return err
		}
		producer, err := j.openProducer(ctx)
		if err != nil {
			return err
		}
		relaying, stop := context.WithCancel(ctx)
		defer stop()
		j.tally.begin()
		go func() { j.tally.fail(box.Relay(relaying, producer)) }()
		err = j.tally.until(ctx, "the relay", func() bool {
			if producer.Stats().Sent < uint64(j.Messages) {
				return false
			}
			pending, err := box.Pending(ctx)
			j.tally.fail(err)
			return err == nil && pending == 0
		})
		j.tally.add(j.Messages)
		return err
	})
}

func (b bank) fullOutbox(ctx context.Context) (*outbox.Outbox, error) {
	box, err := outbox.New(ctx, b.DB, b.Topic, outbox.Config{})
	if err != nil {
		return nil, err
	}
	var msgs []ordered.Message
	for s := range b.stamps() {
		msgs = append(msgs, b.message(s.key, s.fill(make([]byte, b.BodyBytes))))
	}
	tx, err := b.DB.BeginTx(ctx, nil)
	if err != nil {
		return nil, err
	}
	if err := outbox.Add(ctx, tx, box, msgs...); err != nil {
		return nil, errors.Join(err, tx.Rollback())
	}
	return box, tx.Commit()
}

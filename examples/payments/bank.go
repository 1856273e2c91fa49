package main

import (
	"context"
	"strconv"

	"github.com/redis/go-redis/v9"

	"github.com/orderedmq/orderedmq/dedup"
	"github.com/orderedmq/orderedmq/dedup/redisstore"
	"github.com/orderedmq/orderedmq/dedup/sqlstore"
	"github.com/orderedmq/orderedmq/internal/storeurl"
	"github.com/orderedmq/orderedmq/ordered"
)

type account struct {
	Cents    int64 `redis:"cents"`
	Payments int64 `redis:"payments"`
}

// book returns the account after a payment, which is declined if it would overdraw.
func (a account) book(cents int64) account {
	a.Payments++
	if a.Cents+cents >= 0 {
		a.Cents += cents
	}
	return a
}

// bank keeps one run's accounts in SQL or in Redis. An application knows which it
// has, and calls sqlstore.New or redisstore.New itself.
type bank struct {
	*storeurl.Store
	run string
}

func openBank(ctx context.Context, url, run string) (*bank, error) {
	store, err := storeurl.Open(ctx, url, storeurl.Options{})
	return &bank{store, run}, err
}

// handler books each payment once. It calls written just before the commit.
func (b *bank) handler(written func(*ordered.Delivery)) ordered.Handler {
	if b.Redis != nil {
		return once(b.Redis, b.bookInRedis, written)
	}
	return once(b.SQL, b.bookInSQL, written)
}

func once[Tx any](store dedup.Store[Tx], book func(context.Context, Tx, string, int64) error, written func(*ordered.Delivery)) ordered.Handler {
	return dedup.Once(store, func(ctx context.Context, tx Tx, d *ordered.Delivery) error {
		if d.Tag != closing {
			cents, err := strconv.ParseInt(string(d.Body), 10, 64)
			if err != nil {
				return ordered.Permanent(err)
			}
			if err := book(ctx, tx, d.Key, cents); err != nil {
				return err
			}
		}
		written(d)
		return nil
	})
}

// Reading and then writing is safe, since only one key's messages touch an account.

func (b *bank) bookInSQL(ctx context.Context, tx sqlstore.Tx, name string, cents int64) error {
	a, err := b.readSQL(ctx, tx, name)
	if err != nil {
		return err
	}
	a = a.book(cents)
	_, err = tx.ExecContext(ctx, b.Rebind("UPDATE example_accounts SET cents = ?, payments = ? WHERE run = ? AND name = ?"),
		a.Cents, a.Payments, b.run, name)
	return err
}

func (b *bank) bookInRedis(ctx context.Context, tx *redisstore.Tx, name string, cents int64) error {
	a, err := b.readRedis(ctx, tx.Read(), name)
	if err != nil {
		return err
	}
	a = a.book(cents)
	tx.Queue("HSET", redisstore.Key(name, b.run), "cents", a.Cents, "payments", a.Payments)
	return nil
}

func (b *bank) readSQL(ctx context.Context, from sqlstore.Tx, name string) (a account, err error) {
	err = from.QueryRowContext(ctx, b.Rebind("SELECT cents, payments FROM example_accounts WHERE run = ? AND name = ?"),
		b.run, name).Scan(&a.Cents, &a.Payments)
	return a, err
}

func (b *bank) readRedis(ctx context.Context, from redis.Cmdable, name string) (a account, err error) {
	err = from.HGetAll(ctx, redisstore.Key(name, b.run)).Scan(&a)
	return a, err
}

func (b *bank) account(ctx context.Context, name string) (account, error) {
	if b.Redis != nil {
		return b.readRedis(ctx, b.Client, name)
	}
	return b.readSQL(ctx, b.DB, name)
}

func (b *bank) openAccounts(ctx context.Context) error {
	if b.Redis != nil {
		return nil
	}
	_, err := b.DB.ExecContext(ctx, "CREATE TABLE IF NOT EXISTS example_accounts "+
		"(run VARCHAR(16), name VARCHAR(16), cents BIGINT, payments BIGINT, PRIMARY KEY (run, name))")
	for i := 0; i < len(accounts) && err == nil; i++ {
		_, err = b.DB.ExecContext(ctx, b.Rebind("INSERT INTO example_accounts VALUES (?, ?, 0, 0)"), b.run, accounts[i])
	}
	return err
}

package redisstore

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync"

	"github.com/redis/go-redis/v9"
)

// Read returns a client for the handler's reads. They run at once, sharing round
// trips with other handlers, and do not see the queued writes. It refuses other
// commands, which would not be covered by the marker.
//
// Reading and then writing is safe for data that only this message key writes,
// even if two owners race: the one that read too early or too late loses the
// marker. Update data that keys share with one command, such as INCRBY.
//
// If Redis does not answer a read, the attempt is postponed and nothing is
// written, even if the handler ignores the error.
func (tx *Tx) Read() redis.Cmdable {
	tx.mu.Lock()
	defer tx.mu.Unlock()
	if tx.reader == nil {
		client := blankClient().WithTimeout(0) // the only way to copy a client
		client.AddHook(reader{tx})
		tx.reader = client
	}
	return tx.reader
}

// blankClient lends its methods to readers. It never connects, because a reader
// takes every command before it could.
var blankClient = sync.OnceValue(func() *redis.Client {
	return redis.NewClient(&redis.Options{Protocol: 2, PoolSize: 1, Dialer: func(context.Context, string, string) (net.Conn, error) {
		return nil, errors.New("redisstore: Tx.Read has no connection of its own")
	}})
})

// reader is the [redis.Hook] that carries out a transaction's reads.
type reader struct{ tx *Tx }

func (reader) DialHook(next redis.DialHook) redis.DialHook { return next }

func (r reader) ProcessHook(redis.ProcessHook) redis.ProcessHook {
	return func(ctx context.Context, cmd redis.Cmder) error { return r.read(ctx, []redis.Cmder{cmd}) }
}

func (r reader) ProcessPipelineHook(redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return r.read
}

func (r reader) read(ctx context.Context, cmds []redis.Cmder) (first error) {
	store := r.tx.store
	var shared, alone []redis.Cmder
	for _, cmd := range cmds {
		c, err := r.check(ctx, cmd.Args())
		if err != nil {
			r.tx.fail(err)
			for _, cmd := range cmds {
				cmd.SetErr(err)
			}
			return err
		}
		if c.shareable {
			shared = append(shared, cmd)
		} else {
			alone = append(alone, cmd)
		}
	}
	if len(shared) > 0 {
		// The commands are the caller's, so it cannot leave while they are out.
		<-store.batcher.join(func(t *batch) { t.cmds = append(t.cmds, shared...) })
	}
	for _, cmd := range alone {
		_ = store.client.Process(ctx, cmd)
	}
	for _, cmd := range cmds {
		err := cmd.Err()
		if err != nil && !errors.Is(err, redis.Nil) && !refused(err) {
			if ctx.Err() == nil {
				err = failed("read", err)
			}
			cmd.SetErr(err)
			r.tx.fail(err)
		}
		if first == nil {
			first = err
		}
	}
	return first
}

func (r reader) check(ctx context.Context, words []any) (command, error) {
	if err := ctx.Err(); err != nil {
		return command{}, err
	}
	c, err := r.tx.store.lookUp(words)
	if err == nil && !c.reads {
		err = fmt.Errorf("%s is not a read; use Tx.Queue for writes", c.Name)
	}
	for i := 0; err == nil && i < len(words); i++ {
		_, err = word(words[i])
	}
	if err != nil {
		return c, fmt.Errorf("redisstore: Tx.Read: %w", err)
	}
	return c, nil
}

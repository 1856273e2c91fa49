package redisstore

import (
	"cmp"
	"context"
	"fmt"
	"sync"

	"github.com/redis/go-redis/v9"
)

// maxWords is a little under the most values that Lua can pass to one call.
const maxWords = 7900

// Tx is a handler's access to Redis. It is safe for concurrent use, until the
// handler returns.
type Tx struct {
	store *Store
	key   string // the message's
	slot  uint16

	mu       sync.Mutex
	words    []any    // each queued command's length, then its words
	keys     []string // that they name
	unsolved [][]any  // the commands whose keys only the server can find
	queued   int
	reader   redis.Cmdable
	err      error // why the transaction must not commit
	finished bool
}

// Queue adds a write, such as Queue("INCRBY", key, 5). Once the handler has
// returned nil, the writes run in order in one script with the marker.
//
// Arguments are strings, byte slices, numbers, booleans, times and
// [encoding.BinaryMarshaler]s, at most 7,900 for a command. On Cluster, each key
// must be in the message key's slot: see [Key]. A command that breaks these
// rules, or is not a write, fails the attempt before anything is written.
//
// Redis cannot roll back. If a command fails after an earlier one has run, as on
// a key of the wrong type, the message is partial: its key is held until an
// operator has repaired the data and skipped the message.
func (tx *Tx) Queue(args ...any) {
	tx.mu.Lock()
	defer tx.mu.Unlock()
	if tx.finished {
		panic("redisstore: Queue was called after the handler had returned")
	}
	tx.queued++
	if err := tx.queueLocked(args); err != nil && tx.err == nil {
		tx.err = fmt.Errorf("redisstore: queued command %d: %w", tx.queued, err)
	}
}

func (tx *Tx) queueLocked(args []any) error {
	c, err := tx.store.lookUp(args)
	switch {
	case err != nil:
		return err
	case c.reads:
		return fmt.Errorf("%s only reads, and its reply would be lost; use Tx.Read", c.Name)
	case !c.writes:
		return fmt.Errorf("%s is not a write that a script can run", c.Name)
	case len(args) > maxWords:
		return fmt.Errorf("%s has %d arguments, and a script can pass %d; split it", c.Name, len(args), maxWords)
	}
	if tx.words == nil {
		tx.words = make([]any, 0, 1+len(args))
	}
	tx.words = append(tx.words, len(args))
	for i, arg := range args {
		w, err := word(arg)
		if err != nil {
			return fmt.Errorf("argument %d of %s: %w", i, c.Name, err)
		}
		tx.words = append(tx.words, w)
	}
	if words := tx.words[len(tx.words)-len(args):]; c.fixedKeys {
		tx.keys = c.appendKeys(tx.keys, words)
	} else {
		tx.unsolved = append(tx.unsolved, words)
	}
	return nil
}

// fail keeps the transaction from committing, whatever the handler returns.
func (tx *Tx) fail(err error) {
	tx.mu.Lock()
	defer tx.mu.Unlock()
	tx.err = cmp.Or(tx.err, err)
}

// finish takes the handler's result, and returns why tx cannot commit, if so.
func (tx *Tx) finish(ctx context.Context, result error) error {
	tx.mu.Lock()
	defer tx.mu.Unlock()
	tx.finished = true
	// A handler that went on after a failed read decided on wrong data, so not
	// even its verdict counts.
	if err := cmp.Or(tx.err, result); err != nil {
		return err
	}
	// A script must declare every key. One that it hides can be written to a node
	// that has just given the slot away, where nobody will see it.
	for _, words := range tx.unsolved {
		cmd := redis.NewStringSliceCmd(ctx, append([]any{"command", "getkeys"}, words...)...)
		if err := tx.store.client.Process(ctx, cmd); refused(err) {
			return fmt.Errorf("redisstore: queued %v: %w", words[0], err)
		} else if err != nil {
			return failed("find a command's keys", err)
		}
		tx.keys = append(tx.keys, cmd.Val()...)
	}
	for _, key := range tx.keys {
		if tx.store.cluster != nil && slotOf(key) != tx.slot {
			return fmt.Errorf("redisstore: Redis key %.100q is not in the cluster slot of message key %.100q; "+
				"name it with redisstore.Key(d.Key, name)", key, tx.key)
		}
	}
	return nil
}

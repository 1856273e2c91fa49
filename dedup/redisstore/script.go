package redisstore

import (
	"context"
	_ "embed" // for the scripts
	"slices"

	"github.com/redis/go-redis/v9"
)

// Each script starts with "#!lua", which makes a server that is out of memory
// or read-only refuse it as a whole. Each is safe to run twice, because go-redis
// resends a command whose reply was lost.
var (
	//go:embed lua/apply.lua
	applySource string
	//go:embed lua/bury.lua
	burySource string
	//go:embed lua/advance.lua
	advanceSource string
	//go:embed lua/lease.lua
	leaseSource string
	//go:embed lua/expire.lua
	expireSource string
	//go:embed lua/replace.lua
	replaceSource string
	//go:embed lua/enqueue.lua
	enqueueSource string
	//go:embed lua/dequeue.lua
	dequeueSource string
	//go:embed lua/file.lua
	fileSource string
	//go:embed lua/resize.lua
	resizeSource string
	//go:embed lua/annotate.lua
	annotateSource string

	applyScript    = newScript(applySource)
	buryScript     = newScript(burySource)
	advanceScript  = newScript(advanceSource)
	leaseScript    = newScript(leaseSource)
	expireScript   = newScript(expireSource)
	replaceScript  = newScript(replaceSource)
	enqueueScript  = newScript(enqueueSource)
	dequeueScript  = newScript(dequeueSource)
	fileScript     = newScript(fileSource)
	resizeScript   = newScript(resizeSource)
	annotateScript = newScript(annotateSource)
)

// script can also run in a pipeline, where [redis.Script.Run] does not recover
// from a server that has forgotten it.
type script struct {
	*redis.Script
	source string
}

func newScript(source string) script { return script{redis.NewScript(source), source} }

// call returns the command that runs the script.
func (s script) call(ctx context.Context, keys []string, args ...[]any) *redis.Cmd {
	size := 3 + len(keys)
	for _, more := range args {
		size += len(more)
	}
	words := append(make([]any, 0, size), "evalsha", s.Hash(), len(keys))
	for _, key := range keys {
		words = append(words, key)
	}
	for _, more := range args {
		words = append(words, more...)
	}
	return redis.NewCmd(ctx, words...)
}

// again returns a call with the script's source, if cmd failed for want of it.
func (s script) again(ctx context.Context, cmd *redis.Cmd) (*redis.Cmd, bool) {
	if err := cmd.Err(); err == nil || !redis.HasErrorPrefix(err, "NOSCRIPT") {
		return cmd, false
	}
	return redis.NewCmd(ctx, slices.Concat([]any{"eval", s.source}, cmd.Args()[2:])...), true
}

package ordered

import (
	"math/rand/v2"
	"time"
)

// backoff is a pause that doubles from first to limit. It keeps no state, so
// that a count of failures is all that moves with a key.
type backoff struct{ first, limit time.Duration }

// outageBackoff paces retries against a broker or a store. It stays short
// because every key waits for them.
var outageBackoff = backoff{first: 20 * time.Millisecond, limit: time.Second}

// after returns the pause after a number of failures, with up to a fifth added
// so that keys which failed together do not retry together.
func (b backoff) after(failures int) time.Duration {
	d := b.limit
	if doublings := max(failures-1, 0); b.first <= b.limit>>doublings {
		d = b.first << doublings
	}
	return d + min(rand.N(d/5+1), b.limit-d)
}

// noteworthy picks the failures in a row that an outage logs: ever fewer, and
// not a lone one that heals at once.
func noteworthy(failures int) bool { return failures > 1 && failures&(failures-1) == 0 }

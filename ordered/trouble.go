package ordered

import (
	"bytes"
	"encoding/json"
	"errors"
	"strings"
	"time"
)

// trouble is why a lane's first message is not settled. It is immutable: each
// failure makes a new one. The methods accept nil, which means none.
type trouble struct {
	id, key string // of the message
	err     error
	since   time.Time
	// due is when to try again, unless held says to wait for an operator.
	due  time.Time
	held bool
	// attempts counts the message's own failures, and postponed the others
	// that came after the last of them.
	attempts, postponed int
	// suspects is how many messages are still to be tried one at a time,
	// because they failed as a batch.
	suspects int
}

// attempt returns the number of the next call for d.
func (t *trouble) attempt(d *Delivery) int {
	if t == nil || t.id != d.ID {
		return 1
	}
	return t.attempts + 1
}

func (t *trouble) batchSize(usual int) int {
	if t != nil && (t.suspects > 0 || t.attempts > 0) {
		return 1
	}
	return usual
}

// failing reports whether a message has failed and is not yet settled.
func (t *trouble) failing() bool { return t != nil && t.err != nil }

// ownFault reports whether the message is to blame, rather than a store.
func (t *trouble) ownFault() bool { return t.failing() && t.postponed == 0 }

// outlasts reports whether the message will have been failing for longer than d
// by its next attempt.
func (t *trouble) outlasts(d time.Duration) bool {
	return t.failing() && (t.held || t.due.Sub(t.since) > d)
}

// afterSettling returns what is left of t once n messages are settled.
func (t *trouble) afterSettling(n int) *trouble {
	switch {
	case n == 0:
		return t
	case t != nil && t.suspects > n:
		return &trouble{suspects: t.suspects - n}
	default:
		return nil
	}
}

// afterFailure returns the trouble of a lane whose first messages, ds, failed.
// Ds is empty if they could not even be read from the store.
func (t *trouble) afterFailure(ds []*Delivery, err error, pause backoff, now time.Time) *trouble {
	next := trouble{since: now}
	if t != nil {
		next.suspects = t.suspects
		if t.failing() && (len(ds) == 0 || t.id == ds[0].ID) {
			next = *t
		}
	}
	if len(ds) > 0 {
		next.id, next.key = ds[0].ID, ds[0].Key
	}
	next.err, next.held = err, false
	if errors.Is(err, ErrPostponed) {
		next.postponed++
		next.due = now.Add(outageBackoff.after(next.postponed))
		return &next
	}
	next.attempts, next.postponed = next.attempts+1, 0
	if len(ds) > 1 {
		next.suspects = len(ds)
	}
	switch v, steered := errors.AsType[*verdict](err); {
	case !steered:
		next.due = now.Add(pause.after(next.attempts))
	case v.action == retry:
		next.due = now.Add(v.delay)
	case len(ds) > 1:
		next.due = now // The verdict is about one of them; find out which.
	default:
		next.held = true
	}
	return &next
}

// noteFormat is the version of note's JSON.
const noteFormat = 1

// note is a trouble as a store keeps it, beside a parked key or in the marker
// of a message that was given up.
type note struct {
	Format   int       `json:"format"`
	ID       []byte    `json:"id,omitempty"`
	Error    string    `json:"error,omitempty"`
	Attempts int       `json:"attempts,omitempty"`
	Since    time.Time `json:"since,omitzero"`
	Held     bool      `json:"held,omitempty"`
	// Retry asks the key's owner to try it now.
	Retry bool `json:"retry,omitempty"`
	// Skipped says that an operator gave the message up.
	Skipped bool `json:"skipped,omitempty"`
}

// maxErrorBytes bounds the text of an error in a note or a dead letter.
const maxErrorBytes = 512

func (t *trouble) note() note {
	if !t.failing() {
		return note{}
	}
	text := t.err.Error()
	text = strings.ToValidUTF8(text[:min(len(text), maxErrorBytes)], "?")
	return note{ID: []byte(t.id), Error: text, Attempts: t.attempts, Since: t.since, Held: t.held}
}

// describes reports whether n is up to date with t, and asks for nothing.
func (n note) describes(t *trouble) bool {
	now := t.note()
	return !n.Retry && n.Error == now.Error && n.Attempts == now.Attempts && n.Held == now.Held && bytes.Equal(n.ID, now.ID)
}

// trouble returns what a new owner of a key takes over. It is due at once, even
// if it was held, since the new owner may run mended code.
func (n note) trouble(key string) *trouble {
	if n.Attempts == 0 {
		return nil
	}
	return &trouble{id: string(n.ID), key: key, err: errors.New(n.Error), since: n.Since, attempts: n.Attempts}
}

func (n note) encode() []byte {
	n.Format = noteFormat
	data, _ := json.Marshal(n) // Only a year beyond 9999 could fail.
	return data
}

// decodeNote reads a note. Text that is none is taken for its error, since a
// note only informs and must not keep a key from going on.
func decodeNote(data []byte) (n note) {
	if len(data) > 0 && json.Unmarshal(data, &n) != nil {
		return note{Error: string(data)}
	}
	return n
}

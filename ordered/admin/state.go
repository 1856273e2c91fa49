package admin

import (
	"context"
	"time"
	"unicode/utf8"

	"github.com/orderedmq/orderedmq/ordered"
)

const busiestKeys = 10

// State is a snapshot of a handler's consumers.
type State struct {
	Time time.Time `json:"time"`
	// Actions says whether retrying and skipping are allowed.
	Actions   bool       `json:"actions"`
	Consumers []Consumer `json:"consumers"`
}

// Consumer is a snapshot of one consumer.
type Consumer struct {
	ordered.ConsumerStats
	Busiest []ordered.BusyKey `json:"busiest"`
	// Stuck starts with the key that has waited longest.
	Stuck []StuckKey `json:"stuck"`
}

// StuckKey is a key that cannot go on.
type StuckKey struct {
	ordered.StuckKey
	// KeyBase64 and IDBase64 are set for a value that is not UTF-8, which a
	// JSON string cannot hold exactly.
	KeyBase64 []byte `json:"key_base64,omitempty"`
	IDBase64  []byte `json:"id_base64,omitempty"`
}

// NewStuckKey returns k in a form that survives JSON.
func NewStuckKey(k ordered.StuckKey) StuckKey {
	return StuckKey{k, unlessText(k.Key), unlessText(k.ID)}
}

// Exact undoes [NewStuckKey].
func (k StuckKey) Exact() ordered.StuckKey {
	k.Key, k.ID = exact(k.Key, k.KeyBase64), exact(k.ID, k.IDBase64)
	return k.StuckKey
}

func unlessText(s string) []byte {
	if utf8.ValidString(s) {
		return nil
	}
	return []byte(s)
}

func exact(text string, binary []byte) string {
	if binary != nil {
		return string(binary)
	}
	return text
}

// Action names what to retry or skip, with the values of a [Consumer] and one of
// its stuck keys. The answer is status 204, or 409 if the key is not stuck on that id.
type Action struct {
	Topic     string `json:"topic"`
	Group     string `json:"group"`
	Key       string `json:"key"`
	ID        string `json:"id,omitempty"`
	KeyBase64 []byte `json:"key_base64,omitempty"`
	IDBase64  []byte `json:"id_base64,omitempty"`
}

// Lag is the backlog of a consumer's group, or why it is unknown.
type Lag struct {
	Topic string `json:"topic"`
	Group string `json:"group"`
	// Messages has the uncommitted messages of each partition.
	Messages []int64 `json:"messages"`
	// AtLeast says that they omit what consumers hold.
	AtLeast bool   `json:"at_least"`
	Error   string `json:"error,omitempty"`
}

func readState(consumers []*ordered.Consumer, actions bool, maxStuck int) State {
	state := State{Actions: actions, Consumers: make([]Consumer, len(consumers))}
	for i, c := range consumers {
		keys := c.Stuck()
		stuck := make([]StuckKey, min(len(keys), maxStuck))
		for j := range stuck {
			stuck[j] = NewStuckKey(keys[j])
		}
		state.Consumers[i] = Consumer{c.Stats(), c.Busiest(busiestKeys), stuck}
	}
	state.Time = time.Now()
	return state
}

func readLags(ctx context.Context, consumers []*ordered.Consumer) []Lag {
	lags := make([]Lag, len(consumers))
	for i, c := range consumers {
		stats := c.Stats()
		lag := Lag{Topic: stats.Topic, Group: stats.Group, Messages: []int64{}}
		partitions, err := c.Lag(ctx)
		if err != nil {
			lag.Error = err.Error()
		}
		for _, p := range partitions {
			lag.Messages, lag.AtLeast = append(lag.Messages, p.Messages), lag.AtLeast || p.AtLeast
		}
		lags[i] = lag
	}
	return lags
}

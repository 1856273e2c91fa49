package ordered

import (
	"cmp"
	"slices"
	"strings"
	"time"
)

// ConsumerConfig tunes a [Consumer]. Only Group is required.
type ConsumerConfig struct {
	// Group names the consumers that share a topic's messages between them.
	Group string `yaml:"group"`
	// Tags, as in "paid || shipped", picks the messages to handle. The others
	// are settled unseen. Empty or "*" picks all.
	Tags string `yaml:"tags"`
	// Concurrency bounds the handler calls that run at once. It defaults to 64.
	Concurrency int `yaml:"concurrency"`
	// Order defaults to [OrderKey].
	Order Order `yaml:"order"`

	// Window and WindowBytes bound the messages that are fetched but not yet
	// settled. The defaults are 32,768 and 64 MiB. So that a full window starves
	// no partition, it may be exceeded by half, and by one message a partition.
	Window      int `yaml:"window"`
	WindowBytes int `yaml:"window_bytes"`

	// HandlerTimeout, if set, cancels the context of a call that takes longer.
	// The key's next call still waits until that one has returned.
	HandlerTimeout time.Duration `yaml:"handler_timeout"`
	// DrainTimeout is how long running calls keep a live context when the
	// consumer stops or hands a partition over. It defaults to 20 s.
	DrainTimeout time.Duration `yaml:"drain_timeout"`

	// MinBackoff is the pause after a message's first failure. It doubles up
	// to MaxBackoff. The defaults are 100 ms and 30 s.
	MinBackoff time.Duration `yaml:"min_backoff"`
	MaxBackoff time.Duration `yaml:"max_backoff"`
	// MaxAttempts, if set, sends a message to DeadLetter after that many
	// failures, and lets its key go on. By default it is retried forever.
	MaxAttempts int `yaml:"max_attempts"`
	// DeadLetter is a topic on the same broker, for what MaxAttempts gives up
	// and an operator skips. Its name defaults to the topic's with "-dead"
	// added, and its groups to Group. See [ParseDeadLetter].
	DeadLetter Topic `yaml:"dead_letter"`

	// Key, ID and Seq take those fields from elsewhere in a message, for
	// producers that do not set them. A message in which one cannot be found is
	// held for an operator.
	Key Source `yaml:"key"`
	ID  Source `yaml:"id"`
	Seq Source `yaml:"seq"`

	// Parking defaults to [ParkingAuto].
	Parking Parking `yaml:"parking"`
	// Sequenced applies a key's messages in the order of their Seq, however
	// they arrive. It needs a handler from package dedup, and parking.
	Sequenced bool `yaml:"sequenced"`
	// Also names more topics that a Sequenced consumer reads as if they were
	// its own, so that producers can move from one to another under traffic.
	Also []Feed `yaml:"-"`
}

// Feed is a topic on some broker.
type Feed struct {
	// Client defaults to the consumer's own.
	Client *Client
	Topic  Topic
}

// Order says which messages wait for each other.
type Order string

const (
	// OrderKey keeps the messages of each key in order.
	OrderKey Order = "key"
	// OrderPartition keeps those of each partition in order, whatever their
	// keys. With one partition, that is global order. Nothing is parked.
	OrderPartition Order = "partition"
)

// Parking says whether the backlog of a key that cannot go on moves from the
// window to the store of a handler from package dedup.
type Parking string

const (
	// ParkingAuto parks if the store is durable.
	ParkingAuto Parking = "auto"
	// ParkingOn parks in any store, although its copy is then the only one.
	ParkingOn Parking = "on"
	// ParkingOff parks nothing more. What is parked still drains.
	ParkingOff Parking = "off"
)

func (cfg ConsumerConfig) withDefaults() ConsumerConfig {
	cfg.Concurrency = cmp.Or(cfg.Concurrency, 64)
	cfg.Order = cmp.Or(Order(strings.ToLower(string(cfg.Order))), OrderKey)
	cfg.Window = cmp.Or(cfg.Window, 32<<10)
	cfg.WindowBytes = cmp.Or(cfg.WindowBytes, 64<<20)
	cfg.DrainTimeout = cmp.Or(cfg.DrainTimeout, 20*time.Second)
	cfg.MaxBackoff = cmp.Or(cfg.MaxBackoff, max(cfg.MinBackoff, 30*time.Second))
	cfg.MinBackoff = cmp.Or(cfg.MinBackoff, min(cfg.MaxBackoff, 100*time.Millisecond))
	cfg.Parking = cmp.Or(Parking(strings.ToLower(string(cfg.Parking))), ParkingAuto)
	return cfg
}

// Validate returns an error that names the first field that cannot work.
func (cfg ConsumerConfig) Validate() error {
	if err := cmp.Or(
		notNegative("ConsumerConfig.Concurrency", cfg.Concurrency),
		notNegative("ConsumerConfig.Window", cfg.Window),
		notNegative("ConsumerConfig.WindowBytes", cfg.WindowBytes),
		notNegative("ConsumerConfig.HandlerTimeout", cfg.HandlerTimeout),
		notNegative("ConsumerConfig.DrainTimeout", cfg.DrainTimeout),
		notNegative("ConsumerConfig.MinBackoff", cfg.MinBackoff),
		notNegative("ConsumerConfig.MaxBackoff", cfg.MaxBackoff),
		notNegative("ConsumerConfig.MaxAttempts", cfg.MaxAttempts),
		cfg.Key.validate("Key"), cfg.ID.validate("ID"), cfg.Seq.validate("Seq"),
	); err != nil {
		return err
	}
	cfg = cfg.withDefaults()
	switch {
	case cfg.Group == "":
		return invalid("ConsumerConfig.Group is empty")
	case cfg.Order != OrderKey && cfg.Order != OrderPartition:
		return invalid("ConsumerConfig.Order is %q, want %s or %s", cfg.Order, OrderKey, OrderPartition)
	case !slices.Contains([]Parking{ParkingAuto, ParkingOn, ParkingOff}, cfg.Parking):
		return invalid("ConsumerConfig.Parking is %q, want %s, %s or %s", cfg.Parking, ParkingAuto, ParkingOn, ParkingOff)
	case cfg.MinBackoff > cfg.MaxBackoff:
		return invalid("ConsumerConfig.MinBackoff (%v) is above MaxBackoff (%v)", cfg.MinBackoff, cfg.MaxBackoff)
	case cfg.Parking == ParkingOn && cfg.Order == OrderPartition:
		return invalid("ConsumerConfig.Parking cannot be on with Order %s", OrderPartition)
	case cfg.Sequenced && (cfg.Order == OrderPartition || cfg.Parking == ParkingOff):
		return invalid("ConsumerConfig.Sequenced needs Order %s and parking", OrderKey)
	case len(cfg.Also) > 0 && !cfg.Sequenced:
		return invalid("ConsumerConfig.Also needs Sequenced, since separate topics have no order between them")
	}
	_, err := parseTags(cfg.Tags)
	return err
}

func notNegative[T int | time.Duration](field string, value T) error {
	if value < 0 {
		return invalid("%s is negative (%v)", field, value)
	}
	return nil
}

// tagFilter lists the tags to handle. Nil means all.
type tagFilter []string

func parseTags(expr string) (tagFilter, error) {
	if expr = strings.TrimSpace(expr); expr == "" || expr == "*" {
		return nil, nil
	}
	tags := strings.Split(expr, "||")
	for i, tag := range tags {
		// What looks like another syntax would match nothing, and so drop all.
		if tags[i] = strings.TrimSpace(tag); tags[i] == "" || strings.ContainsAny(tag, "|*,") || strings.Contains(tag, "&&") {
			return nil, invalid(`ConsumerConfig.Tags is %q, want "*" or tags separated by ||, as in "paid || shipped"`, expr)
		}
	}
	return tags, nil
}

func (f tagFilter) rejects(tag string) bool { return f != nil && !slices.Contains(f, tag) }

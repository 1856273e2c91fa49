package ordered

import (
	"context"
	"errors"
	"fmt"
	"strconv"

	"github.com/orderedmq/orderedmq/backend"
	"github.com/orderedmq/orderedmq/internal/digest"
	"github.com/orderedmq/orderedmq/ordered/ledger"
)

// Message is what a producer sends: a Key, which is required, and optionally an
// ID, a Tag, a Seq, Headers, a Body and a Time. [backend.Message] describes each.
type Message = backend.Message

// Delivery is a message on its way to a handler, which must not modify it. Body
// shares a buffer with other messages: copy it to keep it for long.
type Delivery struct {
	Message
	Topic     string
	Partition int
	// Attempt counts the calls for this message from 1. It starts again in
	// another process, unless the key is parked.
	Attempt int

	scope     *ledger.Scope // nil in a Delivery that a test built
	flaw      error         // why it cannot be handled, such as a missing key
	sequenced bool          // Seq decides when it runs
	filtered  bool          // by its tag
	redriven  bool          // from the dead-letter topic
	ignored   bool          // it is settled without a turn
}

// IdempotencyKey returns 32 hexadecimal digits that identify the message within
// its group and topic: by its id, or under Sequenced by its number. They are the
// same on every redelivery and resend, so an outside service can recognise a
// repeat by them. The result is empty for a message with neither, which only
// another client can send, on RabbitMQ.
func (d *Delivery) IdempotencyKey() string {
	group, topic := "", d.Topic
	if d.scope != nil {
		group, topic = d.scope.Group, d.scope.Topic
	}
	switch {
	case d.sequenced:
		return digest.Of(group, topic, d.Key, "", strconv.FormatUint(d.Seq, 10)).String()
	case d.ID == "":
		return ""
	default:
		return digest.Of(group, topic, d.Key, d.ID).String()
	}
}

// Handler handles one message. Returning nil settles it. An error or a panic
// makes the consumer try it again, while only its key waits; [RetryAfter],
// [Permanent] and [Discard] choose otherwise.
type Handler interface {
	Handle(ctx context.Context, d *Delivery) error
}

// HandlerFunc makes a function a [Handler].
type HandlerFunc func(ctx context.Context, d *Delivery) error

// Handle calls f.
func (f HandlerFunc) Handle(ctx context.Context, d *Delivery) error { return f(ctx, d) }

// Batch returns a handler that gets up to size consecutive messages of one key,
// as many as are waiting. The slice is valid only during the call. After an
// error, the messages are tried one at a time, to find the one that fails.
func Batch(size int, f func(ctx context.Context, ds []*Delivery) error) Handler {
	return Bind(nil, size, func(ctx context.Context, _ ledger.Scope, ds []*Delivery) ([]ledger.Outcome, error) {
		return nil, f(ctx, ds)
	})
}

// Bind returns a handler whose progress is recorded in a ledger. It is what
// package dedup is built on.
//
// The engine calls apply with up to batch consecutive messages of one key.
// Apply returns an outcome for each, or none if all were applied, or an error if
// none is known to be settled.
//
// Pass the result to [Consumer.Consume] as it is. A wrapper would hide the
// ledger from the engine, so Consume fails if it meets one; wrap the function
// inside instead, or use [Hooks].
func Bind(l ledger.Ledger, batch int,
	apply func(ctx context.Context, s ledger.Scope, ds []*Delivery) ([]ledger.Outcome, error),
) Handler {
	return &binding{ledger: l, batch: max(batch, 1), apply: apply}
}

type binding struct {
	ledger ledger.Ledger // nil for a handler without a store
	batch  int
	apply  func(context.Context, ledger.Scope, []*Delivery) ([]ledger.Outcome, error)
}

// abortKey is the context key of the function that ends Consume with an error.
type abortKey struct{}

var errWrapped = fmt.Errorf("%w: a handler from package dedup or Batch was wrapped in another handler, "+
	"which hides it from the engine; pass it to Consume as it is, and wrap the function inside it", ErrConfig)

// Handle applies one message outside a consumer, as in a unit test.
func (b *binding) Handle(ctx context.Context, d *Delivery) error {
	if abort, consuming := ctx.Value(abortKey{}).(func(error)); consuming {
		abort(errWrapped)
		return errWrapped
	}
	if b.ledger != nil && d.ID == "" {
		return errors.New("ordered: the delivery has no ID to recognise a duplicate by")
	}
	outcomes, err := b.apply(ctx, ledger.Scope{Topic: d.Topic, Partition: d.Partition}, []*Delivery{d})
	if err == nil && len(outcomes) > 0 && outcomes[0].State == ledger.Partial {
		return Permanent(errPartial(outcomes[0]))
	}
	return err
}

func errPartial(o ledger.Outcome) error {
	return fmt.Errorf("only part of the effect was applied; repair the data, then skip the message: %s", o.Note)
}

// Ref returns the identity of d in a ledger.
func (d *Delivery) Ref() ledger.Ref {
	r := ledger.Ref{Key: d.Key, ID: d.ID}
	if d.sequenced {
		r.Seq = d.Seq
	}
	return r
}

// Package typed sends and handles message bodies as Go values, encoded in JSON.
package typed

import (
	"context"
	"encoding/json"
	"fmt"

	"github.com/orderedmq/orderedmq/ordered"
)

// Message returns a message with the given key whose body is v.
func Message[T any](key string, v T) (ordered.Message, error) {
	body, err := json.Marshal(v)
	if err != nil {
		return ordered.Message{}, fmt.Errorf("typed: encode the body: %w", err)
	}
	return ordered.Message{Key: key, Body: body}, nil
}

// Send sends the values in order under one key, or none if any cannot be encoded.
func Send[T any](ctx context.Context, p ordered.OrderedProducer, key string, values ...T) error {
	msgs := make([]ordered.Message, len(values))
	for i, v := range values {
		var err error
		if msgs[i], err = Message(key, v); err != nil {
			return fmt.Errorf("%w: %w", ordered.ErrNotSent, err)
		}
	}
	return p.Send(ctx, msgs...)
}

// Decode returns the body of d as a T. Its error is [ordered.Permanent], since
// a body that does not decode now never will.
func Decode[T any](d *ordered.Delivery) (T, error) {
	var v, zero T
	if err := json.Unmarshal(d.Body, &v); err != nil {
		return zero, ordered.Permanent(fmt.Errorf("decode the body as %T: %w", zero, err))
	}
	return v, nil
}

// Handler returns a handler that calls f with the result of [Decode].
func Handler[T any](f func(ctx context.Context, d *ordered.Delivery, v T) error) ordered.Handler {
	return ordered.HandlerFunc(func(ctx context.Context, d *ordered.Delivery) error {
		v, err := Decode[T](d)
		if err != nil {
			return err
		}
		return f(ctx, d, v)
	})
}

// Effect is [Handler] for the function that dedup.Once takes.
func Effect[Tx, T any](
	f func(ctx context.Context, tx Tx, d *ordered.Delivery, v T) error,
) func(context.Context, Tx, *ordered.Delivery) error {
	return func(ctx context.Context, tx Tx, d *ordered.Delivery) error {
		v, err := Decode[T](d)
		if err != nil {
			return err
		}
		return f(ctx, tx, d, v)
	}
}

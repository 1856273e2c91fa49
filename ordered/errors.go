package ordered

import (
	"errors"
	"fmt"
	"time"

	"github.com/orderedmq/orderedmq/backend"
)

// What became of a message that could not be sent. See [SendError].
var (
	// ErrNotSent means that the broker does not have the message.
	ErrNotSent = errors.New("ordered: not sent")
	// ErrUnknown means that the broker may have the message, or get it yet.
	ErrUnknown = errors.New("ordered: outcome unknown")
)

// Causes that a program may want to tell apart. All but the first two need a
// person, so they end [Consumer.Consume] and fail sends instead of being retried.
var (
	// ErrUnreachable means that no connection to the broker could be made.
	ErrUnreachable = backend.ErrUnreachable
	// ErrRefused means that the broker will not take a message.
	ErrRefused = backend.ErrRefused
	// ErrAuth means wrong credentials, missing rights or a rejected certificate.
	ErrAuth = backend.ErrAuth
	// ErrConfig means a setting that cannot work.
	ErrConfig = backend.ErrConfig
	// ErrPartitionCount means that the topic has another number of partitions.
	ErrPartitionCount = backend.ErrPartitionCount
	// ErrMessagesLost means that the broker dropped messages before the group
	// had handled them.
	ErrMessagesLost = backend.ErrMessagesLost
	// ErrTopicRecreated means that the topic was deleted while in use.
	ErrTopicRecreated = backend.ErrTopicRecreated
)

var (
	// ErrClosed means that the client or producer was closed.
	ErrClosed = errors.New("closed")
	// ErrDrainIncomplete means that a consumer stopped before it could record
	// all its progress, so some settled messages will be delivered again.
	ErrDrainIncomplete = errors.New("ordered: drain cut short")
	// ErrPostponed in a handler's error says that the message is not to blame,
	// as when a store is down. It is tried again soon, and the call does not
	// count as an attempt.
	ErrPostponed = errors.New("postponed")
)

// SendError reports the messages of a send that were not confirmed. It wraps
// [ErrUnknown] if any of them may be stored, and otherwise [ErrNotSent].
type SendError struct {
	// Messages are in their original order and have their ids, so sending them
	// again is safe: a consumer that uses package dedup recognises a repeat.
	Messages []Message

	unknown bool
	cause   error
}

func (e *SendError) Error() string {
	if len(e.Messages) == 1 {
		return fmt.Sprintf("%v: key %.100q: %v", e.outcome(), e.Messages[0].Key, e.cause)
	}
	return fmt.Sprintf("%v: %d messages: %v", e.outcome(), len(e.Messages), e.cause)
}

// Unwrap returns the outcome and its cause.
func (e *SendError) Unwrap() []error { return []error{e.outcome(), e.cause} }

func (e *SendError) outcome() error {
	if e.unknown {
		return ErrUnknown
	}
	return ErrNotSent
}

// RetryAfter makes a handler's error suspend the message's key for d instead of
// the usual backoff. It counts as an attempt.
func RetryAfter(d time.Duration, err error) error {
	return &verdict{action: retry, delay: d, err: err}
}

// Permanent says that retrying cannot help. The key is held until an operator
// retries or skips the message, or its partition gets another owner. With
// [ConsumerConfig.MaxAttempts], the message is dead-lettered at once instead.
func Permanent(err error) error { return &verdict{action: hold, err: err} }

// Discard gives the message up. The error is logged, and the key goes on.
func Discard(err error) error { return &verdict{action: discard, err: err} }

type action string

const (
	retry   action = "retry later"
	hold    action = "permanent"
	discard action = "discard"
)

// verdict is a handler's error with an instruction for the engine.
type verdict struct {
	action action
	delay  time.Duration
	err    error
}

func (v *verdict) Error() string {
	if v.err == nil {
		return string(v.action)
	}
	return fmt.Sprintf("%s: %v", v.action, v.err)
}

func (v *verdict) Unwrap() error { return v.err }

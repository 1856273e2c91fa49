package rabbitmq

import (
	"errors"
	"fmt"
	"strings"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/orderedmq/orderedmq/backend"
)

var errClosed = errors.New("rabbitmq: the client is closed")

// replied reports whether err is the broker's reply with the given code, and
// with the given words in its reason. AMQP has one code for several causes.
func replied(err error, code int, words string) bool {
	reply, ok := errors.AsType[*amqp.Error](err)
	return ok && reply.Server && reply.Code == code && strings.Contains(reply.Reason, words)
}

// missing reports whether err says that a queue or exchange does not exist. A
// queue whose node is down gets the same code.
func missing(err error) bool {
	return replied(err, amqp.NotFound, "- no queue ") || replied(err, amqp.NotFound, "- no exchange ")
}

// explain classifies the replies that mean the same whatever was asked.
func explain(err error) error {
	switch {
	case backend.Fatal(err):
		return err
	case replied(err, amqp.AccessRefused, ""):
		return fmt.Errorf("%w: %w; grant the user that right, or set Existing to use a topic without creating anything",
			backend.ErrAuth, err)
	default:
		return err
	}
}

func topicGone(topic string, cause error) error {
	return fmt.Errorf("%w: topic %q: %w; what it held is gone, so check who deleted it, then restart to use the new one",
		backend.ErrTopicRecreated, topic, cause)
}

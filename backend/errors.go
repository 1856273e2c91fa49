package backend

import "errors"

// Drivers classify an error by wrapping one or more of these, and add what
// happened and what to do about it. No error or log line holds a credential.
var (
	// ErrNotSent means that the broker certainly did not store a message.
	ErrNotSent = errors.New("not sent")
	// ErrRefused means that the broker did not store a message and never will.
	ErrRefused = errors.New("refused by the broker")
	// ErrUnreachable means that no connection to the broker could be made.
	ErrUnreachable = errors.New("broker unreachable")

	// ErrAuth means wrong credentials, missing rights or a rejected certificate.
	ErrAuth = errors.New("access denied")
	// ErrConfig means that the settings cannot work with this broker, as for a
	// name that it forbids or an Existing topic that is missing.
	ErrConfig = errors.New("invalid configuration")
	// ErrPartitionCount means that the topic has another number of partitions.
	ErrPartitionCount = errors.New("wrong partition count")
	// ErrMessagesLost means that the broker dropped messages before the group
	// committed them.
	ErrMessagesLost = errors.New("messages lost")
	// ErrTopicRecreated means that the topic was deleted, and perhaps created
	// again, while in use.
	ErrTopicRecreated = errors.New("topic deleted or recreated")
)

// Fatal reports whether err needs a person: trying again cannot heal it.
func Fatal(err error) bool {
	return errors.Is(err, ErrAuth) || errors.Is(err, ErrConfig) || errors.Is(err, ErrPartitionCount) ||
		errors.Is(err, ErrMessagesLost) || errors.Is(err, ErrTopicRecreated)
}

package ordered

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"strconv"
	"strings"

	"github.com/orderedmq/orderedmq/backend"
	"github.com/orderedmq/orderedmq/internal/digest"
)

// The headers that make a message a dead letter.
const (
	deadHeaderPrefix    = backend.HeaderPrefix + "dead-"
	deadErrorHeader     = deadHeaderPrefix + "error"
	deadAttemptsHeader  = deadHeaderPrefix + "attempts"
	deadGroupHeader     = deadHeaderPrefix + "group"
	deadTopicHeader     = deadHeaderPrefix + "topic"
	deadPartitionHeader = deadHeaderPrefix + "partition"

	// deadLetterRoom is what every message leaves spare for those headers.
	deadLetterRoom = 2048
)

// DeadLetter is a message that a consumer gave up.
type DeadLetter struct {
	// Message is the original.
	Message
	// Error is the start of the last attempt's error.
	Error    string
	Attempts int
	// Group gave it up, having read it from Partition of Topic.
	Group, Topic string
	Partition    int
}

// ParseDeadLetter reads a message from a dead-letter topic. It may be there
// twice, with the same id.
func ParseDeadLetter(m Message) (DeadLetter, error) {
	h := m.Headers
	attempts, attemptsErr := strconv.Atoi(h[deadAttemptsHeader])
	partition, partitionErr := strconv.Atoi(h[deadPartitionHeader])
	if attemptsErr != nil || partitionErr != nil || h[deadGroupHeader] == "" || h[deadTopicHeader] == "" {
		return DeadLetter{}, fmt.Errorf("ordered: message %.100q is no dead letter: it lacks valid %s* headers",
			m.ID, deadHeaderPrefix)
	}
	m.Headers = maps.Clone(h)
	maps.DeleteFunc(m.Headers, func(name, _ string) bool { return strings.HasPrefix(name, deadHeaderPrefix) })
	if len(m.Headers) == 0 {
		m.Headers = nil
	}
	return DeadLetter{
		Message: m, Error: h[deadErrorHeader], Attempts: attempts,
		Group: h[deadGroupHeader], Topic: h[deadTopicHeader], Partition: partition,
	}, nil
}

func (l DeadLetter) encode() Message {
	m := l.Message
	m.Headers = map[string]string{}
	maps.Copy(m.Headers, l.Headers)
	maps.Copy(m.Headers, map[string]string{
		deadErrorHeader: l.Error, deadAttemptsHeader: strconv.Itoa(l.Attempts),
		deadGroupHeader: l.Group, deadTopicHeader: l.Topic, deadPartitionHeader: strconv.Itoa(l.Partition),
	})
	return m
}

// Redrive returns the message to send to l.Topic for another try. It has a new
// id, the same for every redrive of l, that only l.Group handles: the other
// groups had the original. It runs where it arrives, outside any sequence.
func (l DeadLetter) Redrive() Message {
	m := l.Message
	m.ID = redrivePrefix(l.Topic) + shortDigest(l.Group) + digest.Of(l.Topic, l.Key, l.ID).String()
	return m
}

// redrivePrefix starts the ids of the messages that are redriven to a topic. On
// any other topic, to which a handler may forward them, they are ordinary.
func redrivePrefix(topic string) string {
	return backend.HeaderPrefix + "redrive-" + shortDigest(topic)
}

func shortDigest(name string) string { return digest.Of(name).String()[:16] + "-" }

func (c *Consumer) declareDeadLetter(ctx context.Context) error {
	t := c.cfg.DeadLetter
	if t.Name = cmp.Or(t.Name, c.topic.Name+"-dead"); t.Name == c.topic.Name {
		return invalid("ConsumerConfig.DeadLetter is the topic that is being consumed")
	}
	if len(t.Groups) == 0 {
		t.Groups = []string{c.cfg.Group}
	}
	if err := t.Validate(); err != nil {
		return err
	}
	c.deadLetter = t
	_, err := c.client.declare(ctx, t)
	return err
}

// openDeadLetters returns nil if the session stops first.
func (s *session) openDeadLetters() (p *Producer) {
	s.persist(s.ctx, "opening the dead-letter topic", func() (err error) {
		p, err = s.client.newProducer(s.ctx, s.deadLetter, ProducerConfig{})
		return err
	})
	return p
}

// publishDead passes on a message that was buried with a note.
func (c *claim) publishDead(w *worker, d *Delivery, n note) error {
	if c.dead == nil && !n.Skipped {
		return Permanent(errors.New("the message was given up for a dead-letter topic, and this consumer has none"))
	}
	if c.dead != nil {
		letter := DeadLetter{
			Message: d.Message, Error: n.Error, Attempts: n.Attempts,
			Group: c.cfg.Group, Topic: d.Topic, Partition: d.Partition,
		}
		letter.Key = cmp.Or(letter.Key, c.share.keyless)
		call := c.dead.newCall([]Message{letter.encode()}, false)
		if err := c.dead.submit(c.calls, call, func(m *Message) error { return c.dead.writer.Check(m, 0) }); err != nil {
			if !n.Skipped || c.calls.Err() != nil {
				return Permanent(fmt.Errorf("sending it to the dead-letter topic: %w", err))
			}
			// A skip is the way out for a message that no topic will take.
			c.log.Error("skipped message did not reach the dead-letter topic", "key", d.Key, "id", d.ID, "error", err)
		}
	}
	what, count := "message sent to the dead-letter topic", &w.counts.DeadLettered
	if n.Skipped {
		what, count = "message skipped by an operator", &w.counts.Skipped
	}
	*count++
	c.log.Warn(what, "key", d.Key, "id", d.ID, "partition", d.Partition, "attempt", n.Attempts, "error", n.Error)
	return nil
}

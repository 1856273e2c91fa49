package ordered

import (
	"bytes"
	"cmp"
	"crypto/rand"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/orderedmq/orderedmq/backend"
)

// idSource makes message ids: 80 random bits for the producer and a 48-bit
// counter, in hexadecimal. That needs no randomness or lock for each message.
type idSource struct {
	random  [10]byte
	counter atomic.Uint64
}

func (s *idSource) seed() { _, _ = rand.Read(s.random[:]) }

func (s *idSource) next() string {
	var raw [16]byte
	binary.BigEndian.PutUint64(raw[8:], s.counter.Add(1))
	copy(raw[:], s.random[:])
	var text [32]byte
	hex.Encode(text[:], raw[:])
	return string(text[:])
}

// maxSpareBody bounds the room for a body that a recycled call keeps.
const maxSpareBody = 4 << 10

// recycle keeps a call that succeeded for the next one. Collecting it as garbage
// would take much of a sender's time.
func (p *Producer) recycle(c *sendCall) {
	*c = sendCall{wake: c.wake, body: c.body}
	p.spare.Put(c)
}

// newCall copies messages, since they may outlive the call, and completes them.
func (p *Producer) newCall(msgs []Message, async bool) *sendCall {
	call, _ := p.spare.Get().(*sendCall)
	if call == nil {
		call = new(sendCall)
	}
	if call.async, call.msgs = async, call.single[:]; len(msgs) > 1 {
		call.msgs = make([]outgoing, len(msgs))
	}
	now := time.Now()
	for i := range msgs {
		m := &call.msgs[i].msg
		*m = msgs[i]
		m.Headers = maps.Clone(m.Headers)
		if len(msgs) == 1 && len(m.Body) > 0 && len(m.Body) <= maxSpareBody {
			call.body = append(call.body[:0], m.Body...)
			m.Body = call.body
		} else {
			m.Body = bytes.Clone(m.Body)
		}
		if m.ID == "" {
			m.ID = p.ids.next()
		}
		if m.Time.IsZero() {
			m.Time = now
		}
		m.Time = time.UnixMilli(m.Time.UnixMilli())
	}
	return call
}

// place checks a call's messages and picks their partitions.
func (p *Producer) place(call *sendCall, check func(*Message) error) error {
	for i := range call.msgs {
		m := &call.msgs[i]
		err := check(&m.msg)
		if err == nil {
			m.partition, err = p.partition(m.msg.Key, p.topic.Partitions)
		}
		if err != nil {
			if len(call.msgs) > 1 {
				return fmt.Errorf("message %d, key %.100q: %w", i+1, m.msg.Key, err)
			}
			return err
		}
		m.size = m.msg.Size()
	}
	return nil
}

// checkOwn checks an application's message, which must have room to become a
// dead letter unless it is a copy of one.
func (p *Producer) checkOwn(m *Message) error {
	if m.Key == "" {
		return errors.New("the key is empty; set Message.Key to what must stay in order, such as an order's id")
	}
	spare := deadLetterRoom
	for name := range m.Headers {
		switch {
		case strings.HasPrefix(name, deadHeaderPrefix):
			spare = 0
		case strings.HasPrefix(name, backend.HeaderPrefix):
			return fmt.Errorf("header %.100q: names starting with %q are reserved", name, backend.HeaderPrefix)
		}
	}
	return p.writer.Check(m, spare)
}

// rejected reports that none of the call's messages was accepted.
func (c *sendCall) rejected(cause error) error {
	e := &SendError{cause: cause, Messages: make([]Message, len(c.msgs))}
	for i := range c.msgs {
		e.Messages[i] = c.msgs[i].msg
	}
	return e
}

// outcome reports the messages that failed while the caller waited, or that it
// stopped waiting for because of interrupted.
func (c *sendCall) outcome(interrupted error) error {
	var f failures
	for i := range c.msgs {
		if m := &c.msgs[i]; !m.unattended && (m.stage != done || m.err != nil) {
			f.add(m, cmp.Or(m.err, interrupted))
		}
	}
	if len(f.msgs) == 0 {
		return nil
	}
	return f.sendError()
}

// failures collects the makings of a SendError.
type failures struct {
	msgs    []*outgoing
	bytes   int
	unknown bool
	cause   error // of the first
}

func (f *failures) add(m *outgoing, cause error) {
	f.msgs = append(f.msgs, m)
	f.bytes += m.size
	f.unknown = f.unknown || m.unknown
	f.cause = cmp.Or(f.cause, cause)
}

func (f *failures) sendError() *SendError {
	slices.SortFunc(f.msgs, func(a, b *outgoing) int { return cmp.Compare(a.serial, b.serial) })
	e := &SendError{unknown: f.unknown, cause: f.cause, Messages: make([]Message, len(f.msgs))}
	for i, m := range f.msgs {
		// An unknown message may still be on its way, so the caller gets a copy.
		e.Messages[i] = m.msg
		e.Messages[i].Body, e.Messages[i].Headers = bytes.Clone(m.msg.Body), maps.Clone(m.msg.Headers)
	}
	return e
}

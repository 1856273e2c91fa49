package backend

import "time"

// HeaderPrefix starts the names of the headers in which a driver carries the
// fields that its broker has no place for. A driver hides the ones that it
// writes from Message.Headers, and treats the others like any header.
const HeaderPrefix = "ordmq-"

// Message is what a producer sends and a handler receives.
type Message struct {
	// Key names the entity whose messages stay in order. It is required.
	Key string
	// ID tells a resend from a new message. A producer fills in an empty one.
	ID string
	// Tag is the kind of message, for a consumer's filter.
	Tag string
	// Seq is the application's own number within the key, from 1; 0 is none.
	Seq uint64
	// Headers are the sender's own. Names starting with "ordmq-" are reserved.
	Headers map[string]string
	// Body is the payload.
	Body []byte
	// Time is when the event happened, to the millisecond. A producer fills
	// in a zero one.
	Time time.Time
}

// Size returns the bytes of content in m, which is what buffers are bounded by.
func (m *Message) Size() int {
	n := len(m.Key) + len(m.ID) + len(m.Tag) + len(m.Body)
	if len(m.Headers) > 0 { // Starting a range costs more than this test.
		for name, value := range m.Headers {
			n += len(name) + len(value)
		}
	}
	return n
}

package rabbitmq

import (
	"encoding/json"
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/orderedmq/orderedmq/backend"
)

const (
	headerKey  = backend.HeaderPrefix + "key"
	headerSeq  = backend.HeaderPrefix + "seq"
	headerTime = backend.HeaderPrefix + "time" // the native timestamp has whole seconds
	headerID   = backend.HeaderPrefix + "id"   // if too long for message-id
	headerTag  = backend.HeaderPrefix + "tag"  // if too long for type
	// escapedHeader goes before a name that means something to the broker.
	escapedHeader = backend.HeaderPrefix + "header-"

	headerDeliveryCount = "x-delivery-count"

	// maxHeaders is well below the 8192 at which the client, when reading, ends
	// its connection.
	maxHeaders = 4096
	// headerOverhead is what a header takes besides its name and value.
	headerOverhead = 6
	// frameReserve is kept free in the one frame that all properties share: for
	// ours, and for what the broker adds when it delivers.
	frameReserve = 2048
)

// addedByBroker reports whether quorum queues set that header on redelivery.
func addedByBroker(name string) bool {
	return name == headerDeliveryCount || name == "x-acquired-count"
}

// wireName returns the name under which a sender's header travels.
func wireName(name string) string {
	if name == "CC" || name == "BCC" || name == "x-death" || addedByBroker(name) {
		return escapedHeader + name
	}
	return name
}

// checkProperties returns why m's properties and spare more bytes would not
// fit a frame. The broker would end the connection over that.
func checkProperties(m *backend.Message, spare, frameSize int) error {
	if len(m.Headers) > maxHeaders {
		return fmt.Errorf("it has %d headers, and the limit on RabbitMQ is %d", len(m.Headers), maxHeaders)
	}
	size := len(m.Key) + len(m.ID) + len(m.Tag)
	for name, value := range m.Headers {
		if len(name) > maxShortString {
			return fmt.Errorf("a header's name has %d bytes, and RabbitMQ's limit is %d", len(name), maxShortString)
		}
		size += len(name) + len(value) + headerOverhead
	}
	if limit := frameSize - frameReserve - spare; size > limit {
		return fmt.Errorf("its key, id, tag and headers take %d bytes, and RabbitMQ's frames leave room for %d", size, limit)
	}
	return nil
}

// encode returns m as an AMQP message, whose headers it writes into table.
func encode(m *backend.Message, table amqp.Table) amqp.Publishing {
	clear(table)
	p := amqp.Publishing{DeliveryMode: amqp.Persistent, Headers: table, MessageId: m.ID, Type: m.Tag, Body: m.Body}
	for name, value := range m.Headers {
		table[wireName(name)] = value
	}
	table[headerKey] = m.Key
	if len(m.ID) > maxShortString {
		p.MessageId, table[headerID] = "", m.ID
	}
	if len(m.Tag) > maxShortString {
		p.Type, table[headerTag] = "", m.Tag
	}
	if m.Seq != 0 {
		table[headerSeq] = strconv.FormatUint(m.Seq, 10) // AMQP has no unsigned 64-bit number.
	}
	if !m.Time.IsZero() {
		table[headerTime] = m.Time.UnixMilli()
		if seconds := m.Time.Unix(); seconds > 0 && seconds <= math.MaxUint32 {
			p.Timestamp = m.Time
		}
	}
	return p
}

// decode returns the message in a delivery from any client.
func decode(d *amqp.Delivery) backend.Message {
	m := backend.Message{ID: d.MessageId, Tag: d.Type, Body: d.Body, Time: d.Timestamp}
	for name, value := range d.Headers {
		if addedByBroker(name) || setField(&m, name, value) {
			continue
		}
		if own := strings.TrimPrefix(name, escapedHeader); wireName(own) == name {
			name = own
		}
		if m.Headers == nil {
			m.Headers = make(map[string]string, len(d.Headers))
		}
		m.Headers[name] = text(value)
	}
	return m
}

// setField reports whether the header is a well-formed field, and stores it in m.
func setField(m *backend.Message, name string, value any) bool {
	switch name {
	case headerKey:
		m.Key = text(value)
	case headerID:
		m.ID = text(value)
	case headerTag:
		m.Tag = text(value)
	case headerSeq:
		seq, err := strconv.ParseUint(text(value), 10, 64)
		if err != nil {
			return false
		}
		m.Seq = seq
	case headerTime:
		millis, ok := integer(value)
		if !ok {
			return false
		}
		m.Time = time.UnixMilli(millis)
	default:
		return false
	}
	return true
}

// integer returns a header's value as a number, of whichever width it was sent.
func integer(value any) (int64, bool) {
	if n, ok := value.(int64); ok {
		return n, true
	}
	n, err := strconv.ParseInt(text(value), 10, 64)
	return n, err == nil
}

// text returns a header's value, which may be of any AMQP type, as a string.
func text(value any) string {
	switch v := value.(type) {
	case nil:
		return ""
	case string:
		return v
	case []byte:
		return string(v)
	case time.Time:
		return v.UTC().Format(time.RFC3339)
	case amqp.Decimal:
		return strconv.FormatFloat(float64(v.Value)/math.Pow10(int(v.Scale)), 'f', int(v.Scale), 64)
	}
	if encoded, err := json.Marshal(value); err == nil {
		return string(encoded)
	}
	return fmt.Sprint(value) // JSON has no NaN.
}

package rocketmq

import (
	"encoding/base64"
	"strconv"
	"strings"
	"time"

	"github.com/orderedmq/orderedmq/backend"
)

// A message's properties are one string, cut by two bytes that have no escape.
const (
	endOfName  = '\x01'
	endOfValue = '\x02'
)

const (
	nativeKey = "KEYS"
	nativeID  = "UNIQ_KEY"
	nativeTag = "TAGS"
	// Producers that order by a key of their own put it here.
	javaShardingKey = "__SHARDINGKEY"
	goShardingKey   = "SHARDING_KEY"

	propertySeq  = backend.HeaderPrefix + "seq"
	propertyTime = backend.HeaderPrefix + "time"

	// What a native property cannot carry is escaped into one of these.
	escapedKey    = backend.HeaderPrefix + "key"
	escapedID     = backend.HeaderPrefix + "id"
	escapedTag    = backend.HeaderPrefix + "tag"
	escapedHeader = backend.HeaderPrefix + "header-" // followed by the name in base64
	// escapeVersion starts an escaped value, which also keeps it from being empty.
	escapeVersion = "1:"
)

var escaping = base64.RawURLEncoding

// reserved reports whether RocketMQ or this driver gives a property a meaning.
func reserved(name string) bool {
	switch name {
	case nativeKey, nativeID, nativeTag, goShardingKey, propertySeq, propertyTime, escapedKey, escapedID, escapedTag,
		"1ST_POP_TIME", "ARRIVE_TIME", "BORN_TIMESTAMP", "BUYER_ID", "CHECK_IMMUNITY_TIME_IN_SECONDS", "CLUSTER",
		"CONSUME_START_TIME", "CORRECTION_FLAG", "CORRELATION_ID", "DELAY", "DLQ_ORIGIN_MESSAGE_ID", "DLQ_ORIGIN_TOPIC",
		"DUP_INFO", "EXTEND_UNIQ_INFO", "INSTANCE_ID", "MAX_OFFSET", "MAX_RECONSUME_TIMES", "MIN_OFFSET", "MQ2_FLAG",
		"MSG_REGION", "MSG_TYPE", "ORIGIN_GROUP", "ORIGIN_MESSAGE_ID", "PGROUP", "POP_CK", "POP_CK_OFFSET",
		"PROPERTY_FORWARD_QUEUE_ID", "PUSH_REPLY_TIME", "REAL_QID", "REAL_TOPIC", "RECONSUME_TIME", "REDIRECT",
		"REPLY_TO_CLIENT", "RETRY_TOPIC", "TRACE_CONTEXT", "TRACE_ON", "TRANSACTION_CHECK_TIMES", "TRANSFER_FLAG",
		"TRANS_OFFSET", "TRAN_MSG", "TRAN_PREPARED_QUEUE_OFFSET", "TTL", "WAIT":
		return true
	}
	for _, prefix := range [...]string{"__", "_SYS_", "INNER_", "TIMER_", escapedHeader} {
		if strings.HasPrefix(name, prefix) {
			return true
		}
	}
	return false
}

// plain reports whether s survives as a property's name or value.
func plain(s string) bool {
	return s != "" && strings.IndexByte(s, endOfName) < 0 && strings.IndexByte(s, endOfValue) < 0
}

// appendProperties appends everything of m but its body.
func appendProperties(b []byte, m *backend.Message) []byte {
	b = appendField(b, nativeKey, escapedKey, m.Key)
	b = appendField(b, nativeID, escapedID, m.ID)
	b = appendField(b, nativeTag, escapedTag, m.Tag)
	// The native time is that of the request, and the same for a whole batch.
	b = append(strconv.AppendInt(append(b, propertyTime+string(endOfName)...), m.Time.UnixMilli(), 10), endOfValue)
	if m.Seq != 0 {
		b = append(strconv.AppendUint(append(b, propertySeq+string(endOfName)...), m.Seq, 10), endOfValue)
	}
	for name, value := range m.Headers {
		if plain(name) && plain(value) && !reserved(name) {
			b = appendPlain(append(b, name...), value)
		} else {
			b = appendEscaped(escaping.AppendEncode(append(b, escapedHeader...), []byte(name)), value)
		}
	}
	return b
}

func appendField(b []byte, native, escaped, value string) []byte {
	switch {
	case value == "":
		return b
	case plain(value):
		return appendPlain(append(b, native...), value)
	}
	return appendEscaped(append(b, escaped...), value)
}

func appendPlain(b []byte, value string) []byte {
	return append(append(append(b, endOfName), value...), endOfValue)
}

func appendEscaped(b []byte, value string) []byte {
	return append(escaping.AppendEncode(append(b, string(endOfName)+escapeVersion...), []byte(value)), endOfValue)
}

// setProperties stores the properties in m, whose strings then share text.
func setProperties(m *backend.Message, text string) {
	for text != "" {
		var property string
		property, text, _ = strings.Cut(text, string(endOfValue))
		if name, value, ok := strings.Cut(property, string(endOfName)); ok {
			setProperty(m, name, value)
		}
	}
}

// setProperty stores one property in m. One of the driver's own that it cannot
// read stays visible as a header.
func setProperty(m *backend.Message, name, value string) {
	switch name {
	case nativeKey:
		if m.Key == "" {
			m.Key = value
		}
	case javaShardingKey, goShardingKey:
		m.Key = value
	case nativeID:
		if m.ID == "" { // Older brokers append a batch's id to each of its messages.
			m.ID = value
		}
	case nativeTag:
		m.Tag = value
	default:
		if strings.HasPrefix(name, backend.HeaderPrefix) {
			if !setOwnProperty(m, name, value) {
				setHeader(m, name, value)
			}
		} else if !reserved(name) {
			setHeader(m, name, value)
		}
	}
}

// setOwnProperty reports whether the property was one that appendProperties writes.
func setOwnProperty(m *backend.Message, name, value string) bool {
	switch name {
	case propertyTime:
		ms, err := strconv.ParseInt(value, 10, 64)
		if err == nil {
			m.Time = time.UnixMilli(ms)
		}
		return err == nil
	case propertySeq:
		seq, err := strconv.ParseUint(value, 10, 64)
		if err == nil {
			m.Seq = seq
		}
		return err == nil
	}
	value, ok := unescape(value, escapeVersion)
	switch {
	case !ok:
	case name == escapedKey:
		m.Key = value
	case name == escapedID:
		m.ID = value
	case name == escapedTag:
		m.Tag = value
	default:
		if name, ok = unescape(name, escapedHeader); ok {
			setHeader(m, name, value)
		}
	}
	return ok
}

func unescape(s, prefix string) (string, bool) {
	s, ok := strings.CutPrefix(s, prefix)
	if !ok {
		return "", false
	}
	b, err := escaping.DecodeString(s)
	return string(b), err == nil
}

func setHeader(m *backend.Message, name, value string) {
	if m.Headers == nil {
		m.Headers = map[string]string{}
	}
	m.Headers[name] = value
}

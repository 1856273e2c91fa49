package rabbitmq_test

import (
	"bytes"
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/orderedmq/orderedmq/backend"
)

func awkwardMessages() []backend.Message {
	var everyByte []byte
	for b := range 256 {
		everyByte = append(everyByte, byte(b))
	}
	binary := string(everyByte)
	ms := []backend.Message{
		{ID: binary[1:], Tag: binary[1:], Headers: map[string]string{binary[1:]: binary, "": "", "x-\xff": "\xff"}},
		{ID: binary, Tag: binary, Seq: math.MaxUint64, Body: bytes.Repeat(everyByte, 2000)},
		{Time: time.UnixMilli(1_700_000_000_123)},
		{Time: time.UnixMilli(-1)},
		{Time: time.UnixMilli(0)},
		{Time: time.UnixMilli(1 << 50)},
	}
	for _, name := range []string{
		"CC", "BCC", "cc", "x-delivery-count", "x-acquired-count", "x-death", "x-first-death-queue", "x-last-death-reason",
		"x-stream-offset", "x-stream-filter-value", "x-routing-key", "x-exchange", "x-cc", "x-delay", "timestamp_in_ms",
		"x-opt-rabbitmq-received-time", "x-amqp-1.0-properties", "x-amqp-1.0-app-properties", "ordmq-dead-error",
	} {
		ms = append(ms, backend.Message{Headers: map[string]string{name: "7"}})
	}
	for i := range ms {
		ms[i].Key = fmt.Sprint(i, binary)
		ms[i].Body = append(ms[i].Body, 0)
	}
	return ms
}

func TestAnyContentArrivesIntactAlsoWhenRedelivered(t *testing.T) {
	eachQueueType(t, testAnyContent)
}

func testAnyContent(t *testing.T, url string) {
	d, packer := connect(t, url), connect(t, with(url, "pack=true"))
	topic := newTopic(t, d, 1)
	w := newWriter(t, d, topic)

	// The largest headers that pass must leave room for what redelivery adds.
	padding := strings.Repeat("h", 128<<10)
	largest := backend.Message{Key: "largest", Seq: math.MaxUint64, Time: time.UnixMilli(1), Body: []byte{0}}
	for largest.Headers == nil || w.Check(&largest, 0) != nil {
		padding = padding[1:]
		largest.Headers = map[string]string{"CC": padding}
	}
	sent := append(awkwardMessages(), largest)
	for i := range sent {
		require.NoError(t, w.Check(&sent[i], 0))
	}
	store(t, w, 0, sent)
	store(t, newWriter(t, packer, topic), 0, sent)
	for range 2 {
		m := join(t, d, topic)
		for i, got := range m.claim(t).fetch(t, 2*len(sent)) {
			require.Equal(t, sent[i%len(sent)], got)
		}
		m.leave()
	}
}

func TestWhatWouldEndTheConnectionIsRefused(t *testing.T) {
	t.Parallel()
	d := connect(t, with(shared(t), "queue=classic"))
	w := newWriter(t, d, newTopic(t, d, 1))
	many := map[string]string{}
	for i := range 9000 {
		many[fmt.Sprint(i)] = ""
	}
	for words, m := range map[string]backend.Message{
		"too large":    {Body: make([]byte, 16<<20+1)},
		"name has 256": {Headers: map[string]string{strings.Repeat("n", 256): ""}},
		"9000 headers": {Headers: many},
		"frames":       {Key: strings.Repeat("k", 128<<10)},
	} {
		assert.ErrorContains(t, w.Check(&m, 0), words)
	}
	roomy := backend.Message{Key: strings.Repeat("k", 120<<10)}
	require.NoError(t, w.Check(&roomy, 0))
	require.Error(t, w.Check(&roomy, 8<<10))
}

func TestOnlyTheMessageOverTheBrokersLimitIsRefused(t *testing.T) {
	t.Parallel()
	d := connect(t, with(shared(t), "queue=classic", "max_message_size=20000000"))
	w := newWriter(t, d, newTopic(t, d, 1))
	ms := numbered(0, 5)
	ms[2].Body = make([]byte, 16<<20+1)
	require.NoError(t, w.Check(&ms[2], 0))
	for i, err := range attempt(bounded(t), w, 0, ms) {
		if i == 2 {
			require.ErrorIs(t, err, backend.ErrRefused)
		} else {
			require.NotErrorIs(t, err, backend.ErrRefused)
			require.False(t, backend.Fatal(err))
		}
	}
	require.ErrorContains(t, w.Check(&ms[2], 0), "16777216")
	store(t, w, 0, ms[3:])
}

func TestPlainClientsReadAndWriteOurTopics(t *testing.T) {
	t.Parallel()
	url := with(shared(t), "queue=classic")
	d, ch := connect(t, url), plain(t, url)
	topic := newTopic(t, d, 1)
	ours := backend.Message{
		Key: "order-1", ID: "id-1", Tag: "paid", Seq: 3, Headers: map[string]string{"trace": "abc"},
		Body: []byte("{}"), Time: time.UnixMilli(1_700_000_000_123),
	}
	store(t, newWriter(t, d, topic), 0, []backend.Message{ours})
	got, ok, err := ch.Get(topic.Name+".billing.0", true)
	require.NoError(t, err)
	require.True(t, ok)
	assert.Equal(t, []any{"id-1", "paid", "{}", amqp.Persistent, int64(1_700_000_000)},
		[]any{got.MessageId, got.Type, string(got.Body), got.DeliveryMode, got.Timestamp.Unix()})
	assert.Equal(t, amqp.Table{"ordmq-key": "order-1", "ordmq-seq": "3", "ordmq-time": int64(1_700_000_000_123), "trace": "abc"}, got.Headers)

	publish(t, ch, topic.Name, "0-of-1", amqp.Publishing{Body: []byte("bare")})
	publish(t, ch, topic.Name, "0-of-1", amqp.Publishing{
		MessageId: "id-2", Type: "shipped", Timestamp: time.Unix(99, 0), Body: []byte("full"),
		Headers: amqp.Table{
			"ordmq-key": int32(1001), "ordmq-seq": int16(4), "ordmq-time": "soon", "bytes": []byte("raw"), "flag": true, "none": nil,
			"price": amqp.Decimal{Scale: 2, Value: 1250}, "when": time.Unix(0, 0), "list": []any{int8(1), amqp.Table{"a": 1.5}},
		},
	})
	assert.Equal(t, []backend.Message{
		{Body: []byte("bare")},
		{Key: "1001", ID: "id-2", Tag: "shipped", Seq: 4, Time: time.Unix(99, 0), Body: []byte("full"), Headers: map[string]string{
			"ordmq-time": "soon", "bytes": "raw", "flag": "true", "none": "",
			"price": "12.50", "when": "1970-01-01T00:00:00Z", "list": `[1,{"a":1.5}]`,
		}},
	}, join(t, d, topic).claim(t).fetch(t, 2))
}

func TestPackIsAcknowledgedOnlyWhenAllOfItIsSettled(t *testing.T) {
	eachQueueType(t, func(t *testing.T, url string) {
		d := connect(t, with(url, "pack=true"))
		topic := newTopic(t, d, 1)
		w := newWriter(t, d, topic)
		for _, pack := range [][]backend.Message{numbered(0, 4), numbered(4, 8), numbered(8, 9), numbered(9, 12)} {
			store(t, w, 0, pack)
		}

		reader := connect(t, url)
		m := join(t, reader, topic)
		c := m.claim(t)
		var ends []int64
		for _, r := range c.records(t, 10) {
			ends = append(ends, r.PackEnd)
		}
		assert.Equal(t, []int64{3, 3, 3, 3, 7, 7, 7, 7, 8, 11}, ends)
		assert.True(t, c.commit(t, 4, 5, 6, 7, 9))
		assert.False(t, c.commit(t, 4, 5, 6, 7), "the last pack is partly settled")
		assert.False(t, c.commit(t, 6))
		m.leave()

		assert.Equal(t, slices.Concat(numbered(4, 8), numbered(9, 12)), join(t, reader, topic).claim(t).fetch(t, 7))
	})
}

func TestUnreadablePackStopsTheConsumerAndStays(t *testing.T) {
	t.Parallel()
	d, ch := connect(t, shared(t)), plain(t, shared(t))
	topic := existing(plainQueue(t, ch, nil))
	publish(t, ch, "", topic.Queues[0], amqp.Publishing{MessageId: "before"})
	publish(t, ch, "", topic.Queues[0], amqp.Publishing{ContentType: "application/vnd.ordmq.pack", Body: []byte{2, 1, 0}})
	m := join(t, d, topic)
	c := m.claim(t)
	assert.Equal(t, "before", c.fetch(t, 1)[0].ID)
	_, err := c.Cursor.Fetch(bounded(t), make([]backend.Record, 1), 1)
	require.ErrorIs(t, err, backend.ErrConfig)
	c.commit(t)
	m.leave()
	lags, err := d.Lag(bounded(t), topic, billing)
	require.NoError(t, err)
	assert.Equal(t, []backend.Lag{{Messages: 1}}, lags)
}

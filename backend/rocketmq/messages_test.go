package rocketmq_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"math"
	"strings"
	"testing"
	"time"

	client "github.com/apache/rocketmq-client-go/v2"
	"github.com/apache/rocketmq-client-go/v2/consumer"
	"github.com/apache/rocketmq-client-go/v2/primitive"
	"github.com/apache/rocketmq-client-go/v2/producer"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/orderedmq/orderedmq/backend"
	"github.com/orderedmq/orderedmq/backend/rocketmq/internal/remoting"
	"github.com/orderedmq/orderedmq/ordered"
)

func awkwardMessages() []ordered.Message {
	msgs := []ordered.Message{
		{Tag: "paid", Seq: math.MaxUint64, Headers: map[string]string{"trace": "abc"}},
		{Key: "a\x01b\x02", ID: "\x02DELAY\x013", Tag: "\x01"},
		{Key: "two words \xff\x00", Tag: "a || b", Headers: map[string]string{"\xfe": "\xff", "empty": "", "a\x01": "b\x02TAGS\x01x"}},
		{Headers: map[string]string{
			"DELAY": "3", "TRAN_MSG": "true", "KEYS": "x", "TAGS": "y", "UNIQ_KEY": "z", "WAIT": "false", "CLUSTER": "c",
			"__SHARDINGKEY": "s", "TIMER_DELAY_MS": "60000", "INNER_MULTI_DISPATCH": "%LMQ%x", "MAX_OFFSET": "1",
		}},
		{Body: []byte{}},
		{Body: bytes.Repeat([]byte("compressible "), 1000), Time: time.UnixMilli(-5)},
		{Body: make([]byte, 4<<20-8192), Headers: map[string]string{"h": strings.Repeat("x", 1000)}},
		{Headers: map[string]string{"h": strings.Repeat("x", 28000)}},
	}
	for i := range msgs {
		m := &msgs[i]
		if m.Key == "" {
			m.Key = "key"
		}
		m.ID += fmt.Sprint(i)
		if m.Body == nil {
			m.Body = []byte("body")
		}
		if m.Time.IsZero() {
			m.Time = time.UnixMilli(1700000000123)
		}
	}
	return msgs
}

// checkFaithful sends the messages one by one and together.
func checkFaithful(f *fixture, sender, receiver *ordered.Client) {
	f.topic.Partitioner = ordered.Murmur2
	p, msgs := f.producer(sender), awkwardMessages()
	for _, m := range msgs {
		require.NoError(f, p.Send(f.ctx, m))
	}
	require.NoError(f, p.Send(f.ctx, msgs...))
	got := f.collect(receiver, 2*len(msgs))
	for _, want := range msgs {
		copies := 0
		for _, m := range got {
			if m.ID == want.ID {
				copies++
				assert.True(f, bytes.Equal(want.Body, m.Body), "the body of %q", want.ID)
				m.Body = want.Body
				assert.True(f, assert.ObjectsAreEqual(want, m), "message %q has tag %q, key %q, time %v", m.ID, m.Tag, m.Key, m.Time)
			}
		}
		assert.Equal(f, 2, copies, "%q", want.ID)
	}
}

func TestFaithfulThroughTheClient(t *testing.T) {
	f := shared(t, 1)
	checkFaithful(f, f.open(""), f.open(""))
}

func TestFaithfulOverOwnConnection(t *testing.T) {
	f := shared(t, 1)
	direct, _ := f.faulty()
	checkFaithful(f, direct, direct)
}

func TestListenerIsFaithful(t *testing.T) {
	f := shared(t, 1)
	checkFaithful(f, f.open(""), f.open(listener))
}

func TestOversizedMessagesHarmNoOther(t *testing.T) {
	f := shared(t, 1)
	p := f.producer(f.open(""))
	err := p.Send(f.ctx, ordered.Message{Key: "1", Body: make([]byte, 17<<20)})
	assert.ErrorIs(t, err, ordered.ErrNotSent)
	assert.ErrorContains(t, err, "max_message_bytes is 4194304")
	err = p.Send(f.ctx, ordered.Message{Key: "1", Headers: map[string]string{"h": strings.Repeat("x", 1<<15)}})
	assert.ErrorIs(t, err, ordered.ErrNotSent)
	assert.ErrorContains(t, err, "headers need")

	// With a wrong limit, it is the broker that refuses.
	p = f.producer(f.open("&max_message_bytes=8000000"))
	err = p.Send(f.ctx, ordered.Message{Key: "1"}, ordered.Message{Key: "2", Body: make([]byte, 5<<20)}, ordered.Message{Key: "3"})
	assert.ErrorIs(t, err, backend.ErrRefused)
	assert.ErrorContains(t, err, "maxMessageSize")
	got := f.collect(f.open(""), 2)
	assert.ElementsMatch(t, []string{"1", "3"}, []string{got[0].Key, got[1].Key})
}

// A backlog of mixed sizes makes the guessed offsets of overlapping pulls wrong.
func TestBacklogOfMixedSizes(t *testing.T) {
	f := shared(t, 1)
	c := f.open("")
	msgs := make([]ordered.Message, 3000)
	for i := range msgs {
		msgs[i] = ordered.Message{Key: "1", Seq: uint64(i + 1), Body: make([]byte, 10)}
		if i%401 == 400 {
			msgs[i].Body = make([]byte, 300<<10)
		}
	}
	require.NoError(t, f.producer(c).Send(f.ctx, msgs...))
	for i, m := range f.collect(c, len(msgs)) {
		require.EqualValues(t, i+1, m.Seq)
	}
}

func TestReadsThePlainClient(t *testing.T) {
	f := shared(t, 1)
	plain, err := client.NewProducer(producer.WithNameServer(f.nameServers()), producer.WithInstanceName(f.group))
	require.NoError(t, err)
	require.NoError(t, plain.Start())
	defer func() { assert.NoError(t, plain.Shutdown()) }()

	message := func(body string) *primitive.Message {
		return primitive.NewMessage(f.topic.Name, []byte(body)).WithKeys([]string{"order"})
	}
	large := strings.Repeat("compressed ", 1000)
	tagged := message("single").WithTag("paid")
	tagged.WithProperty("trace", "abc")
	sharded := primitive.NewMessage(f.topic.Name, []byte("sharded")).WithKeys([]string{"index"}).WithShardingKey("order")
	var ids []string
	for _, batch := range [][]*primitive.Message{{tagged}, {message(large)}, {sharded}, {message("twin"), message("twin")}} {
		result, err := plain.SendSync(f.ctx, batch...)
		require.NoError(t, err)
		ids = append(ids, result.MsgID, result.OffsetMsgID)
	}

	got := f.collect(f.open(""), 5)
	for i, body := range []string{"single", large, "sharded", "twin", "twin"} {
		assert.Equal(t, "order", got[i].Key)
		assert.Equal(t, body, string(got[i].Body))
		assert.WithinDuration(t, time.Now(), got[i].Time, 2*patience)
	}
	assert.Equal(t, ordered.Message{
		Key: "order", ID: ids[0], Tag: "paid", Headers: map[string]string{"trace": "abc"}, Body: []byte("single"), Time: got[0].Time,
	}, got[0])
	assert.Equal(t, ids[7], got[3].ID+","+got[4].ID, "a batch's messages have only the broker's ids")
}

// Java's producer gives a batch an id of its own, which older brokers append to
// the properties of each message. The test's batch comes with it appended.
func checkIDsInJavasBatch(t *testing.T, params string) {
	f := shared(t, 1)
	client := f.open(params)
	p := f.producer(client)
	want := []string{"before"}
	require.NoError(t, p.Send(f.ctx, ordered.Message{Key: "0", ID: "before"}))
	var batch []byte
	for i := range 50 {
		id := fmt.Sprint("own-", i)
		entry := append(make([]byte, 22), "KEYS\x010\x02UNIQ_KEY\x01"+id+"\x02UNIQ_KEY\x01batch\x02"...)
		binary.BigEndian.PutUint32(entry, uint32(len(entry)))
		binary.BigEndian.PutUint16(entry[20:], uint16(len(entry)-22))
		batch, want = append(batch, entry...), append(want, id)
	}
	reply := f.raw(f.broker(), remoting.Command{Code: remoting.SendBatch, Body: batch, Fields: remoting.Fields{
		"a": "java", "b": f.topic.Name, "c": f.topic.Name, "d": "1", "e": "0", "f": "0", "g": "1", "h": "0", "m": "true",
	}})
	require.Equal(t, remoting.OK, reply.Code, reply.Remark)
	want = append(want, "after")
	require.NoError(t, p.Send(f.ctx, ordered.Message{Key: "0", ID: "after"}))

	var got []string
	for _, m := range f.collect(client, len(want)) {
		got = append(got, m.ID)
	}
	assert.Equal(t, want, got)
}

func TestIDsInJavasBatch(t *testing.T)         { checkIDsInJavasBatch(t, "") }
func TestListenerIDsInJavasBatch(t *testing.T) { checkIDsInJavasBatch(t, listener) }

func TestPlainListenerReadsOurs(t *testing.T) {
	f := shared(t, 1)
	require.NoError(t, f.producer(f.open("")).Send(f.ctx,
		ordered.Message{Key: "1", Tag: "other", Body: []byte("filtered")},
		ordered.Message{Key: "1", ID: "id", Tag: "paid", Headers: map[string]string{"trace": "abc"}, Body: []byte("body")}))

	plain, err := client.NewPushConsumer(consumer.WithNameServer(f.nameServers()), consumer.WithGroupName(f.group),
		consumer.WithInstance(f.group), consumer.WithConsumerOrder(true), consumer.WithConsumeFromWhere(consumer.ConsumeFromFirstOffset))
	require.NoError(t, err)
	arrived := make(chan *primitive.MessageExt, 2)
	require.NoError(t, plain.Subscribe(f.topic.Name, consumer.MessageSelector{Type: consumer.TAG, Expression: "paid"},
		func(_ context.Context, msgs ...*primitive.MessageExt) (consumer.ConsumeResult, error) {
			arrived <- msgs[0]
			return consumer.ConsumeSuccess, nil
		}))
	require.NoError(t, plain.Start())
	defer func() { assert.NoError(t, plain.Shutdown()) }()

	require.Eventually(t, func() bool { return len(arrived) > 0 }, patience, tick)
	m := <-arrived
	assert.Equal(t, []string{"1", "id", "paid", "abc", "body"},
		[]string{m.GetKeys(), m.MsgId, m.GetTags(), m.GetProperty("trace"), string(m.Body)})
}

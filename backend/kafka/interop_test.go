package kafka_test

import (
	"testing"
	"time"

	kafkago "github.com/segmentio/kafka-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/orderedmq/orderedmq/backend"
)

func TestKafkaGoReadsOurMessagesFromOurCommit(t *testing.T) {
	f := shared(t, 1)
	now := time.UnixMilli(time.Now().UnixMilli())
	f.store(f.via("compression=zstd", nil).writer(), 0, numbered(0, 1)[0],
		backend.Message{Key: "order-1", ID: "id", Tag: "paid", Seq: 2, Headers: map[string]string{"a": "b"}, Body: []byte("body"), Time: now})
	m, c := f.only()
	f.read(c, 1)
	f.commit(c, 0)
	m.leave()

	reader := kafkago.NewReader(kafkago.ReaderConfig{Brokers: f.hosts(), Topic: f.topic.Name, GroupID: f.group, MaxWait: time.Second})
	defer reader.Close()
	got, err := reader.FetchMessage(testContext(t))
	require.NoError(t, err)
	assert.Equal(t, "order-1", string(got.Key))
	assert.Equal(t, "body", string(got.Value))
	assert.True(t, now.Equal(got.Time))
	assert.Equal(t, []kafkago.Header{
		{Key: "ordmq-id", Value: []byte("id")}, {Key: "ordmq-tag", Value: []byte("paid")},
		{Key: "ordmq-seq", Value: []byte("2")}, {Key: "a", Value: []byte("b")},
	}, got.Headers)

	// The two clients have no assignor in common, and ours says so.
	err = receive(t, f.join(true).result)
	assert.ErrorIs(t, err, backend.ErrConfig)
	assert.ErrorContains(t, err, "cooperative-sticky")
}

func TestWeReadKafkaGosMessages(t *testing.T) {
	f := shared(t, 1)
	_, c := f.only()
	now := time.UnixMilli(time.Now().UnixMilli())
	for _, codec := range []kafkago.Compression{0, kafkago.Gzip, kafkago.Snappy, kafkago.Lz4, kafkago.Zstd} {
		res, err := f.plain().Produce(testContext(t), &kafkago.ProduceRequest{
			Topic: f.topic.Name, RequiredAcks: kafkago.RequireAll, Compression: codec,
			Records: kafkago.NewRecordReader(
				kafkago.Record{Time: now, Value: kafkago.NewBytes([]byte("keyless"))},
				kafkago.Record{Time: now, Key: kafkago.NewBytes([]byte("k")), Headers: []kafkago.Header{
					{Key: "twice", Value: []byte("1")}, {Key: "twice", Value: []byte("2")}, {Key: "null"},
					{Key: "ordmq-id", Value: []byte("id")}, {Key: "ordmq-seq", Value: []byte("first")},
				}},
			),
		})
		require.NoError(t, err)
		require.NoError(t, res.Error)
		got := f.read(c, 2)
		assert.Equal(t, backend.Message{Body: []byte("keyless"), Time: now}, got[0].Message)
		assert.Equal(t, backend.Message{
			Key: "k", ID: "id", Time: now, Headers: map[string]string{"twice": "2", "null": "", "ordmq-seq": "first"},
		}, got[1].Message)
	}
}

package rocketmq

import (
	"bytes"
	"compress/zlib"
	"encoding/binary"
	"fmt"
	"maps"
	"slices"
	"testing"
	"time"

	"github.com/apache/rocketmq-client-go/v2/primitive"
	"github.com/klauspost/compress/zstd"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/orderedmq/orderedmq/backend"
	"github.com/orderedmq/orderedmq/internal/arena"
)

// stored returns a record as a broker keeps it, at offset 7.
func stored(flags int, body []byte, properties string) []byte {
	be, magic := binary.BigEndian, int32(magicShortTopic)
	b := be.AppendUint32(make([]byte, 4), uint32(magic))
	b = be.AppendUint64(be.AppendUint64(append(b, make([]byte, 12)...), 7), 0xABCD)
	b = be.AppendUint64(be.AppendUint32(b, uint32(flags)), 1234)
	b = append(b, make([]byte, hostSize(flags&flagBornHostV6)+8)...)
	b = append(b, bytes.Repeat([]byte{0x1f}, hostSize(flags&flagStoreHostV6))...)
	b = append(be.AppendUint32(append(b, make([]byte, 12)...), uint32(len(body))), body...)
	b = append(be.AppendUint16(append(b, 1, 't'), uint16(len(properties))), properties...)
	be.PutUint32(b, uint32(len(b)))
	return b
}

func deflated(body []byte) []byte {
	var b bytes.Buffer
	w, _ := zlib.NewWriterLevel(&b, zlib.BestSpeed)
	_, _ = w.Write(body)
	_ = w.Close()
	return b.Bytes()
}

func TestDecodesLikeTheClient(t *testing.T) {
	for _, b := range [][]byte{
		stored(0, []byte("body"), "KEYS\x01k\x02UNIQ_KEY\x01id\x02TAGS\x01tag"),
		stored(flagBornHostV6, []byte("body"), ""),
		stored(flagStoreHostV6|flagCompressed, deflated([]byte("body")), "KEYS\x01a b\x02"),
	} {
		var r backend.Record
		rest, err := decodeRecord(&r, append(b, 9), new(arena.Strings))
		require.NoError(t, err)
		assert.Equal(t, []byte{9}, rest)
		m := primitive.DecodeMessage(b)[0]
		assert.Equal(t, backend.Record{Pos: m.QueueOffset, Message: backend.Message{
			Key: m.GetKeys(), ID: m.MsgId, Tag: m.GetTags(), Body: m.Body, Time: time.UnixMilli(m.BornTimestamp),
		}}, r)
	}
}

func TestBoundsDecompression(t *testing.T) {
	encoder, err := zstd.NewWriter(nil, zstd.WithEncoderConcurrency(1))
	require.NoError(t, err)
	mebibyte := encoder.EncodeAll(bytes.Repeat([]byte("ab"), 1<<19), nil)
	_, err = inflate(bytes.Repeat(mebibyte, maxInflated>>20+1), flagCompressed|codecZstd)
	assert.ErrorContains(t, err, "exceeds 64 MiB")
}

func FuzzDecodeRecord(f *testing.F) {
	f.Add(stored(0, []byte("body"), "KEYS\x01k\x02ordmq-seq\x01x\x02ordmq-header-YQ\x011:Yg\x02"))
	f.Add(stored(flagCompressed|flagBornHostV6, deflated([]byte("body")), ""))
	f.Add(stored(flagCompressed|codecLZ4, []byte("\x04\x22\x4d\x18"), ""))
	f.Add(stored(flagCompressed|codecZstd, []byte("\x28\xb5\x2f\xfd"), ""))
	f.Fuzz(func(t *testing.T, b []byte) {
		var r backend.Record
		if rest, err := decodeRecord(&r, b, new(arena.Strings)); err == nil {
			require.Less(t, len(rest), len(b))
			require.Equal(t, len(r.Body), cap(r.Body))
			require.NotEmpty(t, r.ID)
		}
	})
}

func FuzzPropertiesRoundTrip(f *testing.F) {
	f.Add("key", "id", "tag", "name", "value", uint64(1), int64(1))
	f.Add("\x01", "\x02", "\xff", "DELAY", "3\x02TAGS\x01x", uint64(0), int64(-1))
	f.Add("a b", "", "", "", "", uint64(1<<63), int64(1<<62))
	f.Add("k", "i", "t", "ordmq-header-YQ", "1:Yg", uint64(0), int64(0))
	f.Add("k", "i", "t", "ordmq-dead-error", "1:Yg", uint64(0), int64(0))
	f.Fuzz(func(t *testing.T, key, id, tag, name, value string, seq uint64, ms int64) {
		sent := backend.Message{Key: key, ID: id, Tag: tag, Seq: seq, Time: time.UnixMilli(ms), Headers: map[string]string{name: value}}
		var got backend.Message
		setProperties(&got, string(appendProperties(nil, &sent)))
		require.Equal(t, sent, got)
	})
}

func FuzzParseLayout(f *testing.F) {
	for _, text := range []string{"a:4;b:4", "a:1;", "a:1;a:2", "a:-1", "a:99999999999", ":", ""} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if l, err := parseLayout(text); err == nil {
			require.LessOrEqual(t, l.partitions(), maxQueues)
			again, err := parseLayout(l.String())
			require.NoError(t, err)
			require.Equal(t, l, again)
		}
	})
}

func TestPlanIsEvenAndIgnoresTheOrderOfBrokers(t *testing.T) {
	for partitions := 1; partitions <= 20; partitions++ {
		l := planLayout("topic", partitions, []string{"c", "a", "b"})
		assert.Equal(t, planLayout("topic", partitions, []string{"b", "c", "a"}), l)
		assert.Equal(t, partitions, l.partitions())
		for _, s := range l {
			assert.InDelta(t, float64(partitions)/3, s.queues, 0.9)
		}
	}
}

func TestSharesCoverEachQueueOnce(t *testing.T) {
	ours := []string{newMemberID("t", false), newMemberID("t", true), newMemberID("t", false)}
	r := newRoster(append([]string{"java@1", newMemberID("other", false), ours[0]}, ours...), "t")
	require.Len(t, r.readers, 4)
	for n := 1; n <= 12; n++ {
		queues := layout{{"a", n}}.queues("t")
		for _, absent := range []map[string]bool{{}, {ours[0]: true}, {ours[0]: true, ours[2]: true}} {
			owned := slices.Collect(maps.Keys(r.share("java@1", queues, nil))) // It knows of no absence.
			for _, id := range ours {
				if !absent[id] {
					owned = slices.AppendSeq(owned, maps.Keys(r.share(id, queues, absent)))
				}
			}
			assert.ElementsMatch(t, queues, owned, fmt.Sprint(n, absent))
		}
	}
}

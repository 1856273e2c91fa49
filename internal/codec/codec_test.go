package codec_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/orderedmq/orderedmq/backend"
	"github.com/orderedmq/orderedmq/internal/codec"
)

// format1 is stored in users' databases, so every release must read it.
const format1 = "\x01\x01k\x02id\x03tag\x07\x01\xe8\x07\x01\x01h\x01v\x01\x04body"

func TestFormat1(t *testing.T) {
	want := backend.Message{
		Key: "k", ID: "id", Tag: "tag", Seq: 7, Time: time.UnixMilli(1000),
		Headers: map[string]string{"h": "v"}, Body: []byte("body"),
	}
	got, rest, err := new(codec.Decoder).Next([]byte(format1 + "rest"))
	require.NoError(t, err)
	assert.Equal(t, want, got)
	assert.Equal(t, "rest", string(rest))
	assert.Equal(t, format1, string(codec.Append(nil, &want)))

	for n := range len(format1) {
		_, _, err := new(codec.Decoder).Next([]byte(format1[:n]))
		assert.ErrorContains(t, err, "truncated")
	}
	_, _, err = new(codec.Decoder).Next([]byte("\x02"))
	assert.ErrorContains(t, err, "has format 2")
}

func FuzzRoundTrip(f *testing.F) {
	f.Add([]byte(format1))
	for _, m := range []backend.Message{{}, {Body: []byte{}}, {Key: "\xff\x00", Time: time.UnixMilli(-1)}} {
		f.Add(codec.Append(nil, &m))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		var d codec.Decoder
		m, _, err := d.Next(data)
		if err != nil || m.Time.IsZero() && m.Time != (time.Time{}) {
			return
		}
		again, rest, err := d.Next(codec.Append(nil, &m))
		require.NoError(t, err)
		assert.Equal(t, m, again)
		assert.Empty(t, rest)
	})
}

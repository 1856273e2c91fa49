package remoting

import (
	"bytes"
	"encoding/binary"
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func frame(c *Command) []byte { return append(c.head(), c.Body...) }

func jsonFrame(header, body string) []byte {
	b := binary.BigEndian.AppendUint32(nil, uint32(4+len(header)+len(body)))
	return append(binary.BigEndian.AppendUint32(b, uint32(len(header))), header+body...)
}

func TestReadsJSONHeader(t *testing.T) {
	c, err := readCommand(bytes.NewReader(jsonFrame(`{"code":40,"extFields":{"consumerGroup":"g"},"flag":2,"opaque":7}`, "body")))
	require.NoError(t, err)
	assert.Equal(t, &Command{Code: MembersChanged, Fields: Fields{"consumerGroup": "g"}, Body: []byte("body"), id: 7, flags: 2}, c)
}

func TestRefusesOtherProtocolsWithoutAllocating(t *testing.T) {
	for _, start := range []string{"HTTP/1.1 400", "\x15\x03\x03\x00\x02\x02\x50\x00", "\x00\x00\x00\x00\x00\x00\x00\x00", "\x00\x00\x00\x08\x00\xff\xff\xff"} {
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		_, err := readCommand(bytes.NewReader([]byte(start)))
		runtime.ReadMemStats(&after)
		assert.ErrorIs(t, err, errMalformed, "%q", start)
		assert.Less(t, after.TotalAlloc-before.TotalAlloc, uint64(64<<10), "%q", start)
	}
}

// FuzzReadCommand checks that whatever is accepted survives being sent again.
func FuzzReadCommand(f *testing.F) {
	f.Add(frame(&Command{Code: Pull, Remark: "FOUND", Fields: Fields{"a": "", "offset": "12"}, Body: []byte{1, 2}, id: -1, flags: 1}))
	f.Add(frame(&Command{}))
	f.Add(jsonFrame(`{"code":-1000,"remark":"x","extFields":{"k":"v"}}`, ""))
	f.Fuzz(func(t *testing.T, b []byte) {
		c, err := readCommand(bytes.NewReader(b))
		if err != nil || b[4] == jsonHeader {
			return
		}
		again, err := readCommand(bytes.NewReader(frame(c)))
		require.NoError(t, err)
		require.Equal(t, c, again)
	})
}

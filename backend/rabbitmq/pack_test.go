package rabbitmq

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/orderedmq/orderedmq/backend"
)

func readPack(body []byte) (ms []backend.Message, left int64, err error) {
	var r packReader
	for r.open(body); r.left > 0; {
		m, err := r.read()
		if err != nil {
			return ms, r.left, err
		}
		ms = append(ms, m)
	}
	return ms, 0, nil
}

func FuzzPack(f *testing.F) {
	valid := encodePack([]backend.Message{
		{Key: "k", ID: "1", Tag: "t", Seq: 7, Headers: map[string]string{"h": "v"}, Body: []byte("b"), Time: time.UnixMilli(5)},
		{Key: "k"},
	}, nil).Body
	for n := range len(valid) + 1 {
		f.Add(valid[:n])
	}
	f.Add(append(valid, 0))
	f.Add([]byte{packVersion, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 1})
	f.Fuzz(func(t *testing.T, body []byte) {
		ms, left, err := readPack(body)
		size := 0
		for _, m := range ms {
			size += 1 + m.Size()
		}
		require.LessOrEqual(t, size, len(body))
		if err != nil {
			require.Positive(t, left, "a corrupt pack must never count as read")
			return
		}
		again, _, err := readPack(encodePack(ms, nil).Body)
		require.NoError(t, err)
		require.Equal(t, ms, again)
	})
}

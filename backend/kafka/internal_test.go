package kafka

import (
	"bufio"
	"bytes"
	"math"
	"slices"
	"strconv"
	"testing"

	"github.com/google/uuid"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/orderedmq/orderedmq/backend"
	"github.com/orderedmq/orderedmq/backend/kafka/internal/records"
)

// From any holdings, no member is given what another holds, and once the
// revoked partitions are free, one more round makes the spread even.
func TestAssignIsExclusiveEvenAndSticky(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		d := demand{partitions: rapid.IntRange(1, 40).Draw(t, "partitions"), holders: map[int32][]string{}}
		for i := range rapid.IntRange(1, 9).Draw(t, "members") {
			d.subscribers = append(d.subscribers, strconv.Itoa(i))
		}
		holders := rapid.SliceOfNDistinct(rapid.SampledFrom(append([]string{"leaving"}, d.subscribers...)), 0, 2, rapid.ID)
		for partition := range int32(d.partitions) {
			d.holders[partition] = holders.Draw(t, "holders")
		}

		first, kept := d.assign(), map[int32][]string{}
		for id, share := range first {
			for _, partition := range share {
				require.Subset(t, []string{id}, d.holders[partition])
				require.Empty(t, kept[partition])
				kept[partition] = []string{id}
			}
		}
		d.holders = kept
		var all []int32
		for id, share := range d.assign() {
			require.Subset(t, share, first[id])
			require.InDelta(t, float64(d.partitions)/float64(len(d.subscribers)), len(share), 0.99)
			all = append(all, share...)
		}
		slices.Sort(all)
		require.Equal(t, allPartitions(&layout{leaders: make([]leader, d.partitions)}), all)
	})
}

func TestSequenceWraps(t *testing.T) {
	w := &writer{sequences: []sequence{{next: records.Stamp{Sequence: math.MaxInt32 - 1}}}}
	w.settle(&backend.Batch{Messages: make([]backend.Message, 3)}, nil)
	assert.Equal(t, records.Stamp{Sequence: 1}, w.sequences[0].next)
}

func TestMechanismChoice(t *testing.T) {
	user := backend.Target{Username: "u", Password: "secret"}
	m, err := chooseMechanism(user, saslAuto, []string{saslPlain, saslScram256})
	require.NoError(t, err)
	assert.Equal(t, "SCRAM-SHA-256", m.Name())

	_, err = chooseMechanism(user, saslAuto, []string{saslPlain})
	assert.ErrorContains(t, err, "sasl=plain", "a password is not shown to the network unasked")

	user.Password = "secret\x07"
	_, err = chooseMechanism(user, saslAuto, []string{saslScram512})
	require.ErrorIs(t, err, backend.ErrConfig)
	assert.NotContains(t, err.Error(), "secret")
}

func FuzzResponses(f *testing.F) {
	f.Add([]byte(request{}.int32(0).length(1).int32(1).compactString("host").int32(9092).length(0).noTags().
		length(0).int32(1).length(1).int16(0).compactString("topic").uuid(uuid.Max).int8(0).
		length(1).int16(0).int32(0).int32(1).int32(0).length(0).length(0).length(0).noTags().int32(0).noTags().noTags()))
	f.Add([]byte(request{}.int32(0).int16(0).int32(0).length(1).uuid(uuid.Max).length(1).int32(0).int16(0).
		int64(0).int64(0).int64(0).length(1).int64(1).int64(0).noTags().int32(0).compactString("batches").noTags().noTags()))
	f.Add([]byte(request{}.int32(0).length(math.MaxInt32)))
	f.Fuzz(func(t *testing.T, b []byte) {
		answer := func() *response { return &response{in: bufio.NewReader(bytes.NewReader(b)), left: len(b)} }
		m := readMetadata(answer())
		require.LessOrEqual(t, len(m.brokers)+len(m.topics), len(b))

		p := poll{parts: make([]part, 1)}
		p.read(answer())
		require.LessOrEqual(t, cap(p.parts[0].chunk.batches), 2*len(b))
		require.LessOrEqual(t, len(p.parts[0].chunk.aborted), len(b))
	})
}

package ordered

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func partitionOf(t *testing.T, topic Topic, key string, n int) (int, error) {
	t.Helper()
	partition, err := topic.partitioner()
	require.NoError(t, err)
	return partition(key, n)
}

// The values were printed by Java 17 with kafka-clients 4.4.0.
func TestPartitionersAgreeWithJava(t *testing.T) {
	for _, tc := range []struct {
		key                   string
		murmur2, hashCode     int32
		kafkaOf7, hashCodeOf7 int
	}{
		{"a", -1563381124, 97, 5, 6},
		{"ab", 316155434, 3105, 0, 4},
		{"abc", 479470107, 96354, 4, 6},
		{"abcd", -1323649548, 2987074, 5, 6},
		{"order-1001", 297523878, 708180863, 1, 5},
		{"polygenelubricants", 342343466, -2147483648, 3, 2},
		{"customer-4711/eu-west", 462247686, -1748556785, 5, 3},
		{"订单-42", -519504440, -711980392, 2, 4},
		{"🚚-truck", 373294984, -1949815665, 6, 0},
		{"café🍰🍰", 217594395, 1474281993, 4, 2},
	} {
		assert.Equal(t, tc.murmur2, int32(murmur2(tc.key)), tc.key)
		assert.Equal(t, tc.hashCode, javaHashCode(tc.key), tc.key)
		for partitioner, want := range map[Partitioner]int{"": tc.kafkaOf7, Murmur2: tc.kafkaOf7, JavaHash: tc.hashCodeOf7} {
			got, err := partitionOf(t, Topic{Partitioner: partitioner}, tc.key, 7)
			require.NoError(t, err)
			assert.Equal(t, want, got, "%s by %q", tc.key, partitioner)
		}
	}
}

func TestNumericPartitioner(t *testing.T) {
	got, err := partitionOf(t, Topic{Partitioner: Numeric}, "9223372036854775807", 10)
	require.NoError(t, err)
	assert.Equal(t, 7, got)
	for _, key := range []string{"-1", "order-1", "1.5", "9223372036854775808"} {
		_, err := partitionOf(t, Topic{Partitioner: Numeric}, key, 10)
		assert.ErrorContains(t, err, "whole number", key)
	}
}

func TestPartitionFunc(t *testing.T) {
	topic := Topic{PartitionFunc: func(key string, _ int) int { return len(key) }}
	got, err := partitionOf(t, topic, "ab", 3)
	require.NoError(t, err)
	assert.Equal(t, 2, got)
	_, err = partitionOf(t, topic, "abc", 3)
	assert.ErrorContains(t, err, "returned 3, want 0 to 2")
}

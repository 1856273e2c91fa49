package digest_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/orderedmq/orderedmq/internal/digest"
)

func TestDigestNeverChanges(t *testing.T) {
	// printf '\x02ab\x00\x01c' | sha256sum
	assert.Equal(t, "d260cdb6426a66d4e8b0795d3a641cd6", digest.Of("ab", "", "c").String())
}

func TestFieldBoundariesCount(t *testing.T) {
	seen := map[digest.Sum][]string{}
	for _, fields := range [][]string{{}, {""}, {"", ""}, {"abc"}, {"ab", "c"}, {"a", "bc"}, {"abc", ""}, {"a\x02bc"}} {
		sum := digest.Of(fields...)
		assert.NotContains(t, seen, sum, "%q", fields)
		seen[sum] = fields
	}
}

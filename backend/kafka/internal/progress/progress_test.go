package progress_test

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/orderedmq/orderedmq/backend/kafka/internal/progress"
)

const log = "AAECAwQFBgcICQoLDA0ODw"

func unsettled(p progress.Progress, end int64) (offsets []int64) {
	for offset := p.Offset; offset < end; offset++ {
		if !slices.ContainsFunc(p.Settled, func(s progress.Span) bool { return s.From <= offset && offset < s.To }) {
			offsets = append(offsets, offset)
		}
	}
	return offsets
}

func TestFormatIsStable(t *testing.T) {
	p := progress.Progress{}.With(7, []int64{2, 5})
	text, exact := p.Metadata(log, 4096)
	assert.EqualValues(t, 2, p.Offset)
	assert.Equal(t, "ordmq1:"+log+":qg", text) // Runs 1, 2, 1, 2 are 1 010 1 010.
	assert.True(t, exact)
}

// A chain of owners each settles some offsets and commits. None may find an
// offset settled that is not, and an exact commit loses nothing.
func TestOwnersHandOver(t *testing.T) {
	const end = 80
	rapid.Check(t, func(t *rapid.T) {
		var start progress.Progress
		for range 4 {
			through := rapid.Int64Range(-1, end-1).Draw(t, "through")
			var except, want []int64
			for _, offset := range unsettled(start, end) {
				if offset > through {
					want = append(want, offset)
				} else if rapid.Bool().Draw(t, "stuck") {
					except, want = append(except, offset), append(want, offset)
				}
			}
			next := start.With(through, except)
			require.Equal(t, want, unsettled(next, end))
			require.Len(t, want, int(next.Unsettled(0, end)))

			limit := rapid.IntRange(20, 60).Draw(t, "limit")
			text, exact := next.Metadata(log, limit)
			require.LessOrEqual(t, len(text), limit)
			var ok bool
			start, ok = progress.Parse(next.Offset, text, log)
			require.True(t, ok)
			require.Subset(t, unsettled(start, end), want)
			require.Equal(t, exact, len(unsettled(start, end)) == len(want))
		}
	})
}

func TestParse(t *testing.T) {
	for _, text := range []string{"", "somebody else's", "ordmq2:" + log + ":qg", "ordmq1:" + log + ":!"} {
		p, ok := progress.Parse(5, text, log)
		assert.True(t, ok, text)
		assert.Equal(t, progress.Progress{Offset: 5}, p, text)
	}
	_, ok := progress.Parse(-1, "", log)
	assert.False(t, ok, "no commit")
	_, ok = progress.Parse(5, "ordmq1:other:qg", log)
	assert.False(t, ok, "a commit for a deleted topic")
}

func FuzzParse(f *testing.F) {
	f.Add(int64(2), "qg")
	f.Add(int64(1<<62), "AAAAAAAAAAP__________w")
	f.Fuzz(func(t *testing.T, offset int64, runs string) {
		p, _ := progress.Parse(offset, "ordmq1:"+log+":"+runs, log)
		require.LessOrEqual(t, len(p.Settled), 3*len(runs))
		at := p.Offset
		for _, s := range p.Settled {
			require.True(t, at < s.From && s.From < s.To, "%v", p)
			at = s.To
		}
	})
}

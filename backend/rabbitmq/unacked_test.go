package rabbitmq

import (
	"flag"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

// The model is the broker: a delivery must be acknowledged once, as soon as all
// of its messages are settled and no sooner.
func TestAcknowledgementsMatchWhatIsSettled(t *testing.T) {
	if seed := flag.Lookup("rapid.seed"); seed.Value.String() == seed.DefValue {
		require.NoError(t, seed.Value.Set("1"))
	}
	rapid.Check(t, func(t *rapid.T) {
		var (
			u       unacked
			tags    []uint64 // by position
			settled []bool
			tag     = uint64(1) // of the delivery being read
			acked   = map[uint64]bool{}
		)
		t.Repeat(map[string]func(*rapid.T){
			"fetch": func(t *rapid.T) {
				last := rapid.Bool().Draw(t, "last")
				require.EqualValues(t, len(tags), u.add(last))
				tags, settled = append(tags, tag), append(settled, false)
				if last {
					tag++
				}
			},
			"settle": func(t *rapid.T) {
				if len(settled) == 0 {
					t.Skip()
				}
				settled[rapid.IntRange(0, len(settled)-1).Draw(t, "position")] = true
			},
			"commit": func(t *rapid.T) {
				through := int64(len(settled) - 1)
				for through >= 0 && !settled[through] {
					through--
				}
				var except []int64
				unfinished := map[uint64]bool{tag: true}
				for pos, done := range settled {
					if !done {
						unfinished[tags[pos]] = true
						if int64(pos) < through {
							except = append(except, int64(pos))
						}
					}
				}
				acks, exact := u.settle(through, except)
				for _, a := range acks {
					require.False(t, acked[a.tag], "a second acknowledgement closes the channel")
					acked[a.tag] = true
					for earlier := uint64(1); a.andEarlier && earlier < a.tag; earlier++ {
						acked[earlier] = true
					}
				}
				repeats := false
				for pos, done := range settled {
					require.Equal(t, !unfinished[tags[pos]], acked[tags[pos]], "position %d", pos)
					repeats = repeats || done && !acked[tags[pos]]
				}
				require.Equal(t, !repeats, exact)
			},
		})
	})
}

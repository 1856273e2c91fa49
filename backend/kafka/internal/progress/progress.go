// Package progress describes what a group has settled in a partition, and fits
// that into a Kafka commit: an offset, and a short text for what lies beyond.
//
// The text is "ordmq1:LOG:RUNS". LOG names the topic's incarnation. RUNS is the
// lengths of the alternating unsettled and settled runs from the offset on, as
// Elias gamma codes in unpadded URL-safe base64.
package progress

import (
	"encoding/base64"
	"math/bits"
	"strings"
)

const prefix = "ordmq1:"

// Span is the offsets from From up to, but not including, To.
type Span struct{ From, To int64 }

// Progress is a set of settled offsets.
type Progress struct {
	// Offset is the first one that is not settled.
	Offset int64
	// Settled ascends, and an unsettled offset precedes each span.
	Settled []Span
}

// With returns p with everything up to and including through settled, except
// the ascending offsets in except, which p has not settled either.
func (p Progress) With(through int64, except []int64) Progress {
	next, from := Progress{Offset: p.Offset}, p.Offset
	for _, offset := range except {
		next.add(from, offset)
		from = offset + 1
	}
	next.add(from, through+1)
	for _, s := range p.Settled {
		next.add(max(s.From, through+1), s.To)
	}
	return next
}

// add settles a span that starts after all the earlier ones.
func (p *Progress) add(from, to int64) {
	switch last := len(p.Settled) - 1; {
	case from >= to:
	case from == p.Offset:
		p.Offset = to
	case last >= 0 && from == p.Settled[last].To:
		p.Settled[last].To = to
	default:
		p.Settled = append(p.Settled, Span{from, to})
	}
}

// Unsettled counts the unsettled offsets of a log that runs from start to end.
func (p Progress) Unsettled(start, end int64) int64 {
	n := max(0, end-max(start, p.Offset))
	for _, s := range p.Settled {
		n -= max(0, min(s.To, end)-max(s.From, start))
	}
	return n
}

// Metadata returns the text to commit with p.Offset, in at most limit bytes.
// It holds as many spans as fit, and is exact if they all do.
func (p Progress) Metadata(log string, limit int) (text string, exact bool) {
	head := prefix + log + ":"
	if limit < len(head) {
		return "", len(p.Settled) == 0
	}
	room := 8 * base64.RawURLEncoding.DecodedLen(limit-len(head))
	var runs bitString
	exact = true
	at := p.Offset
	for _, s := range p.Settled {
		unsettled, settled := uint64(s.From-at), uint64(s.To-s.From)
		if runs.at+gammaLen(unsettled)+gammaLen(settled) > room {
			exact = false
			break
		}
		runs.writeGamma(unsettled)
		runs.writeGamma(settled)
		at = s.To
	}
	return head + base64.RawURLEncoding.EncodeToString(runs.b), exact
}

// Parse reads a commit. Text that another client wrote settles nothing beyond
// the offset. It reports false if there is no commit for this log: brokers
// accept a late commit for a deleted topic once its name is in use again.
func Parse(offset int64, text, log string) (Progress, bool) {
	if offset < 0 {
		return Progress{}, false
	}
	p := Progress{Offset: offset}
	text, ours := strings.CutPrefix(text, prefix)
	committedLog, text, whole := strings.Cut(text, ":")
	b, err := base64.RawURLEncoding.DecodeString(text)
	if !ours || !whole || err != nil {
		return p, true
	}
	if committedLog != log {
		return Progress{}, false
	}
	for runs, at := (bitString{b: b}), offset; ; {
		from := at + runs.readGamma()
		to := from + runs.readGamma()
		if from <= at || to <= from { // The end, or an overflow.
			return p, true
		}
		p.Settled, at = append(p.Settled, Span{from, to}), to
	}
}

// bitString is written or read from the most significant bit of b[0] on.
type bitString struct {
	b  []byte
	at int
}

// gammaLen is the length of n's code: its bits, after one zero fewer.
func gammaLen(n uint64) int { return 2*bits.Len64(n) - 1 }

func (s *bitString) writeGamma(n uint64) {
	for i := gammaLen(n) - 1; i >= 0; i-- {
		if s.at%8 == 0 {
			s.b = append(s.b, 0)
		}
		s.b[s.at/8] |= byte(n>>i&1) << (7 - s.at%8)
		s.at++
	}
}

// readGamma returns 0 if no whole code is left.
func (s *bitString) readGamma() int64 {
	var n int64
	for zeros := 0; s.at < 8*len(s.b) && zeros < 63; {
		n = n<<1 | int64(s.b[s.at/8]>>(7-s.at%8)&1)
		s.at++
		if n == 0 {
			zeros++
		} else if n>>zeros != 0 {
			return n
		}
	}
	return 0
}

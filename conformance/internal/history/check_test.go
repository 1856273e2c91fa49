package history

import (
	"fmt"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// parse reads a history of key "k" from steps such as "A start 1", separated
// by commas. "sent" stands for send and acked, and "ok" for start and done. A
// node's claim is 1 unless it is written A2; "!" marks a lapsed lease, "~"
// other content and "^" another partition. A message's sequence number is its id.
func parse(script string) *History {
	h := &History{}
	kinds := map[string][]Kind{
		"sent": {Send, Acked}, "ok": {Start, Done}, "err": {Start, Failed},
		"filtered": {SendFiltered, Acked}, "dead": {Dead},
	}
	for step := range strings.SplitSeq(script, ",") {
		e := Event{Key: "k", Claim: 1, Partition: strings.Count(step, "^"), Lapsed: strings.Contains(step, "!")}
		words := strings.Fields(strings.NewReplacer("!", "", "~", "", "^", "").Replace(step))
		switch words[0] {
		case "stored":
			h.Stored = true
			continue
		case "unfinished":
			h.Unfinished = true
			continue
		case "sequenced":
			h.Sequenced = true
			continue
		}
		e.Node, e.ID = words[0][:1], strings.Join(words[2:], " ")
		if len(words[0]) > 1 {
			e.Claim, _ = strconv.Atoi(words[0][1:])
		}
		e.Seq, _ = strconv.ParseUint(e.ID, 10, 64)
		if e.Sum = e.Seq; strings.Contains(step, "~") {
			e.Sum = 0
		}
		expanded := kinds[words[1]]
		if expanded == nil {
			expanded = []Kind{Kind(words[1])}
		}
		for _, e.Kind = range expanded {
			if e.Kind == Injected {
				e.Fault, e.ID = Fault(e.ID), ""
			}
			if !e.aboutMessage() && e.Fault != Poison {
				e.Key = ""
			}
			e.Time = time.Duration(len(h.Events))
			h.Events = append(h.Events, e)
		}
	}
	return h
}

func TestCheck(t *testing.T) {
	tests := map[string]struct {
		script string
		want   []Problem
	}{
		"in order":                  {"P sent 1, P sent 2, A ok 1, A ok 2", nil},
		"retry":                     {"P sent 1, P sent 2, A err 1, A ok 1, A ok 2", nil},
		"discard settles":           {"P sent 1, P sent 2, A start 1, A discarded 1, A ok 2", nil},
		"lost":                      {"P sent 1", []Problem{lostMessage}},
		"cut short":                 {"unfinished, P sent 1", nil},
		"lost after failing":        {"P sent 1, A err 1", []Problem{lostMessage}},
		"gap":                       {"P sent 1, P sent 2, A ok 2", []Problem{lostMessage, gap}},
		"inversion":                 {"P sent 1, P sent 2, A ok 2, A ok 1", []Problem{inversion}},
		"requeued at the back":      {"P sent 1, P sent 2, A err 1, A ok 2, A ok 1", []Problem{inversion}},
		"changed partition":         {"P sent 1, P sent 2, A ok 1, A ok 2^", []Problem{movedKey}},
		"unknown may vanish":        {"P send 1, P unknown 1, P sent 2, A ok 2", nil},
		"unknown may not trail":     {"P send 1, P unknown 1, P sent 2, A ok 2, A ok 1", []Problem{inversion}},
		"refused vanishes":          {"P send 1, P refused 1, P sent 2, A ok 2", nil},
		"refused appears":           {"P send 1, P refused 1, A ok 1", []Problem{refusedAppears}},
		"refused, then sent":        {"P send 1, P refused 1, P sent 1, A ok 1", nil},
		"racing producers":          {"P send 1, Q send 2, P acked 1, Q acked 2, A ok 2, A ok 1", nil},
		"producers in turn":         {"P sent 1, Q sent 2, A ok 2, A ok 1", []Problem{inversion}},
		"sequence beats send order": {"sequenced, P sent 2, Q sent 1, A ok 1, B ok 2^", nil},
		"sequence broken":           {"sequenced, P sent 2, Q sent 1, A ok 2, B ok 1", []Problem{inversion}},
		"filtered is skipped":       {"P filtered 1, P sent 2, A ok 2", nil},
		"filtered is handled":       {"P filtered 1, A ok 1", []Problem{unfiltered}},
		"altered":                   {"P sent 1, A ok 1~", []Problem{altered}},
		"invented":                  {"A ok 1", []Problem{invented}},

		"overlap of owners":           {"P sent 1, A start 1, B ok 1, A done 1", []Problem{overlap}},
		"overlap after a lease":       {"P sent 1, A start 1, B ok 1, A done 1!", nil},
		"overlap with a dead process": {"P sent 1, A start 1, B ok 1", nil},
		"overlap in one consumer":     {"P sent 1, A start 1, A2 start 1, A failed 1!, A2 done 1", []Problem{overlap}},
		"overlap after a cut":         {"P sent 1, A start 1, A fault connection cut, B ok 1, A done 1, A lost", nil},
		"overlap in silence":          {"P sent 1, A start 1, A fault connection silent, B ok 1, A done 1, A lost", []Problem{overlap}},
		"owners in turn":              {"P sent 1, P sent 2, P sent 3, A ok 1, B ok 2, A ok 3", []Problem{twoOwners}},
		"partition comes back":        {"P sent 1, P sent 2, P sent 3, A ok 1, B ok 2, A2 ok 3", nil},
		"one late call":               {"P sent 1, B ok 1, B released, A ok 1!", nil},
		"two late calls":              {"P sent 1, P sent 2, A ok 1!, A ok 2!", []Problem{lapsedOwner}},

		"repeat after a drain":     {"P sent 1, A ok 1, A released, B ok 1", []Problem{repeat}},
		"repeat under one claim":   {"P sent 1, A ok 1, A ok 1", []Problem{repeat}},
		"repeat after a crash":     {"P sent 1, A ok 1, A fault kill, B ok 1", nil},
		"repeat after a loss":      {"P sent 1, A ok 1, A lost, B ok 1", nil},
		"crash excuses one repeat": {"P sent 1, A ok 1, A lost, B ok 1, B released, C ok 1", []Problem{repeat}},
		"repeat of a resend":       {"P sent 1, P sent 1, A ok 1, A ok 1", nil},

		"starved":       {"P sent 1, X deadline, A ok 1", []Problem{starved}},
		"poisoned":      {"P sent 1, A fault poison message, A err 1, X deadline, A ok 1", nil},
		"sent too late": {"X deadline, P sent 1, A ok 1", nil},

		"attempts are not effects": {"stored, P sent 1, A ok 1, A ok 1, S effect 1", nil},
		"repeated effect":          {"stored, P sent 1, A ok 1, S effect 1, S effect 1", []Problem{repeatedEffect}},
		"missing effect":           {"stored, P sent 1, A ok 1", []Problem{missingEffect}},
		"effects swapped":          {"stored, P sent 1, P sent 2, A ok 1, A ok 2, S effect 2, S effect 1", []Problem{effectOrder}},
		"discarded effect":         {"stored, P sent 1, A start 1, A discarded 1, S effect 1", []Problem{strayEffect}},
		"merged":                   {"stored, P sent 1~, P sent 2~, A ok 1~, S effect 1", []Problem{merged, lostMessage}},
		"dead":                     {"stored, P sent 1, P sent 2, A err 1, A ok 2, S effect 2, S dead 1", nil},
		"dead and applied":         {"stored, P sent 1, A err 1, B ok 1, S effect 1, S dead 1", []Problem{appliedAndDead}},
		"neither":                  {"stored, P sent 1, A err 1", []Problem{missingEffect, lostMessage}},
	}
	for name, tt := range tests {
		t.Run(name, func(t *testing.T) {
			h := parse(tt.script)
			var got []Problem
			for _, v := range Check(h) {
				got = append(got, v.Problem)
				short := History{Events: Shrink(h, v), Stored: h.Stored, Sequenced: h.Sequenced}
				assert.Contains(t, Check(&short), v, "the shrunk history shows the violation")
			}
			assert.Equal(t, tt.want, got)
		})
	}
}

func TestCheckSamples(t *testing.T) {
	h := &History{Events: []Event{{Kind: Sample, Value: 5, Limit: 5}, {Kind: Sample, Time: 1, Value: 6, Limit: 5}}}
	found := Check(h)
	require.Len(t, found, 1)
	assert.Equal(t, unbounded, found[0].Problem)
	assert.Equal(t, h.Events[1:], Shrink(h, found[0]))
}

func TestShrinkKeepsOnlyWhatMatters(t *testing.T) {
	var script []string
	for i := 1; i <= 2000; i++ {
		script = append(script, fmt.Sprintf("P sent %d", i))
	}
	for i := 1; i <= 2000; i++ {
		switch i {
		case 700:
			script = append(script, strings.Repeat("A err 700, ", 50)+"B fault join, A ok 701, A ok 700")
		case 701:
		default:
			script = append(script, fmt.Sprintf("A ok %d", i))
		}
	}
	h := parse(strings.Join(script, ","))
	found := Check(h)
	require.Len(t, found, 1)

	var got []string
	for _, e := range Shrink(h, found[0]) {
		got = append(got, string(e.Kind)+" "+e.ID)
	}
	assert.Equal(t, []string{
		"send 700", "acked 700", "send 701", "acked 701",
		"start 700", "failed 700", "start 701", "done 701", "start 700", "done 700",
	}, got)
}

package history

import "slices"

// Shrink returns a part of h, as short as it can find, in which Check still
// finds v. It removes whole messages, failed calls and background events. It
// never removes the success of a message that stays, which would invent a loss.
func Shrink(h *History, v Violation) []Event {
	s := shrinker{History: *h, want: v}
	s.Events = nil
	for _, e := range h.Events {
		if e.Key == v.Key && (e.Kind != Injected || e.ID == "") || e.Key == "" && !e.aboutMessage() {
			s.Events = append(s.Events, e)
		}
	}
	s.reduce(messagesAndBackground)
	s.reduce(failedCalls)
	return s.Events
}

type shrinker struct {
	History
	want Violation
}

// reduce removes ever smaller runs of the groups of events that split finds.
func (s *shrinker) reduce(split func(*History) [][]int) {
	all, groups := s.Events, split(&s.History)
	removed := make([]bool, len(all))
	for size := (len(groups) + 1) / 2; size > 0; size = min(size/2, (len(groups)+1)/2) {
		for from := 0; from < len(groups); {
			to := min(from+size, len(groups))
			trial := slices.Clone(removed)
			for _, i := range slices.Concat(groups[from:to]...) {
				trial[i] = true
			}
			if s.adopt(all, trial) {
				removed, groups = trial, slices.Delete(groups, from, to)
			} else {
				from = to
			}
		}
	}
}

// adopt keeps the events that are not removed if they still show the violation.
func (s *shrinker) adopt(all []Event, removed []bool) bool {
	trial := s.History
	trial.Events = nil
	for i := range all {
		if !removed[i] {
			trial.Events = append(trial.Events, all[i])
		}
	}
	if !slices.Contains(Check(&trial), s.want) {
		return false
	}
	s.History = trial
	return true
}

func messagesAndBackground(h *History) [][]int {
	var groups [][]int
	number := map[string]int{}
	for i := range h.Events {
		e := &h.Events[i]
		if n, known := number[e.ID]; known && e.aboutMessage() {
			groups[n] = append(groups[n], i)
			continue
		}
		if e.aboutMessage() {
			number[e.ID] = len(groups)
		}
		groups = append(groups, []int{i})
	}
	return groups
}

func failedCalls(h *History) [][]int {
	var groups [][]int
	for _, k := range newIndex(h).keys {
		for _, c := range k.calls {
			// The first failure stays: it is often why the message went astray.
			if c.end != never && c.end != c.failed && h.Events[c.end].Kind == Failed {
				groups = append(groups, []int{c.start, c.end})
			}
		}
	}
	return groups
}

package rabbitmq

import (
	"context"

	"github.com/orderedmq/orderedmq/internal/wait"
)

// rollCall is how long living members get to restore their slots.
const rollCall = 3 * pollInterval

// roster spreads a group's partitions over its members, which the broker would
// all give to the first. Each of n members holds one of the slots 0 to n-1, and
// slot s reads the partitions p for which p mod n is s. While members disagree,
// a partition stays with the one that has it.
type roster struct {
	member *member
	census census
	slot   int
	mark   *mark // nil without a slot
}

func newRoster(m *member) *roster {
	return &roster{member: m, census: census{link: m.link, group: m.group, tallies: make(chan tally)}}
}

// next waits for the next count, and returns which partitions are the member's.
func (r *roster) next(ctx context.Context) (func(partition int) bool, error) {
	n, err := r.census.next(ctx)
	if err != nil {
		return nil, err
	}
	if r.mark != nil {
		held, err := r.mark.take() // It restores a mark that a roll call erased.
		if err != nil {
			return nil, err
		}
		if !held || r.slot >= n {
			r.leave()
		}
	}
	if r.mark == nil {
		if err := r.findSlot(ctx, n); err != nil {
			return nil, err
		}
	}
	slot, seated := r.slot, r.mark != nil
	return func(partition int) bool { return seated && partition%n == slot }, nil
}

// findSlot takes a slot below n. If none is free, a holder has died: it erases
// them all, and takes the one that nobody restores.
func (r *roster) findSlot(ctx context.Context, n int) error {
	if err := r.takeFreeSlot(n); err != nil || r.mark != nil {
		return err
	}
	for slot := range n {
		if err := erase(r.member.link, r.member.group.slot(slot)); err != nil {
			return err
		}
	}
	if !wait.Sleep(ctx, rollCall) {
		return context.Cause(ctx)
	}
	return r.takeFreeSlot(n)
}

func (r *roster) takeFreeSlot(n int) error {
	for slot := n - 1; slot >= 0; slot-- { // A newcomer's is the last.
		k := r.member.mark(r.member.group.slot(slot))
		if taken, err := k.take(); taken || err != nil {
			r.slot, r.mark = slot, k
			return err
		}
	}
	return nil
}

// leave gives up the slot.
func (r *roster) leave() {
	if r.mark != nil {
		r.mark.release()
		r.mark = nil
	}
}

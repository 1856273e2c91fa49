package main

import (
	"fmt"
	"io"
	"slices"
	"sync"

	"github.com/orderedmq/orderedmq/ordered"
)

// The steps of an order.
const (
	created   = "CREATED"
	paid      = "PAID"
	shipped   = "SHIPPED"
	completed = "COMPLETED"
)

var lifecycle = []string{created, paid, shipped, completed}

// hastyOrder is shipped before it is paid. The library keeps the order in which
// events were sent; whether that order makes sense is for the shop to say.
const hastyOrder = "order-hasty"

// shop is a state machine for each order.
type shop struct {
	mu     sync.Mutex // Different orders are handled at the same time.
	out    io.Writer
	orders map[string]order
	events int
}

type order struct {
	seen     []string
	rejected bool
}

func newShop(out io.Writer) *shop { return &shop{out: out, orders: map[string]order{}} }

// apply takes an order one step on, and returns how many events the shop has seen.
func (s *shop) apply(id, step string) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	o, remark := s.orders[id], ""
	switch {
	case o.rejected:
		remark = "  ignored: the order was rejected"
	case slices.Index(lifecycle, step) != len(o.seen):
		o.rejected = true
		remark = fmt.Sprintf("  rejected: it cannot follow %v", o.seen)
	}
	o.seen = append(o.seen, step)
	s.orders[id] = o
	s.events++
	fmt.Fprintf(s.out, "%-12s %s%s\n", id, step, remark)
	return s.events
}

// audit compares what the shop saw with what was sent.
func (s *shop) audit(events []ordered.Message) error {
	sent := map[string][]string{}
	for _, e := range events {
		sent[e.Key] = append(sent[e.Key], e.Tag)
	}
	rejected := 0
	for id, steps := range sent {
		o := s.orders[id]
		if !slices.Equal(o.seen, steps) {
			return fmt.Errorf("%s was sent as %v, but handled as %v", id, steps, o.seen)
		}
		if o.rejected != (id == hastyOrder) {
			return fmt.Errorf("%s got the wrong verdict for %v", id, steps)
		}
		if o.rejected {
			rejected++
		}
	}
	_, err := fmt.Fprintf(s.out, "OK: %d events, each handled in its order's sequence; %d orders completed, %d rejected\n",
		s.events, len(sent)-rejected, rejected)
	return err
}

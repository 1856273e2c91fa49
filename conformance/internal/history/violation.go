package history

import "time"

// Guarantee names one of the library's promises.
type Guarantee string

// The guarantees.
const (
	Durable     Guarantee = "durable"
	Ordered     Guarantee = "ordered"
	Serial      Guarantee = "serial"
	Independent Guarantee = "independent"
	Clean       Guarantee = "clean"
	Once        Guarantee = "once"
	Bounded     Guarantee = "bounded"
	Faithful    Guarantee = "faithful"
)

// Guarantees lists them all, in the order of the documentation.
var Guarantees = []Guarantee{Durable, Ordered, Serial, Independent, Clean, Once, Bounded, Faithful}

// Problem is one way to break a guarantee.
type Problem struct {
	Guarantee Guarantee `json:"guarantee"`
	Name      string    `json:"problem"`
}

var (
	lostMessage    = Problem{Durable, "lost message"}
	gap            = Problem{Ordered, "gap"}
	inversion      = Problem{Ordered, "inversion"}
	movedKey       = Problem{Ordered, "key on two partitions"}
	overlap        = Problem{Serial, "overlapping calls"}
	twoOwners      = Problem{Serial, "two owners"}
	lapsedOwner    = Problem{Serial, "calls without ownership"}
	starved        = Problem{Independent, "starved key"}
	repeat         = Problem{Clean, "repeat"}
	repeatedEffect = Problem{Once, "repeated effect"}
	missingEffect  = Problem{Once, "missing effect"}
	strayEffect    = Problem{Once, "effect of a message that did not succeed"}
	effectOrder    = Problem{Once, "effects out of order"}
	merged         = Problem{Once, "distinct messages merged"}
	appliedAndDead = Problem{Once, "both applied and dead"}
	unbounded      = Problem{Bounded, "limit exceeded"}
	altered        = Problem{Faithful, "altered content"}
	invented       = Problem{Faithful, "message that nobody sent"}
	refusedAppears = Problem{Faithful, "refused message appears"}
	unfiltered     = Problem{Faithful, "filtered message handled"}
)

// Violation is one breach of a guarantee.
type Violation struct {
	Problem
	Key string `json:"key,omitempty"`
	ID  string `json:"id,omitempty"`
	// Time is that of the event at which the breach shows.
	Time   time.Duration `json:"time_ns"`
	Detail string        `json:"detail"`
}

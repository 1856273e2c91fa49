// Package history records what happened in a run, and judges it. The checker
// is a pure function of the record: it knows no broker, clock or goroutine.
package history

import (
	"fmt"
	"time"
)

// History is the record of one run.
type History struct {
	// Events are in the order in which they happened.
	Events []Event
	// Stored says that the handler ran under dedup.Once. A call is then only
	// an attempt, and the Effect events tell which attempts were committed.
	Stored bool
	// Sequenced says that Seq, not the order of sending, orders a key.
	Sequenced bool
	// Unfinished says that the run was cut short, so that what is missing from
	// it need not be lost.
	Unfinished bool
}

// Kind is what an event reports.
type Kind string

// A send begins with Send or SendFiltered and ends in one of three ways.
const (
	Send Kind = "send"
	// SendFiltered is the send of a message that the group's filter rejects.
	SendFiltered Kind = "send filtered"
	Acked        Kind = "acked"
	Refused      Kind = "refused"
	Unknown      Kind = "unknown"
)

// A handler call begins with Start and ends in one of three ways, unless its
// process dies.
const (
	Start     Kind = "start"
	Done      Kind = "done"
	Failed    Kind = "failed"
	Discarded Kind = "discarded"
)

// A consumer's claim on a partition begins with Claimed. It is
// Released if its drain finished, and otherwise Lost, unless its process dies.
const (
	Claimed  Kind = "claimed"
	Released Kind = "released"
	Lost     Kind = "lost"
)

const (
	// Injected says that a fault fired.
	Injected Kind = "fault"
	// Deadline says that every key without a Poison or Block fault has had
	// the time to finish.
	Deadline Kind = "deadline"
	// Sample is a measurement that must not exceed its limit.
	Sample Kind = "sample"
	// Effect is an entry of the store at the end, in its order of commit.
	Effect Kind = "effect"
	// Dead is a message found in the dead-letter topic.
	Dead Kind = "dead letter"
)

// Event is one entry of a history. Each kind uses only some of the fields.
type Event struct {
	Time time.Duration `json:"time_ns"`
	Kind Kind          `json:"kind"`
	// Node is the producer or consumer. A name is never used twice.
	Node string `json:"node,omitempty"`
	Key  string `json:"key,omitempty"`
	ID   string `json:"id,omitempty"`
	Seq  uint64 `json:"seq,omitempty"`
	// Sum is a digest of the message's content, without its key and id.
	Sum uint64 `json:"sum,omitempty"`
	// Claim numbers the claims of one node from 1.
	Claim     int `json:"claim,omitempty"`
	Partition int `json:"partition,omitempty"`
	// Lapsed says that the claim's lease had ended. If it is not set, the
	// lease is known to have held at Time.
	Lapsed bool   `json:"lapsed,omitempty"`
	Fault  Fault  `json:"fault,omitempty"`
	Note   string `json:"note,omitempty"`
	Value  int64  `json:"value,omitempty"`
	Limit  int64  `json:"limit,omitempty"`
}

// Describe returns the event without its time and node, safe for a terminal.
func (e *Event) Describe() string {
	s := string(e.Kind)
	switch e.Kind { //nolint:exhaustive // The others have nothing to add.
	case Injected:
		s += ": " + string(e.Fault)
	case Sample:
		s += fmt.Sprintf(": %d, limit %d", e.Value, e.Limit)
	case Claimed, Released, Lost:
		s += fmt.Sprintf(" partition %d", e.Partition)
	}
	if e.ID != "" {
		s += fmt.Sprintf(" %.40q", e.ID)
	}
	if e.Kind == Start {
		s += fmt.Sprintf(" from partition %d", e.Partition)
	}
	if e.Lapsed {
		s += ", lease over"
	}
	if e.Note != "" {
		s += fmt.Sprintf(" %.120q", e.Note)
	}
	return s
}

// Fault names something that a run does to the system on purpose.
type Fault string

// The faults.
const (
	HandlerError Fault = "handler error"
	HandlerPanic Fault = "handler panic"
	HandlerHang  Fault = "handler hang"
	Interrupt    Fault = "interrupted call"
	Poison       Fault = "poison message"
	Block        Fault = "blocked key"
	Backlog      Fault = "backlog"
	HotKey       Fault = "hot key"
	TwoProducers Fault = "two producers"
	CancelSend   Fault = "cancelled send"
	Resend       Fault = "resend"
	OddContent   Fault = "odd content"
	EarlyArrival Fault = "early arrival"
	Move         Fault = "move"
	Rollback     Fault = "rollback"

	Join  Fault = "join"
	Leave Fault = "clean stop"
	Kill  Fault = "kill"
	// Freeze stops a process until another has taken over its partitions.
	Freeze Fault = "freeze"
	// Abort and Zombie stand in for Kill and Freeze within one process.
	Abort  Fault = "simulated crash"
	Zombie Fault = "simulated freeze"

	Cut         Fault = "connection cut"
	Delay       Fault = "connection delayed"
	Silence     Fault = "connection silent"
	DropReply   Fault = "reply dropped"
	LateSend    Fault = "late send"
	BrokerKill  Fault = "broker kill"
	StoreOutage Fault = "store outage"
	CommitCut   Fault = "cut at commit"
)

// severs reports whether the fault can end a claim before its owner can know,
// repeat a send, or undo a commit that the broker never confirms.
func (f Fault) severs() bool {
	return f == Cut || f == DropReply || f == LateSend || f == BrokerKill
}

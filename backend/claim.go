package backend

import "context"

// Member is one consumer in a group.
type Member struct {
	Topic Topic
	Group string

	// Joined is told whether the member is in touch with its group, even if it
	// has no partition. Calls do not overlap, and may repeat a value.
	Joined func(bool)

	// Own consumes a partition until its lease is revoked or lost. The driver
	// calls it on a new goroutine for each claim, once the start position is
	// fixed, and releases the partition when it returns. Two claims on one
	// partition are never valid at once, in any process. If the partition is
	// still the member's afterwards, the driver offers a new claim, which
	// starts from what was committed.
	Own func(Claim)
}

// Claim is the exclusive ownership of one partition.
type Claim struct {
	Partition int
	// Log names the partition's log for good, and differs for a recreated
	// topic where the broker can tell. With a position, it identifies a message
	// that has no id. It is empty if positions last only as long as the claim.
	Log string
	// Capacity is how many uncommitted records the broker hands out before it
	// waits for a commit, or 0 for no limit.
	Capacity int
	Lease    *Lease
	Cursor   Cursor
}

// Cursor reads a claimed partition and records progress in it. Its methods may
// run concurrently with each other, but not with themselves. After an error
// that is not [Fatal], the engine calls again for as long as the lease holds.
type Cursor interface {
	// Fetch waits for the next records, stores them in dst in order, and
	// returns their number, which may be 0. Their sizes add up to at most
	// bytes, except that the first may be of any size.
	//
	// The records' content belongs to the engine from then on. Bodies may
	// share a buffer, with their capacity clipped. What the driver reads ahead
	// is bounded in bytes.
	Fetch(ctx context.Context, dst []Record, bytes int) (int, error)

	// Commit records that all records up to and including position through are
	// settled, except those at the ascending positions in except. Each commit
	// covers all that the one before it did.
	//
	// A driver that cannot store the exceptions stores the progress before the
	// first one, and reports that the commit was not exact.
	Commit(ctx context.Context, through int64, except []int64) (exact bool, err error)

	// Newest returns the position of the partition's last record, or -1 if
	// Fetch has returned them all. It may be an estimate if Claim.Log is empty.
	Newest(ctx context.Context) (int64, error)
}

// Record is a message in a partition.
type Record struct {
	// Message has the broker's native key, id, tag and time if another client
	// sent it. Key and ID may then be empty.
	Message
	// Pos is not negative and grows within a claim, not always by one.
	Pos int64
	// PackEnd, if above Pos, is the position of the last of a run of records
	// that the broker can only commit together. A drain finishes the run.
	PackEnd int64
	// Void marks a position with nothing to handle, such as a transaction
	// marker, so that commits can pass it.
	Void bool
}

package kafka

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	kafkago "github.com/segmentio/kafka-go"
	"github.com/segmentio/kafka-go/protocol/offsetcommit"

	"github.com/orderedmq/orderedmq/backend"
	"github.com/orderedmq/orderedmq/backend/kafka/internal/progress"
	"github.com/orderedmq/orderedmq/internal/wait"
)

const (
	// maxMetadata is the default of the broker's offset.metadata.max.bytes.
	maxMetadata = 4096
	// maxCommits keeps a request's commits within one batch of the broker's log.
	maxCommits = 128
	// commitPause is how long a commit waits for a rebalance to finish.
	commitPause = 10 * time.Millisecond
)

var errNotOwner = errors.New("the partition is no longer this member's")

// commit is one partition's request to commitLoop.
type commit struct {
	partition int32
	lease     *backend.Lease
	offset    int64
	metadata  string
	done      chan error // Nil if nobody waits for the outcome.
}

func (c *commit) finish(err error) {
	if c.done != nil {
		c.done <- err
	}
}

// Commit implements [backend.Cursor].
func (c *cursor) Commit(ctx context.Context, through int64, except []int64) (bool, error) {
	start := c.start.Load()
	if start == nil {
		return true, nil // Nothing has been fetched, so nothing is settled.
	}
	// What a predecessor settled beyond through stays settled.
	exact, err := c.commit(ctx, start.With(through, except))
	return exact, c.wrap(err)
}

func (c *cursor) commit(ctx context.Context, settled progress.Progress) (bool, error) {
	for {
		exact, err := c.tryCommit(ctx, settled)
		switch code := codeOf(err); {
		case code == kafkago.OffsetMetadataTooLarge && c.metadataLimit > 0:
			c.metadataLimit /= 2
		case code == kafkago.RebalanceInProgress, code == kafkago.IllegalGeneration:
			if !wait.Sleep(ctx, commitPause) {
				return false, ctx.Err()
			}
		default:
			return exact && err == nil, err
		}
	}
}

func (c *cursor) tryCommit(ctx context.Context, settled progress.Progress) (exact bool, err error) {
	req := &commit{partition: c.partition, lease: c.lease, offset: settled.Offset, done: make(chan error, 1)}
	req.metadata, exact = settled.Metadata(c.member.topic.layout().log(), c.metadataLimit)
	select {
	case c.member.commits <- req:
	case <-c.lease.Lost():
		return false, errNotOwner
	case <-ctx.Done():
		return false, ctx.Err()
	}
	select {
	case err := <-req.done:
		return exact, err
	case <-ctx.Done():
		return false, ctx.Err()
	}
}

// commitLoop sends one request at a time, with all the commits that are waiting.
func (m *member) commitLoop(ctx context.Context) {
	refresh := time.NewTicker(m.conn.session)
	defer refresh.Stop()
	for {
		var batch []*commit
		select {
		case c := <-m.commits:
			batch = append(batch, c)
		case <-refresh.C:
			m.refreshCommits(ctx)
			refresh.Reset(m.conn.session) // A slow refresh must leave room for commits.
			continue
		case <-ctx.Done():
			return
		}
		for waiting := true; waiting && len(batch) < maxCommits; {
			select {
			case c := <-m.commits:
				batch = append(batch, c)
			default:
				waiting = false
			}
		}
		m.sendCommits(ctx, batch)
	}
}

// refreshCommits repeats each claim's latest commit. While a group runs but none
// of its members subscribes to a topic, as in a drain or when only the group's
// other topics are being read, the broker expires that topic's commits by their
// own age. A partition that had long been quiet would then be read again.
func (m *member) refreshCommits(ctx context.Context) {
	m.mu.Lock()
	latest := slices.Collect(maps.Values(m.latest))
	m.mu.Unlock()
	for batch := range slices.Chunk(latest, maxCommits) {
		m.sendCommits(ctx, batch)
	}
}

// rememberLocked makes c the commit that refreshCommits repeats, unless its
// claim is over. It counts even if it fails, since it may have been stored.
func (m *member) rememberLocked(c commit) {
	if m.claims[c.partition] == c.lease {
		c.done = nil
		m.latest[c.partition] = &c
	}
}

// sendCommits checks the leases after it has read the generation. The broker
// takes a commit of the current generation for any partition, owned or not.
func (m *member) sendCommits(ctx context.Context, batch []*commit) {
	m.mu.Lock()
	who := m.identity
	for _, c := range batch {
		m.rememberLocked(*c)
	}
	m.mu.Unlock()
	var sent []*commit
	topic := offsetcommit.RequestTopic{Name: m.Topic.Name}
	for _, c := range batch {
		if !c.lease.Valid() {
			c.finish(errNotOwner)
			continue
		}
		sent = append(sent, c)
		topic.Partitions = append(topic.Partitions, offsetcommit.RequestPartition{
			PartitionIndex: c.partition, CommittedOffset: c.offset, CommittedMetadata: c.metadata,
			CommittedLeaderEpoch: -1, // With 0, a Java consumer rewinds to the first leader's last record.
		})
	}
	if len(sent) == 0 {
		return
	}

	req := &offsetcommit.Request{GroupID: m.Group, GenerationID: who.generation, MemberID: who.id, Topics: []offsetcommit.RequestTopic{topic}}
	codes := map[int32]int16{}
	_, err := ask(ctx, m.coordinator, slowTimeout, req, func(res *offsetcommit.Response) (first int16) {
		for _, topic := range res.Topics {
			for _, p := range topic.Partitions {
				codes[p.PartitionIndex], first = p.ErrorCode, cmp.Or(first, p.ErrorCode)
			}
		}
		return first
	})
	for _, c := range sent {
		if code, answered := codes[c.partition]; answered {
			c.finish(brokerError(code, ""))
		} else {
			c.finish(cmp.Or(err, errMalformed))
		}
	}
}

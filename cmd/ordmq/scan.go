package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/orderedmq/orderedmq/backend"
	"github.com/orderedmq/orderedmq/ordered"
)

const (
	// claimTimeout outlasts the lock that a killed RocketMQ consumer leaves.
	claimTimeout = 90 * time.Second
	scanRecords  = 1024
	scanBytes    = 8 << 20
)

// scanClaims calls visit with each partition of a dead-letter topic in turn, as
// the only member of a group. It works on the driver, since a consumer cannot read
// past a message without settling it, and has no notion of a topic's end.
func scanClaims(ctx context.Context, cfg ordered.Config, t ordered.Topic, group string, visit func(backend.Claim) error) (err error) {
	target, err := cfg.Target()
	if err != nil {
		return err
	}
	conn, err := backend.Open(ctx, target)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, closeSoon(ctx, conn.Close)) }()

	spec := backend.Topic{
		Name: t.Name, Groups: []string{group}, Existing: true, Queues: t.Queues, Exchange: t.Exchange, RoutingKeys: t.RoutingKeys,
	}
	spec.Partitions, err = conn.Declare(ctx, spec)
	if errors.Is(err, backend.ErrConfig) {
		return fmt.Errorf("topic %q, which a consumer with max_attempts or dead_letter creates: %w", t.Name, err)
	}
	if err != nil {
		return err
	}
	spec.Existing = t.Existing

	// Every claim is kept to the end: one that is given back is offered again.
	joined, leave := context.WithCancel(context.WithoutCancel(ctx))
	claims, left := make(chan backend.Claim), make(chan struct{})
	var joinErr error
	go func() {
		defer close(left)
		joinErr = conn.Join(joined, backend.Member{Topic: spec, Group: group, Joined: func(bool) {}, Own: func(c backend.Claim) {
			select {
			case claims <- c:
			case <-joined.Done():
			}
			select {
			case <-joined.Done():
			case <-c.Lease.Lost():
			}
		}})
	}()
	defer func() {
		leave()
		<-left
		err = errors.Join(err, joinErr)
	}()

	for visited := map[int]bool{}; len(visited) < spec.Partitions; {
		select {
		case c := <-claims:
			if !visited[c.Partition] && c.Lease.Valid() {
				visited[c.Partition] = true
				if err := visit(c); err != nil {
					return err
				}
			}
		case <-time.After(claimTimeout):
			return fmt.Errorf("got only %d of the %d partitions of topic %q; is another member of group %q reading it?",
				len(visited), spec.Partitions, t.Name, group)
		case <-left:
			return nil // With joinErr, above.
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}

// fetchNext returns a claim's next records, or none at the end of its partition.
func fetchNext(ctx context.Context, c backend.Claim) ([]backend.Record, error) {
	ctx, cancel := context.WithTimeout(ctx, claimTimeout)
	defer cancel()
	for records := make([]backend.Record, scanRecords); ; {
		if newest, err := c.Cursor.Newest(ctx); err != nil || newest < 0 {
			return nil, err
		}
		if n, err := c.Cursor.Fetch(ctx, records, scanBytes); err != nil || n > 0 {
			return records[:n], err
		}
	}
}

package kafka

import (
	"cmp"
	"context"
	"fmt"
	"sync/atomic"
	"time"
	"unicode/utf8"

	kafkago "github.com/segmentio/kafka-go"
	"github.com/segmentio/kafka-go/protocol"
	"github.com/segmentio/kafka-go/protocol/findcoordinator"
	"github.com/segmentio/kafka-go/protocol/offsetfetch"

	"github.com/orderedmq/orderedmq/backend"
	"github.com/orderedmq/orderedmq/backend/kafka/internal/progress"
)

// coordinator finds, and follows, the broker that manages a group.
type coordinator struct {
	conn    *conn
	group   string
	address atomic.Pointer[string] // Nil when it must be looked up.
}

func (c *conn) coordinator(group string) (*coordinator, error) {
	if group == "" || len(group) > maxNameLength || !utf8.ValidString(group) {
		return nil, fmt.Errorf("kafka: %w: a group's name is 1 to %d bytes of UTF-8", backend.ErrConfig, maxNameLength)
	}
	return &coordinator{conn: c, group: group}, nil
}

// ask makes a round trip to the coordinator. The error covers the code that
// code finds in the response, which is then returned too.
func ask[R protocol.Message](ctx context.Context, co *coordinator, timeout time.Duration, req protocol.Message, code func(R) int16) (res R, err error) {
	address := co.address.Load()
	if address == nil {
		if address, err = co.find(ctx); err != nil {
			return res, err
		}
		co.address.Store(address)
	}
	if res, err = call[R](ctx, co.conn.pool, *address, timeout, req); err == nil {
		err = brokerError(code(res), "")
	}
	if code := codeOf(err); err != nil && ctx.Err() == nil &&
		(code == 0 || code == kafkago.NotCoordinatorForGroup || code == kafkago.GroupCoordinatorNotAvailable) {
		co.address.CompareAndSwap(address, nil)
	}
	return res, err
}

func (co *coordinator) find(ctx context.Context) (*string, error) {
	res, err := callAny[*findcoordinator.Response](ctx, co.conn, &findcoordinator.Request{Key: co.group})
	if err != nil {
		return nil, err
	}
	return new(hostPort(res.Host, res.Port)), brokerError(res.ErrorCode, "")
}

// committed returns the group's progress in those partitions that have any.
func (co *coordinator) committed(ctx context.Context, l *layout, partitions []int32) (map[int32]progress.Progress, error) {
	req := &offsetfetch.Request{GroupID: co.group, Topics: []offsetfetch.RequestTopic{{Name: l.name, PartitionIndexes: partitions}}}
	res, err := ask(ctx, co, quickTimeout, req, func(res *offsetfetch.Response) int16 {
		code := res.ErrorCode
		for _, topic := range res.Topics {
			for _, p := range topic.Partitions {
				code = cmp.Or(code, p.ErrorCode)
			}
		}
		return code
	})
	if err != nil {
		return nil, err
	}
	if len(res.Topics) != 1 || len(res.Topics[0].Partitions) != len(partitions) {
		return nil, errMalformed
	}
	committed := map[int32]progress.Progress{}
	for _, p := range res.Topics[0].Partitions {
		if start, ok := progress.Parse(p.CommittedOffset, p.Metadata, l.log()); ok {
			committed[p.PartitionIndex] = start
		}
	}
	return committed, nil
}

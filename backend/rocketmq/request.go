package rocketmq

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"

	"github.com/apache/rocketmq-client-go/v2/primitive"

	"github.com/orderedmq/orderedmq/backend"
	"github.com/orderedmq/orderedmq/backend/rocketmq/internal/remoting"
)

// peer sends a request to a broker or name server, and returns any reply.
type peer func(context.Context, remoting.Command) (*remoting.Command, error)

// queue is a partition as RocketMQ names it.
type queue = primitive.MessageQueue

// ask returns the reply to a request, or an error unless it was a success.
func ask(ctx context.Context, p peer, code remoting.Code, fields remoting.Fields) (*remoting.Command, error) {
	return accepted(p(ctx, remoting.Command{Code: code, Fields: fields}))
}

// post is [ask] for the requests whose arguments are a JSON body.
func post[T any](ctx context.Context, p peer, code remoting.Code, arguments T) (*remoting.Command, error) {
	body, err := json.Marshal(arguments)
	if err != nil {
		return nil, err
	}
	return accepted(p(ctx, remoting.Command{Code: code, Body: body}))
}

func accepted(reply *remoting.Command, err error) (*remoting.Command, error) {
	if err != nil {
		return nil, cmp.Or(backend.TLSRejection(err), err)
	}
	if reply.Code != remoting.OK {
		return nil, classify(reply.Code, reply.Remark)
	}
	return reply, nil
}

// bareKey matches the unquoted numeric keys in RocketMQ's dialect of JSON.
var bareKey = regexp.MustCompile(`([{,])(\d+):`)

// result decodes the body of a successful reply.
func result[T any](reply *remoting.Command, err error) (T, error) {
	var v T
	if err != nil {
		return v, err
	}
	if err := json.Unmarshal(bareKey.ReplaceAll(reply.Body, []byte(`$1"$2":`)), &v); err != nil {
		return v, fmt.Errorf("unreadable reply: %w", err)
	}
	return v, nil
}

// replyError is a reply other than success.
type replyError struct {
	code   remoting.Code
	remark string
}

func (e *replyError) Error() string { return fmt.Sprintf("RocketMQ code %d: %q", e.code, e.remark) }

func hasCode(err error, code remoting.Code) bool {
	reply, ok := errors.AsType[*replyError](err)
	return ok && reply.code == code
}

var deniedResource = regexp.MustCompile(`no permission to access (\S+)`)

// classify returns the error for a reply. Brokers use one code for several
// causes, so some are told apart by their remark.
func classify(code remoting.Code, remark string) error {
	err := &replyError{code, remark}
	switch {
	case paused(code, remark):
		return err
	case code == remoting.NoPermission, strings.Contains(remark, "AclException"):
		// The rest of the remark may quote the access key.
		if resource := deniedResource.FindStringSubmatch(remark); resource != nil {
			return fmt.Errorf("%w: the access key lacks a right on %q; grant it, or set Existing if the topic is not yours to create",
				backend.ErrAuth, resource[1])
		}
		return fmt.Errorf("%w: the broker rejected the access keys; check the URL's user and password, and the broker's ACL", backend.ErrAuth)
	case code == remoting.NoTopic:
		return fmt.Errorf("%w: the broker no longer has the topic; create it and restart its clients: %w", backend.ErrTopicRecreated, err)
	case code == remoting.NoGroup:
		return fmt.Errorf("%w: create the group with mqadmin updateSubGroup: %w", backend.ErrConfig, err)
	case strings.Contains(remark, "queueId[") && strings.Contains(remark, "is illegal"):
		return fmt.Errorf("%w: the topic has lost queues; restore their number: %w", backend.ErrPartitionCount, err)
	case code == remoting.InvalidParameter, strings.Contains(remark, "conflict with system topic"):
		return fmt.Errorf("%w: %w", backend.ErrConfig, err)
	}
	return err
}

// paused reports whether an operator has switched reading or writing off, which
// is how brokers are taken out for maintenance.
func paused(code remoting.Code, remark string) bool {
	return code == remoting.NoPermission &&
		(strings.Contains(remark, "message is forbidden") || strings.HasPrefix(remark, "subscription group no permission"))
}

func queueFields(q queue) remoting.Fields {
	return remoting.Fields{"topic": q.Topic, "queueId": strconv.Itoa(q.QueueId)}
}

// bound returns a queue's [remoting.MinOffset] or [remoting.MaxOffset]. The
// latter is the offset that the next message will get.
func bound(ctx context.Context, p peer, q queue, which remoting.Code) (int64, error) {
	reply, err := ask(ctx, p, which, queueFields(q))
	if err != nil {
		return 0, err
	}
	return reply.Int("offset")
}

// committed returns the offset at which a group resumes, if it has one.
func committed(ctx context.Context, p peer, q queue, group string) (offset int64, found bool, err error) {
	fields := queueFields(q)
	fields["consumerGroup"], fields["setZeroIfNotFound"] = group, "false"
	reply, err := ask(ctx, p, remoting.QueryOffset, fields)
	if hasCode(err, remoting.NotFound) {
		return 0, false, nil
	}
	if err != nil {
		return 0, false, err
	}
	offset, err = reply.Int("offset")
	return offset, true, err
}

func commit(ctx context.Context, p peer, q queue, group string, offset int64) error {
	fields := queueFields(q)
	fields["consumerGroup"], fields["commitOffset"] = group, strconv.FormatInt(offset, 10)
	_, err := ask(ctx, p, remoting.CommitOffset, fields)
	return err
}

type lockRequest struct {
	Group  string  `json:"consumerGroup"`
	Client string  `json:"clientId"`
	Queues []queue `json:"mqSet"`
}

// lock takes or renews locks for client, and returns those that it holds.
func lock(ctx context.Context, p peer, group, client string, queues ...queue) (map[queue]bool, error) {
	granted, err := result[struct{ LockOKMQSet []queue }](post(ctx, p, remoting.Lock, lockRequest{group, client, queues}))
	held := make(map[queue]bool, len(granted.LockOKMQSet))
	for _, q := range granted.LockOKMQSet {
		held[q] = true
	}
	return held, err
}

// unlock frees those of the locks that client holds.
func unlock(ctx context.Context, p peer, group, client string, queues ...queue) error {
	_, err := post(ctx, p, remoting.Unlock, lockRequest{group, client, queues})
	return err
}

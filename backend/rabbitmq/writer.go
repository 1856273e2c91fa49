package rabbitmq

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/orderedmq/orderedmq/backend"
	"github.com/orderedmq/orderedmq/internal/wait"
)

const (
	// maxLanes bounds a writer's channels, each of which is a process on the broker.
	maxLanes      = 16
	appendTimeout = 30 * time.Second
)

var (
	errNacked = errors.New("RabbitMQ did not take the message: a queue is full or its node is down, " +
		"though other groups' queues may have it")
	errNoConfirm = fmt.Errorf("RabbitMQ did not confirm the message in %v", appendTimeout)
	tooLarge     = regexp.MustCompile(`message size \d+ is larger than (?:configured )?max size (\d+)`)
)

// writer publishes with confirms. The broker goes on taking messages after it
// has refused one, so only a pack can hold several messages of a key.
type writer struct {
	topic       topic
	routingKeys []string
	pack        bool
	frameSize   int
	maxBody     atomic.Int64 // lowered if the broker turns out to take less
	links       *redialer
	lanes       []lane
}

// lane is the state of one route, which has one call of Append at a time.
type lane struct {
	mu      sync.Mutex
	channel *confirmChannel
	table   amqp.Table
	packed  []byte
	sent    []publication
}

// publication is one AMQP message on its way.
type publication struct {
	batch *backend.Batch
	index int // of the message in batch, or whole for a pack
	size  int
	err   error
	// confirm is nil if nothing left. The client's other way to get confirms,
	// NotifyPublish, reports nacks as acks.
	confirm *amqp.DeferredConfirmation
}

const whole = -1

// Writer implements [backend.Conn].
func (c *conn) Writer(ctx context.Context, bt backend.Topic) (backend.Writer, error) {
	t := topic{bt}
	if t.Exchange != "" && len(t.RoutingKeys) == 0 {
		return nil, t.invalid("sending to an Exchange needs RoutingKeys, one for each partition")
	}
	c.mu.Lock()
	durableAt := c.durableAt[t.Name]
	c.mu.Unlock()
	if !wait.Sleep(ctx, time.Until(durableAt)) {
		return nil, context.Cause(ctx)
	}
	frameSize, err := administer(ctx, c, func(l *link) (int, error) { return l.Config.FrameSize, nil })
	if err != nil {
		return nil, err
	}
	w := &writer{
		topic: t, pack: c.pack, frameSize: frameSize,
		links: c.newRedialer("producer " + t.Name), lanes: make([]lane, min(t.Partitions, maxLanes)),
	}
	w.maxBody.Store(int64(c.maxMessageSize))
	for p := range t.Partitions {
		w.routingKeys = append(w.routingKeys, t.routingKey(p))
	}
	return w, nil
}

// Limits implements [backend.Writer].
func (w *writer) Limits() backend.Limits {
	if w.pack {
		return backend.Limits{Messages: packMessages, Bytes: packBytes, Calls: 1, Atomic: true}
	}
	return backend.Limits{Messages: 1024, Bytes: 1 << 20, Calls: 1}
}

// Check implements [backend.Writer].
func (w *writer) Check(m *backend.Message, spare int) error {
	if err := w.checkBody(len(m.Body)); err != nil {
		return err
	}
	return checkProperties(m, spare, w.frameSize)
}

func (w *writer) checkBody(size int) error {
	if limit := w.maxBody.Load(); int64(size) > limit {
		return fmt.Errorf("its body is too large: it has %d bytes, and max_message_size, in the URL or on the broker, is %d", size, limit)
	}
	return nil
}

// Route implements [backend.Writer].
func (w *writer) Route(partition int) int { return partition % len(w.lanes) }

// Close implements [backend.Writer].
func (w *writer) Close(ctx context.Context) error {
	w.links.close(ctx)
	return nil
}

// Append implements [backend.Writer].
func (w *writer) Append(ctx context.Context, batches []backend.Batch) {
	if len(batches) == 0 {
		return
	}
	ln := &w.lanes[w.Route(batches[0].Partition)]
	ln.mu.Lock()
	defer ln.mu.Unlock()
	if err := w.connect(ctx, ln); err != nil {
		for i := range batches {
			batches[i].Err, batches[i].Errs = fmt.Errorf("%w: %w", backend.ErrNotSent, err), nil
		}
		return
	}
	ch := ln.channel
	ctx, cancel := ch.link.withPublishTimeout(ctx)
	defer cancel()

	stop := context.AfterFunc(ctx, ch.link.abort) // Nothing else frees a blocked write.
	ch.link.socket.batch(func() { w.publish(ln, batches) })
	stop()

	w.awaitConfirms(ctx, ln)
	if returned := ch.takeReturned(); len(returned) > 0 {
		w.markUnroutable(ctx, ln, returned)
	}
	for i := range ln.sent {
		ln.sent[i].record()
	}
	clear(ln.sent)
	clear(ln.table)
	ln.sent = ln.sent[:0]
	if ctx.Err() != nil { // Late returns must not be taken for the next call's.
		ln.channel = nil
		ch.link.spawn(func() { _ = ch.Close() })
	}
}

func (w *writer) connect(ctx context.Context, ln *lane) error {
	if ln.channel == nil || ln.channel.IsClosed() {
		ctx, cancel := context.WithTimeout(ctx, appendTimeout)
		defer cancel()
		l, err := w.links.get(ctx)
		if err == nil {
			err = l.checkAlarm()
		}
		if err == nil {
			ln.channel, err = openConfirmChannel(ctx, l)
		}
		if err != nil {
			return err
		}
		ln.table = amqp.Table{}
	}
	return ln.channel.link.checkAlarm()
}

func (w *writer) publish(ln *lane, batches []backend.Batch) {
	for i := range batches {
		b := &batches[i]
		b.Err, b.Errs = nil, nil
		switch {
		case !w.pack:
			for j := range b.Messages {
				w.send(ln, b, j, encode(&b.Messages[j], ln.table))
			}
		case len(b.Messages) == 1:
			w.send(ln, b, whole, encode(&b.Messages[0], ln.table))
		default:
			pack := encodePack(b.Messages, ln.packed[:0])
			ln.packed = pack.Body
			w.send(ln, b, whole, pack)
		}
	}
}

func (w *writer) send(ln *lane, b *backend.Batch, index int, message amqp.Publishing) {
	p := publication{batch: b, index: index, size: len(message.Body)}
	if err := w.checkBody(p.size); err != nil {
		p.err = fmt.Errorf("%w: %w", backend.ErrRefused, err)
	} else {
		p.confirm, p.err = ln.channel.PublishWithDeferredConfirm(w.topic.exchange(), w.routingKeys[b.Partition], true, false, message)
	}
	ln.sent = append(ln.sent, p)
}

func (w *writer) awaitConfirms(ctx context.Context, ln *lane) {
	for i := range ln.sent {
		p := &ln.sent[i]
		if p.confirm == nil {
			if errors.Is(p.err, amqp.ErrClosed) {
				p.err = fmt.Errorf("%w: %w", backend.ErrNotSent, w.explainClosed(ln.channel.reason(), p))
			}
			continue
		}
		if !p.confirm.Acked() {
			select {
			case <-p.confirm.Done():
			case <-ctx.Done():
			}
		}
		switch {
		case p.confirm.Acked():
		case ctx.Err() != nil:
			p.err = context.Cause(ctx)
		case !ln.channel.IsClosed():
			p.err = errNacked
		default:
			reason := ln.channel.reason()
			p.err = w.explainClosed(reason, p)
			// The broker stopped at this message or before it.
			if i == len(ln.sent)-1 && backend.Fatal(p.err) {
				p.err = fmt.Errorf("%w: %w", backend.ErrNotSent, p.err)
			}
		}
	}
}

// explainClosed returns what the closing of its channel means for p.
func (w *writer) explainClosed(reason *amqp.Error, p *publication) error {
	if match := tooLarge.FindStringSubmatch(reason.Reason); match != nil {
		if limit, err := strconv.ParseInt(match[1], 10, 64); err == nil {
			w.maxBody.Store(limit)
		}
		if err := w.checkBody(p.size); err != nil {
			return fmt.Errorf("%w: %w", backend.ErrRefused, err)
		}
	}
	if missing(reason) {
		return topicGone(w.topic.Name, reason)
	}
	return explain(reason)
}

// markUnroutable fails the messages that reached no queue. The broker confirms
// those too, after it has returned them.
func (w *writer) markUnroutable(ctx context.Context, ln *lane, returned map[returnID]bool) {
	t := w.topic
	cause := t.invalid("no group would get the message, and RabbitMQ keeps messages only for groups that exist; " +
		"list the groups in Topic.Groups (--groups), or start a consumer first")
	if t.foreign() {
		cause = t.invalid("exchange %q routes the message to no queue; bind one, or correct RoutingKeys or Queues", t.exchange())
	} else if err := findExchange(ctx, ln.channel.link, t.countMark(t.Partitions)); missing(err) {
		cause = topicGone(t.Name, fmt.Errorf("%w: it no longer has %d partitions", backend.ErrPartitionCount, t.Partitions))
	}
	cause = fmt.Errorf("%w: %w", backend.ErrNotSent, cause)
	for i := range ln.sent {
		p := &ln.sent[i]
		id := returnID{routingKey: w.routingKeys[p.batch.Partition]}
		if p.index != whole || len(p.batch.Messages) == 1 {
			id.key = p.batch.Messages[max(p.index, 0)].Key
		}
		if returned[id] {
			p.err = cause
		}
	}
}

// record stores p's outcome in its batch.
func (p *publication) record() {
	switch {
	case p.err == nil:
	case p.index == whole:
		p.batch.Err = p.err
	default:
		if p.batch.Errs == nil {
			p.batch.Errs = make([]error, len(p.batch.Messages))
		}
		p.batch.Errs[p.index] = p.err
	}
}

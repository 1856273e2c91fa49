package rocketmq

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"time"

	client "github.com/apache/rocketmq-client-go/v2"
	"github.com/apache/rocketmq-client-go/v2/primitive"
	"github.com/apache/rocketmq-client-go/v2/producer"

	"github.com/orderedmq/orderedmq/backend/rocketmq/internal/remoting"
)

// clientRest is how long after a failure the client is left out. It is the
// interval at which the client refreshes its routes.
const clientRest = 30 * time.Second

// errClientUnfit means that nothing was sent, and that the driver's own
// connection should be used.
var errClientUnfit = errors.New("the client cannot reach the broker")

// publisher sends to one broker through rocketmq-client-go. Brokers do not share
// a client, because it dials them under one lock.
//
// A client that has failed is replaced. It would keep a silent connection for
// two minutes and an old route for 30 s, and it edits the routes of a broker
// that is down without a lock.
type publisher struct {
	conn  *conn
	topic string

	mu       sync.Mutex
	current  *instance
	resumeAt time.Time
	stopped  chan struct{} // closed once the last retired client has shut down
}

// instance is one client and its sends, which its shutdown must not overlap.
type instance struct {
	client.Producer
	sends sync.WaitGroup
}

// publish sends an encoded batch, and returns the broker's reply.
func (p *publisher) publish(ctx context.Context, q queue, batch []byte) (*remoting.Command, error) {
	in := p.acquire()
	if in == nil {
		return nil, errClientUnfit
	}
	var (
		reply *remoting.Command
		err   error
		done  = make(chan struct{})
	)
	go func() { // The client ignores the context while it looks up a route or writes.
		defer close(done)
		defer in.sends.Done()
		reply, err = interpret(in.SendSync(ctx, &primitive.Message{Topic: q.Topic, Queue: &q, Batch: true, Body: batch}))
		if err != nil {
			p.retire(in)
		}
	}()
	select {
	case <-done:
		return reply, err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// refusal matches the only form in which the client reports a broker's code.
var refusal = regexp.MustCompile(`(?s)^CODE: (-?\d+), DESC: (.*)$`)

// interpret recovers the broker's reply from what the client made of it.
func interpret(result *primitive.SendResult, err error) (*remoting.Command, error) {
	if err == nil { // The client counts the timeouts as successes.
		switch result.Status {
		case primitive.SendOK:
			return &remoting.Command{Code: remoting.OK}, nil
		case primitive.SendFlushDiskTimeout:
			return &remoting.Command{Code: remoting.FlushTimeout}, nil
		case primitive.SendSlaveNotAvailable:
			return &remoting.Command{Code: remoting.ReplicaMissing}, nil
		default:
			return &remoting.Command{Code: remoting.ReplicaTimeout}, nil
		}
	}
	if match := refusal.FindStringSubmatch(err.Error()); match != nil {
		if code, err := strconv.ParseInt(match[1], 10, 16); err == nil {
			return &remoting.Command{Code: remoting.Code(code), Remark: match[2]}, nil
		}
	}
	if op, ok := errors.AsType[*net.OpError](err); ok && op.Op == "dial" || strings.HasSuffix(err.Error(), "route info not found") {
		return nil, errClientUnfit
	}
	return nil, fmt.Errorf("send: %w", err)
}

// acquire returns the client with one more send counted, or nil while it rests.
func (p *publisher) acquire() *instance {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.current == nil {
		if time.Now().Before(p.resumeAt) {
			return nil
		}
		started, err := p.start()
		if err != nil {
			p.conn.log.Warn("rocketmq: the client did not start; sending without it", "error", err)
			p.resumeAt = time.Now().Add(clientRest)
			return nil
		}
		p.current = &instance{Producer: started}
	}
	p.current.sends.Add(1)
	return p.current
}

// start does no I/O.
func (p *publisher) start() (client.Producer, error) {
	started, err := client.NewProducer(
		producer.WithNameServer(p.conn.clientNameServers()),
		producer.WithCredentials(p.conn.clientCredentials()),
		producer.WithGroupName(producerGroup),
		producer.WithInstanceName(rand.Text()), // Clients of one name share their state.
		// This selector returns Message.Queue. The others choose among the
		// brokers that are up, and so move keys when one is not.
		producer.WithQueueSelector(producer.NewManualQueueSelector()),
		producer.WithRetry(0),
		producer.WithSendMsgTimeout(requestTimeout),
		producer.WithCreateTopicKey(p.topic), // as in sendRequest
	)
	if err != nil {
		return nil, err
	}
	return started, started.Start()
}

// retire shuts in down once its sends have returned, unless that is under way.
func (p *publisher) retire(in *instance) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if in == nil || in != p.current {
		return
	}
	p.current, p.resumeAt = nil, time.Now().Add(clientRest)
	stopped := make(chan struct{})
	p.stopped = stopped
	go func() {
		defer close(stopped)
		in.sends.Wait()
		_ = in.Shutdown() // It never fails.
	}()
}

func (p *publisher) close(ctx context.Context) error {
	p.mu.Lock()
	in := p.current
	p.mu.Unlock()
	p.retire(in)
	p.mu.Lock()
	stopped := p.stopped
	p.mu.Unlock()
	if stopped == nil {
		return nil
	}
	select {
	case <-stopped:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

package kafka

import (
	"bufio"
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/segmentio/kafka-go/sasl"

	"github.com/orderedmq/orderedmq/backend"
)

const (
	// quickTimeout bounds connecting, and requests that a broker answers at once.
	quickTimeout = 5 * time.Second
	// slowTimeout bounds requests that wait for replicas or the controller.
	slowTimeout = 10 * time.Second
	// brokerTimeout is what such requests allow the broker, in milliseconds.
	brokerTimeout = int32(slowTimeout * 8 / 10 / time.Millisecond)
	// maxIdle is below the idle limits of brokers and of common load balancers.
	maxIdle = 3 * time.Minute
)

// pool lends out connections, one for each request in flight, since a broker
// answers a connection's requests in order and some of them block.
type pool struct {
	target    backend.Target
	clientID  string
	mechanism sasl.Mechanism // Nil without SASL; fixed once negotiated.

	mu   sync.Mutex
	idle map[string][]*link // By address, the most recently used last; nil once closed.
}

func newPool(t backend.Target, clientID string) *pool {
	return &pool{target: t, clientID: clientID, idle: map[string][]*link{}}
}

// use runs exchange on a connection to address. An error from exchange closes
// the connection, and so does the end of ctx, which interrupts exchange.
func (p *pool) use(ctx context.Context, address string, timeout time.Duration, exchange func(*link) error) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	l := p.take(address)
	if l == nil {
		var err error
		if l, err = p.connect(ctx, address, p.authenticate); err != nil {
			return err
		}
	}
	if err := l.run(ctx, timeout, exchange); err != nil {
		if ctx.Err() != nil {
			return ctx.Err()
		}
		p.drop(address) // Its siblings would fail too, each after a timeout of its own.
		return fmt.Errorf("broker %s: %w", address, err)
	}
	p.put(address, l)
	return nil
}

// connect opens a connection and runs greet on it.
func (p *pool) connect(ctx context.Context, address string, greet func(context.Context, *link) error) (*link, error) {
	dialCtx, cancel := context.WithTimeout(ctx, quickTimeout)
	defer cancel()
	socket, err := p.target.Dial(dialCtx, address)
	if err != nil {
		return nil, err
	}
	l := &link{socket: socket, in: bufio.NewReader(socket), clientID: p.clientID}
	err = l.run(ctx, quickTimeout, func(l *link) error { return greet(ctx, l) })
	switch rejected := backend.TLSRejection(err); {
	case err == nil:
		return l, nil
	case ctx.Err() != nil:
		return nil, ctx.Err()
	case backend.Fatal(err):
		return nil, fmt.Errorf("broker %s: %w", address, err)
	case rejected != nil:
		return nil, fmt.Errorf("%s: %w", address, rejected)
	default:
		return nil, fmt.Errorf("%w: %s: %w; check that the port is a Kafka listener, and whether it needs tls=true",
			backend.ErrUnreachable, address, err)
	}
}

func (p *pool) take(address string) *link {
	p.mu.Lock()
	defer p.mu.Unlock()
	now := time.Now()
	links := slices.DeleteFunc(p.idle[address], func(l *link) bool {
		stale := now.Sub(l.used) > maxIdle || !l.expires.IsZero() && now.After(l.expires)
		if stale {
			l.close()
		}
		return stale
	})
	if len(links) == 0 {
		delete(p.idle, address)
		return nil
	}
	p.idle[address] = links[:len(links)-1]
	return links[len(links)-1]
}

func (p *pool) put(address string, l *link) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.idle == nil || l.closed.Load() {
		l.close()
		return
	}
	p.idle[address] = append(p.idle[address], l)
}

func (p *pool) drop(address string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, l := range p.idle[address] {
		l.close()
	}
	delete(p.idle, address)
}

func (p *pool) close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, links := range p.idle {
		for _, l := range links {
			l.close()
		}
	}
	p.idle = nil
}

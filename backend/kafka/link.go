package kafka

import (
	"bufio"
	"cmp"
	"context"
	"crypto/tls"
	"encoding/binary"
	"errors"
	"net"
	"sync/atomic"
	"time"

	"github.com/segmentio/kafka-go/protocol"
)

// versions are those of the requests that the driver sends. Every broker from
// 3.1 on has them all.
var versions = map[protocol.ApiKey]int16{
	protocol.ApiVersions:      2,
	protocol.SaslHandshake:    1,
	protocol.SaslAuthenticate: 1,
	protocol.Metadata:         12, // Has topic ids.
	protocol.CreateTopics:     4,
	protocol.DeleteTopics:     3,
	protocol.DescribeConfigs:  1,
	protocol.InitProducerId:   1,
	protocol.Produce:          8,
	protocol.Fetch:            13, // Names the topic by its id, so it cannot read a recreated one.
	protocol.ListOffsets:      5,
	protocol.FindCoordinator:  2,
	protocol.JoinGroup:        5,
	protocol.SyncGroup:        3,
	protocol.Heartbeat:        0, // In later ones, kafka-go takes the error code for the throttle time.
	protocol.LeaveGroup:       2,
	protocol.OffsetCommit:     7,
	protocol.OffsetFetch:      5,
}

const (
	// maxResponse bounds the size of a response.
	maxResponse = 128 << 20
	// timePerByte extends the timeout of a large transfer, down to 250 kB/s.
	timePerByte = 4 * time.Microsecond
)

var errNotKafka = errors.New("the answer is no Kafka response, or is over 128 MiB")

// link is one connection to a broker, with one request at a time.
type link struct {
	socket   net.Conn
	in       *bufio.Reader
	clientID string

	request  int32 // The correlation id of the last one.
	deadline time.Time
	used     time.Time
	expires  time.Time // When to stop relying on the SASL session; zero for never.
	closed   atomic.Bool
}

// run closes the link if exchange fails or ctx ends first.
func (l *link) run(ctx context.Context, timeout time.Duration, exchange func(*link) error) error {
	l.used = time.Now()
	l.deadline = l.used.Add(timeout)
	err := l.socket.SetDeadline(l.deadline)
	if err == nil {
		stop := context.AfterFunc(ctx, l.close)
		if err = exchange(l); stop() && err == nil {
			return nil
		}
	}
	l.close()
	return err
}

func (l *link) close() {
	l.closed.Store(true)
	socket := l.socket
	if secure, ok := socket.(*tls.Conn); ok {
		socket = secure.NetConn() // TLS's farewell can block for seconds.
	}
	_ = socket.Close()
}

// allow extends the deadline by the time that a transfer of size bytes may take.
func (l *link) allow(size int) error {
	if size < 64<<10 {
		return nil
	}
	l.deadline = l.deadline.Add(time.Duration(size) * timePerByte)
	return l.socket.SetDeadline(l.deadline)
}

// send writes a request that was begun with [newRequest].
func (l *link) send(r request) error {
	l.request++
	binary.BigEndian.PutUint32(r, uint32(len(r)-4))
	binary.BigEndian.PutUint32(r[atCorrelationID:], uint32(l.request))
	if err := l.allow(len(r)); err != nil {
		return err
	}
	_, err := l.socket.Write(r)
	return err
}

// await waits for the response and returns its size, without consuming it.
func (l *link) await() (int, error) {
	head, err := l.in.Peek(8)
	if err != nil {
		return 0, err
	}
	size, id := binary.BigEndian.Uint32(head), int32(binary.BigEndian.Uint32(head[4:]))
	if size < 4 || size > maxResponse || id != l.request {
		return 0, errNotKafka
	}
	return 4 + int(size), l.allow(int(size))
}

// exchange sends a request of a flexible version, and has parse read the answer.
func (l *link) exchange(r request, parse func(*response)) error {
	if err := l.send(r); err != nil {
		return err
	}
	size, err := l.await()
	if err != nil {
		return err
	}
	res := response{in: l.in, left: size}
	res.skip(8)
	res.tags()
	parse(&res)
	res.skip(res.left)
	return res.err
}

// receive has kafka-go decode the response to a request.
func receive[R protocol.Message](l *link) (res R, err error) {
	if _, err := l.await(); err != nil {
		return res, err
	}
	_, message, err := protocol.ReadResponse(l.in, res.ApiKey(), versions[res.ApiKey()])
	res, _ = message.(R)
	return res, err
}

// roundTrip has kafka-go encode a request and decode its response.
func roundTrip[R protocol.Message](l *link, req protocol.Message) (res R, err error) {
	l.request++
	if err := protocol.WriteRequest(l.socket, versions[req.ApiKey()], l.request, l.clientID, req); err != nil {
		_, reason := l.in.Peek(1) // A broker that hung up may have left a TLS alert.
		return res, cmp.Or(reason, err)
	}
	return receive[R](l)
}

// call makes a round trip on a pooled connection.
func call[R protocol.Message](ctx context.Context, p *pool, address string, timeout time.Duration, req protocol.Message) (res R, err error) {
	err = p.use(ctx, address, timeout, func(l *link) (err error) {
		res, err = roundTrip[R](l, req)
		return err
	})
	return res, err
}

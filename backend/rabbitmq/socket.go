package rabbitmq

import (
	"bufio"
	"crypto/tls"
	"net"
	"sync"
	"sync/atomic"
	"time"
)

const socketBuffer = 64 << 10

// socket is the transport under a link. It adds what the AMQP client lacks:
// backpressure, one system call for many messages, and a timeout that still
// works while a write is blocked. It hides SetReadDeadline from the client,
// whose own timeout would drop a broker that has merely stopped reading.
type socket struct {
	conn    net.Conn
	silence atomic.Int64 // how long a read may wait, in nanoseconds
	// intake is read-locked by whoever cannot take more deliveries. The client
	// would otherwise queue them in memory without limit.
	intake sync.RWMutex
	in     *bufio.Reader
	failed atomic.Pointer[error] // why reading ended

	mu    sync.Mutex // guards the fields below
	out   *bufio.Writer
	corks int
}

type readerFunc func([]byte) (int, error)

func (f readerFunc) Read(p []byte) (int, error) { return f(p) }

func newSocket(conn net.Conn, silence time.Duration) *socket {
	s := &socket{conn: conn, out: bufio.NewWriterSize(conn, socketBuffer)}
	s.in = bufio.NewReaderSize(readerFunc(s.receive), socketBuffer)
	s.silence.Store(int64(silence))
	return s
}

func (s *socket) Read(p []byte) (int, error) { return s.in.Read(p) }

func (s *socket) receive(p []byte) (int, error) {
	s.intake.Lock()
	deadline := time.Now().Add(time.Duration(s.silence.Load()))
	s.intake.Unlock()
	_ = s.conn.SetReadDeadline(deadline) // Read reports a closed connection.
	n, err := s.conn.Read(p)
	if err != nil {
		failure := err // Keeps err off the heap.
		s.failed.CompareAndSwap(nil, &failure)
		_ = s.Close() // The client cannot shut down while a write is blocked.
	}
	return n, err
}

func (s *socket) Write(p []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	n, err := s.out.Write(p)
	if err == nil && s.corks == 0 {
		err = s.out.Flush()
	}
	return n, err
}

// batch sends everything that write writes together. If that fails, the link
// closes.
func (s *socket) batch(write func()) {
	s.mu.Lock()
	s.corks++
	s.mu.Unlock()
	write()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.corks--
	if s.out.Flush() != nil {
		_ = s.Close()
	}
}

// Close never blocks, so it leaves out the farewell of TLS. AMQP has its own.
func (s *socket) Close() error {
	if secure, ok := s.conn.(*tls.Conn); ok {
		return secure.NetConn().Close()
	}
	return s.conn.Close()
}

package brokers

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net"
	"strconv"
)

const (
	loopback = "127.0.0.1"

	// The ports lie below those that the system gives to outgoing connections,
	// so a node that is down finds its own still free.
	firstPort  = 20000
	blockSize  = 32
	blockCount = 384
)

// A portBlock is a run of free ports. Listening on the first one claims the
// others against every process that uses this package, with no file to clean up.
type portBlock struct {
	claim net.Listener
	last  int
}

func reservePorts() (*portBlock, error) {
	var err error
	for _, block := range rand.Perm(blockCount) {
		var b *portBlock
		if b, err = claimBlock(firstPort + block*blockSize); err == nil {
			return b, nil
		}
	}
	return nil, fmt.Errorf("no %d free ports in a row: %w", blockSize, err)
}

func claimBlock(first int) (*portBlock, error) {
	claim, err := net.Listen("tcp", address(first))
	if err != nil {
		return nil, err
	}
	for port := first + 1; port < first+blockSize; port++ {
		trial, err := net.Listen("tcp", address(port))
		if err != nil {
			_ = claim.Close()
			return nil, err
		}
		_ = trial.Close()
	}
	return &portBlock{claim: claim, last: first}, nil
}

// take returns the next port. A block has enough for maxNodes of any kind.
func (b *portBlock) take() int {
	b.last++
	return b.last
}

func (b *portBlock) release() error { return b.claim.Close() }

func address(port int) string { return net.JoinHostPort(loopback, strconv.Itoa(port)) }

func accepts(ctx context.Context, port int) bool {
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", address(port))
	return err == nil && conn.Close() == nil
}

package kafka

import (
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"strconv"

	"github.com/google/uuid"
	"github.com/segmentio/kafka-go/protocol"

	"github.com/orderedmq/orderedmq/backend"
)

// cluster is what a broker says about the cluster and some of its topics.
type cluster struct {
	brokers    map[int32]string
	controller string
	topics     map[string]*layout
}

// layout says where a topic's partitions are. It does not change once made.
type layout struct {
	name    string
	id      uuid.UUID
	leaders []leader // By partition.
	err     error    // Why the topic cannot be used.
}

type leader struct {
	node    int32
	epoch   int32
	address string // Empty while the partition has no leader.
}

// log returns the topic's id as Kafka's tools print it.
func (l *layout) log() string { return base64.RawURLEncoding.EncodeToString(l.id[:]) }

// trails reports whether other, which may be nil, is a later view of l's topic.
func (l *layout) trails(other *layout) bool {
	if other == nil || other.id != l.id || len(other.leaders) != len(l.leaders) {
		return false
	}
	for partition, leader := range l.leaders {
		if other.leaders[partition].epoch > leader.epoch {
			return true
		}
	}
	return false
}

func errNoLeader(partition int) error {
	return fmt.Errorf("%w: partition %d has no leader; check the brokers that hold it", backend.ErrUnreachable, partition)
}

// askAny calls ask for one broker after another until one answers, starting
// with the one that answered last, so that successive answers agree.
func (c *conn) askAny(ctx context.Context, ask func(address string) error) error {
	c.mu.Lock()
	addresses := slices.Concat([]string{c.answers}, c.brokers, c.seeds)
	c.mu.Unlock()
	var errs []error
	for i, address := range addresses {
		if address == "" || slices.Contains(addresses[:i], address) {
			continue
		}
		err := ask(address)
		if err == nil {
			if i > 0 { // Otherwise it could undo a crossCheck.
				c.prefer(address)
			}
			return nil
		}
		if errs = append(errs, err); ctx.Err() != nil || backend.Fatal(err) {
			break
		}
	}
	return errors.Join(errs...)
}

func (c *conn) prefer(address string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.answers = address
}

// callAny makes a round trip to whichever broker answers.
func callAny[R protocol.Message](ctx context.Context, c *conn, req protocol.Message) (res R, err error) {
	err = c.askAny(ctx, func(address string) (err error) {
		res, err = call[R](ctx, c.pool, address, quickTimeout, req)
		return err
	})
	return res, err
}

// metadata asks about the cluster and the given topics, and creates none.
func (c *conn) metadata(ctx context.Context, topics ...string) (cluster, error) {
	var m cluster
	err := c.askAny(ctx, func(address string) (err error) {
		m, err = c.metadataFrom(ctx, address, topics...)
		return err
	})
	if err != nil {
		return cluster{}, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.brokers = slices.Sorted(maps.Values(m.brokers))
	return m, nil
}

func (c *conn) metadataFrom(ctx context.Context, address string, topics ...string) (m cluster, err error) {
	req := newRequest(nil, protocol.Metadata, c.pool.clientID).noTags().length(len(topics))
	for _, name := range topics {
		req = req.uuid(uuid.Nil).compactString(name).noTags()
	}
	req = req.int8(0).int8(0).noTags() // No automatic creation, no list of permissions.
	err = c.pool.use(ctx, address, quickTimeout, func(l *link) error {
		return l.exchange(req, func(r *response) { m = readMetadata(r) })
	})
	return m, err
}

// crossCheck asks a second broker about a topic, and makes it the one to ask
// first if it knows of later leaders. A broker that is cut off from its cluster
// goes on answering, and naming itself the leader.
func (c *conn) crossCheck(ctx context.Context, known *layout) {
	c.mu.Lock()
	first := c.answers
	others := slices.DeleteFunc(slices.Clone(c.brokers), func(address string) bool { return address == first })
	c.mu.Unlock()
	if len(others) == 0 {
		return
	}
	m, err := c.metadataFrom(ctx, others[0], known.name)
	if err == nil && known.trails(m.topics[known.name]) {
		c.prefer(others[0])
	}
}

// lookup returns a topic's layout, or the broker's reason for having none.
func (c *conn) lookup(ctx context.Context, topic string) (*layout, error) {
	m, err := c.metadata(ctx, topic)
	if err != nil {
		return nil, err
	}
	l := m.topics[topic]
	if l == nil {
		return nil, errMalformed
	}
	return l, l.err
}

func readMetadata(r *response) cluster {
	m := cluster{brokers: map[int32]string{}, topics: map[string]*layout{}}
	r.int32() // Throttle time.
	r.each(func() {
		node, host, port := r.int32(), r.string(), r.int32()
		m.brokers[node] = hostPort(host, port)
		r.skip(r.length()) // Rack.
	})
	r.skip(r.length()) // Cluster id.
	m.controller = m.brokers[r.int32()]
	r.each(func() {
		l := &layout{err: brokerError(r.int16(), ""), name: r.string(), id: r.uuid()}
		r.skip(1) // Whether it is internal.
		leaders := map[int32]leader{}
		r.each(func() {
			r.int16() // An error code that only says why there is no leader.
			partition, node, epoch := r.int32(), r.int32(), r.int32()
			leaders[partition] = leader{node, epoch, m.brokers[node]}
			for range 3 { // All, in-sync and offline replicas.
				r.skip(4 * r.length())
			}
		})
		r.int32() // Permissions.
		for partition := range int32(len(leaders)) {
			l.leaders = append(l.leaders, leaders[partition])
		}
		m.topics[l.name] = l
	})
	return m
}

func hostPort(host string, port int32) string {
	return net.JoinHostPort(host, strconv.Itoa(int(port)))
}

// Package rocketmq is the driver for Apache RocketMQ. Import it for its side
// effect, and open a URL that names the name servers:
//
//	rocketmq://[accessKey:secretKey@]host[:9876][,host...][/namespace][?name=value...]
//
// A partition is one queue on one broker. Messages are published through
// rocketmq-client-go, and consumed under the broker's queue locks, so that an
// orderly listener of another client can share the group. docs/rocketmq.md
// lists the parameters and the wire format.
//
// Importing the package silences rocketmq-client-go's process-wide logger. A
// program that wants its output calls rlog.SetLogger.
package rocketmq

import (
	"context"
	"fmt"
	"log/slog"
	"maps"
	"regexp"
	"slices"
	"sync"
	"time"

	"github.com/apache/rocketmq-client-go/v2/rlog"

	"github.com/orderedmq/orderedmq/backend"
	"github.com/orderedmq/orderedmq/backend/rocketmq/internal/remoting"
)

func init() {
	rlog.SetLogger(silence{})
	backend.Register("rocketmq", open)
}

// conn implements [backend.Conn].
type conn struct {
	*pool
	log         *slog.Logger
	nameServers []string
	namespace   string
	cluster     string
	lockTTL     time.Duration
	maxMessage  int
	listen      bool
	// direct is set if rocketmq-client-go must not open connections: it takes
	// no dialer, and never verifies a certificate.
	direct bool

	mu       sync.Mutex
	declared map[string]layout // by topic; stands in for a missing record
}

func open(ctx context.Context, t backend.Target) (backend.Conn, error) {
	c := &conn{
		pool:       newPool(t),
		log:        t.Logger,
		namespace:  t.Path,
		cluster:    t.Params.String("cluster", ""),
		lockTTL:    t.Params.Duration("lock_ttl", time.Minute, time.Second),
		maxMessage: t.Params.Int("max_message_bytes", 4<<20, 64<<10, remoting.MaxFrame-1<<20),
		listen:     t.Params.Choice("consume", "pull", "listener") == "listener",
		direct:     t.TLS != nil || t.Dialer != nil,
		declared:   map[string]layout{},
	}
	err := t.Params.Err()
	if err != nil {
		return nil, err
	}
	if c.nameServers, err = t.Addresses("9876"); err != nil {
		return nil, err
	}
	switch {
	case c.listen && c.direct:
		return nil, fmt.Errorf("%w: consume=listener works with neither TLS nor a dialer, because rocketmq-client-go "+
			"opens its own connections and never verifies certificates; remove consume=listener", backend.ErrConfig)
	case (t.Username == "") != (t.Password == ""):
		return nil, fmt.Errorf("%w: give both the access key (as user) and the secret key (as password)", backend.ErrConfig)
	case c.namespace != "" && !validName.MatchString(c.namespace):
		return nil, fmt.Errorf("%w: namespace %q: %s", backend.ErrConfig, c.namespace, nameRule)
	}
	if err := c.greet(ctx); err != nil {
		c.close()
		return nil, err
	}
	return c, nil
}

// greet checks that a name server answers. It shows the keys to a broker too,
// because name servers accept any. A broker that is down is no error here.
func (c *conn) greet(ctx context.Context) error {
	v, err := c.survey(ctx, "")
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, surveyTimeout)
	defer cancel()
	for _, name := range slices.Sorted(maps.Keys(c.candidates(v))) {
		// A producer's goodbye changes nothing, and needs no right.
		_, err := ask(ctx, c.at(v.masters[name]), remoting.Unregister, remoting.Fields{"clientID": "ordmq", "producerGroup": producerGroup})
		if err == nil || backend.Fatal(err) {
			return err
		}
	}
	return nil
}

func (c *conn) Close(context.Context) error {
	c.close()
	return nil
}

const (
	maxTopicName = 127
	maxGroupName = 120
	nameRule     = "RocketMQ allows only letters, digits and _ - | %"
)

var validName = regexp.MustCompile(`^[%|a-zA-Z0-9_-]+$`)

func (c *conn) topicName(name string) (string, error) { return c.qualify("topic", name, maxTopicName) }
func (c *conn) groupName(name string) (string, error) { return c.qualify("group", name, maxGroupName) }

// qualify returns a name as the broker knows it.
func (c *conn) qualify(kind, name string, limit int) (string, error) {
	if !validName.MatchString(name) {
		return "", fmt.Errorf("%w: %s %q: %s", backend.ErrConfig, kind, name, nameRule)
	}
	if c.namespace != "" {
		name = c.namespace + "%" + name
	}
	if len(name) > limit {
		return "", fmt.Errorf("%w: %s %q: RocketMQ allows %d characters", backend.ErrConfig, kind, name, limit)
	}
	return name, nil
}

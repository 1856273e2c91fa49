package backend

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
)

// Driver connects to a broker. It reads its URL parameters and returns
// [Params.Err] before any I/O, then checks that the broker answers and accepts
// the credentials. The context bounds only the call.
type Driver func(ctx context.Context, t Target) (Conn, error)

var (
	driversMu sync.RWMutex
	drivers   = map[string]Driver{}
)

// bundled maps this module's URL schemes to the packages that register them.
var bundled = map[string]string{
	"amqp": "rabbitmq", "amqps": "rabbitmq", "kafka": "kafka", "rocketmq": "rocketmq", "mem": "mem",
}

// Register makes a driver available under a lower-case URL scheme. It panics
// if the scheme is taken.
func Register(scheme string, d Driver) {
	driversMu.Lock()
	defer driversMu.Unlock()
	if _, taken := drivers[scheme]; taken {
		panic("backend: Register called twice for scheme " + scheme)
	}
	drivers[scheme] = d
}

// Open connects through the driver registered for t.Scheme.
func Open(ctx context.Context, t Target) (Conn, error) {
	d, err := lookup(t.Scheme)
	if err != nil {
		return nil, err
	}
	return d(ctx, t)
}

func lookup(scheme string) (Driver, error) {
	driversMu.RLock()
	defer driversMu.RUnlock()
	if d, ok := drivers[scheme]; ok {
		return d, nil
	}
	if pkg, ok := bundled[scheme]; ok {
		return nil, fmt.Errorf(`%w: no driver for %s://; add import _ "github.com/orderedmq/orderedmq/backend/%s"`,
			ErrConfig, scheme, pkg)
	}
	known := maps.Clone(bundled)
	for name := range drivers {
		known[name] = ""
	}
	return nil, fmt.Errorf("%w: unknown URL scheme %q; import the driver that registers it, or use one of %s",
		ErrConfig, scheme, strings.Join(slices.Sorted(maps.Keys(known)), ", "))
}

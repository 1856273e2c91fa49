// Package brokers runs real brokers and stores for tests, without Docker.
//
// It installs each server once into the user's cache folder and starts it on
// free loopback ports with a temporary data folder. Servers and their data go
// away with the process that started them, even if that process is killed.
//
// Tests call [URL] for a server that they share with other tests, and [Private]
// for one that they may kill or reconfigure. Programs call [Start].
package brokers

import (
	"context"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strings"
)

// A Kind is a server product.
type Kind string

// The servers that this package runs.
const (
	RabbitMQ Kind = "rabbitmq"
	Kafka    Kind = "kafka"
	RocketMQ Kind = "rocketmq"
	Redis    Kind = "redis"
	Postgres Kind = "postgres"
	MySQL    Kind = "mysql"
)

// Kinds returns every kind of server.
func Kinds() []Kind { return []Kind{RabbitMQ, Kafka, RocketMQ, Redis, Postgres, MySQL} }

// ParseKind returns the kind with the given name, in any letter case.
func ParseKind(name string) (Kind, error) {
	if kind := Kind(strings.ToLower(name)); slices.Contains(Kinds(), kind) {
		return kind, nil
	}
	return "", fmt.Errorf("brokers: unknown server %q: choose from %v", name, Kinds())
}

// Variable names the environment variable that points [URL] at an existing
// server of this kind, such as ORDMQ_TEST_KAFKA_URL.
func (k Kind) Variable() string { return "ORDMQ_TEST_" + strings.ToUpper(string(k)) + "_URL" }

// DefaultVersion returns the release that [Start] installs unless told otherwise.
// A server that is not written in Java may come from the system instead.
func (k Kind) DefaultVersion() string {
	r, _ := newRelease(k, "", nil) // An unknown kind has none.
	return r.version
}

// Options configures a server. The zero value is one plain node of the default
// version.
type Options struct {
	// Version selects another release, such as "3.13" of RabbitMQ, "3.9" of
	// Kafka or "4.9" of RocketMQ. Other releases of the last two need their
	// full version.
	Version string

	// Nodes is the number of nodes, at most 6. More than one makes a cluster
	// of RabbitMQ, Kafka or Redis (at least 3, without replicas). RocketMQ
	// gets that many independent brokers, and as many name servers.
	Nodes int

	// Sentinel makes Redis a primary with Nodes-1 replicas (one by default),
	// watched by three sentinels under the name [SentinelMaster].
	Sentinel bool

	// Secure adds TLS, users and access rules to a broker; see [Security].
	Secure bool

	// Settings adds to or replaces each node's settings, in the server's own
	// words. For Kafka and RocketMQ, a name that starts with "-D" sets a Java
	// system property.
	Settings map[string]string

	// Progress receives a line for each slow step. Nil discards them.
	Progress io.Writer

	// shortLived prefers a quick start to peak speed.
	shortLived bool
}

const maxNodes = 6

// A product is what differs between the kinds.
type product struct {
	// versions lists the tested releases, the default first.
	versions []string
	// start installs the product, lays out the nodes of s and starts them.
	start                func(ctx context.Context, s *Server) error
	clustered, securable bool
}

func (k Kind) product() product {
	switch k {
	case RabbitMQ:
		return product{versions: []string{"4.2.5", "3.13.7"}, start: startRabbitMQ, clustered: true, securable: true}
	case Kafka:
		return product{versions: []string{"4.4.0", "3.9.1"}, start: startKafka, clustered: true, securable: true}
	case RocketMQ:
		return product{versions: []string{"5.5.1", "4.9.7"}, start: startRocketMQ, clustered: true, securable: true}
	case Redis:
		return product{versions: []string{"8.8.0"}, start: startRedis, clustered: true}
	case Postgres:
		return product{versions: []string{"18.6"}, start: startPostgres}
	case MySQL:
		return product{versions: []string{"9.6.0"}, start: startMySQL}
	}
	return product{}
}

// A release is one version of one kind of server.
type release struct {
	kind    Kind
	version string
	// exact is set if the caller chose the version, which rules out whatever
	// is on PATH.
	exact    bool
	progress io.Writer
}

var versionPattern = regexp.MustCompile(`^\d+(\.\d+)*$`)

func newRelease(kind Kind, version string, progress io.Writer) (release, error) {
	kind, err := ParseKind(string(kind))
	if err != nil {
		return release{}, err
	}
	if version != "" && !versionPattern.MatchString(version) {
		return release{}, fmt.Errorf("brokers: version %q is not numbers and dots", version)
	}
	r := release{kind: kind, version: version, exact: version != "", progress: progress}
	for _, tested := range kind.product().versions {
		if version == "" || strings.HasPrefix(tested, version+".") {
			r.version = tested
			break
		}
	}
	return r, nil
}

func (r release) String() string { return string(r.kind) + "-" + r.version }

func (r release) reportf(format string, args ...any) {
	if r.progress != nil {
		_, _ = fmt.Fprintf(r.progress, "%s: %s\n", r.kind, fmt.Sprintf(format, args...))
	}
}

// resolve fills in the defaults and refuses what the kind cannot do.
func (o Options) resolve(kind Kind) (Options, error) {
	if o.Nodes == 0 {
		o.Nodes = 1
		if o.Sentinel {
			o.Nodes = 2
		}
	}
	p := kind.product()
	switch {
	case o.Nodes < 0 || o.Nodes > maxNodes:
		return o, fmt.Errorf("brokers: Options.Nodes is %d: want 1 to %d", o.Nodes, maxNodes)
	case o.Nodes > 1 && !p.clustered:
		return o, fmt.Errorf("brokers: Options.Nodes is %d: %s runs as one node", o.Nodes, kind)
	case o.Nodes == 2 && kind == Redis && !o.Sentinel:
		return o, fmt.Errorf("brokers: Options.Nodes is %d: a Redis Cluster needs at least 3", o.Nodes)
	case o.Sentinel && kind != Redis:
		return o, fmt.Errorf("brokers: Options.Sentinel is for redis, not %s", kind)
	case o.Secure && !p.securable:
		return o, fmt.Errorf("brokers: Options.Secure is for brokers, not %s", kind)
	}
	return o, nil
}

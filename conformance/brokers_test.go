package conformance_test

import (
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	_ "github.com/orderedmq/orderedmq/backend/all"
	"github.com/orderedmq/orderedmq/conformance"
	"github.com/orderedmq/orderedmq/conformance/brokers"
	_ "github.com/orderedmq/orderedmq/conformance/stores"
)

var realBrokers = []brokers.Kind{brokers.RabbitMQ, brokers.Kafka, brokers.RocketMQ}

// quickTakeover shortens the wait for a dead consumer's successor. On RocketMQ
// that is the server's setting, which its URL states.
var quickTakeover = map[brokers.Kind]string{brokers.RabbitMQ: "heartbeat=2s", brokers.Kafka: "session_timeout=4s"}

func withParams(url string, params ...string) string {
	for _, param := range params {
		switch {
		case param == "":
		case strings.Contains(url, "?"):
			url += "&" + param
		default:
			url += "?" + param
		}
	}
	return url
}

func brokerURL(t *testing.T, kind brokers.Kind, params ...string) string {
	t.Helper()
	return withParams(brokers.URL(t, kind), append(params, quickTakeover[kind])...)
}

// runAll runs the suite, and fails if it left out anything it was not told to.
func runAll(t *testing.T, config conformance.Config, mayOmit ...string) {
	t.Helper()
	config.Log = artifact(t, "clients.log")
	for _, s := range conformance.Run(t, config).Scenarios {
		if len(s.NotTested) > 0 {
			assert.Contains(t, mayOmit, s.Name, "not tested: %v", s.NotTested)
		}
	}
}

// artifact returns a file that go test -artifacts keeps.
func artifact(t *testing.T, name string) io.Writer {
	t.Helper()
	f, err := os.Create(filepath.Join(t.ArtifactDir(), name))
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, f.Close()) })
	return f
}

func TestMem(t *testing.T) {
	conformance.Run(t, conformance.Config{URL: "mem://"})
}

func TestMemWithOffsetCommits(t *testing.T) {
	conformance.Run(t, conformance.Config{URL: "mem://?commit=offset", Profile: conformance.Smoke})
}

// testBroker runs every scenario on PostgreSQL, but for the broker's restart.
func testBroker(t *testing.T, kind brokers.Kind, params ...string) {
	t.Helper()
	runAll(t, conformance.Config{URL: brokerURL(t, kind, params...), Store: brokers.URL(t, brokers.Postgres)}, "broker-restart")
}

// testVariant is testBroker with smaller loads and on Redis, which has no outbox.
func testVariant(t *testing.T, kind brokers.Kind, params ...string) {
	t.Helper()
	t.Parallel()
	runAll(t, conformance.Config{
		URL: brokerURL(t, kind, params...), Store: brokers.URL(t, brokers.Redis), Profile: conformance.Smoke,
	}, "broker-restart", "move")
}

func TestRabbitMQQuorum(t *testing.T)  { testBroker(t, brokers.RabbitMQ) }
func TestRabbitMQClassic(t *testing.T) { testVariant(t, brokers.RabbitMQ, "queue=classic") }
func TestRabbitMQPacked(t *testing.T)  { testVariant(t, brokers.RabbitMQ, "queue=classic", "pack=true") }
func TestKafka(t *testing.T)           { testBroker(t, brokers.Kafka) }
func TestRocketMQ(t *testing.T)        { testBroker(t, brokers.RocketMQ) }

func TestRocketMQListener(t *testing.T) {
	if raceDetector {
		t.Skip("the client's orderly listener has data races of its own")
	}
	// The listener takes no dialer, and only one topic for a group.
	runAll(t, conformance.Config{
		URL: brokerURL(t, brokers.RocketMQ, "consume=listener"), MoveTo: []string{brokerURL(t, brokers.Kafka)},
		Store: brokers.URL(t, brokers.Postgres),
	}, "broker-restart", "network", "partition")
}

func TestEachBrokerOnRedis(t *testing.T) {
	for _, kind := range realBrokers {
		t.Run(string(kind), func(t *testing.T) {
			t.Parallel()
			runAll(t, conformance.Config{
				URL: brokerURL(t, kind), Store: brokers.URL(t, brokers.Redis), Scenarios: []string{"once", "dead-letters"},
			})
		})
	}
}

func TestMoveAcrossBrokers(t *testing.T) {
	t.Parallel()
	runAll(t, conformance.Config{
		URL: brokerURL(t, brokers.RabbitMQ), MoveTo: []string{brokerURL(t, brokers.Kafka), brokerURL(t, brokers.RocketMQ)},
		Store: brokers.URL(t, brokers.Postgres), Scenarios: []string{"move"},
	})
}

func onPrivateBroker(t *testing.T, kind brokers.Kind, config conformance.Config) {
	t.Helper()
	server := brokers.Private(t, kind, brokers.Options{})
	config.URL, config.Broker = withParams(server.URL(), quickTakeover[kind]), server
	runAll(t, config)
}

func TestBrokerRestart(t *testing.T) {
	for _, kind := range realBrokers {
		t.Run(string(kind), func(t *testing.T) {
			t.Parallel()
			onPrivateBroker(t, kind, conformance.Config{Scenarios: []string{"broker-restart"}})
		})
	}
}

func TestFullSizes(t *testing.T) {
	brokers.Extended(t)
	for _, kind := range realBrokers {
		t.Run(string(kind), func(t *testing.T) {
			runAll(t, conformance.Config{
				URL: brokerURL(t, kind), Store: brokers.URL(t, brokers.Redis),
				Profile: conformance.Full, Scenarios: []string{"parking", "sequences"},
			})
		})
	}
}

func TestOtherStores(t *testing.T) {
	brokers.Extended(t)
	stores := map[string]string{"mysql": brokers.URL(t, brokers.MySQL), "sqlite": "sqlite:" + filepath.Join(t.TempDir(), "effects.db")}
	for name, store := range stores {
		t.Run(name, func(t *testing.T) {
			// One at a time, since on SQLite a frozen consumer stops all others.
			for _, scenario := range []string{"once", "dead-letters", "parking", "sequences", "move"} {
				conformance.Run(t, conformance.Config{URL: brokerURL(t, brokers.Kafka), Store: store, Scenarios: []string{scenario}})
			}
		})
	}
}

func TestSoak(t *testing.T) {
	text := os.Getenv("ORDMQ_SOAK")
	if text == "" {
		t.Skip("run `make soak`, or set ORDMQ_SOAK to a time for each broker, such as 10m")
	}
	soak, err := time.ParseDuration(text)
	require.NoError(t, err)
	for _, kind := range realBrokers {
		t.Run(string(kind), func(t *testing.T) {
			onPrivateBroker(t, kind, conformance.Config{Soak: soak, Store: brokers.URL(t, brokers.Postgres), Progress: t.Output()})
		})
	}
}

package config_test

import (
	"encoding/pem"
	"fmt"
	"net/http/httptest"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"

	"github.com/orderedmq/orderedmq/config"
	"github.com/orderedmq/orderedmq/dedup/sqlstore"
	"github.com/orderedmq/orderedmq/ordered"
)

func TestMain(m *testing.M) {
	os.Unsetenv(config.URLVariable) // The developer's own broker is none of these tests' business.
	m.Run()
}

func load(t *testing.T, text string) (*config.File, error) {
	t.Helper()
	t.Chdir(t.TempDir())
	require.NoError(t, os.WriteFile("f.yaml", []byte(text), 0o600))
	return config.Load("f.yaml")
}

func TestFileLoadsHoweverItWasSaved(t *testing.T) {
	data, err := os.ReadFile("testdata/ordmq.yaml")
	require.NoError(t, err)
	clean := string(data)
	windows := strings.ReplaceAll(clean, "\n", "\r\n")
	wide, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(windows)
	require.NoError(t, err)

	for name, text := range map[string]string{
		"clean": clean, "CRLF": windows, "BOM": "\ufeff" + windows, "UTF-16": wide, "markers": "---\n" + clean + "---\n",
	} {
		f, err := load(t, text)
		require.NoError(t, err, name)
		assert.Equal(t, &config.File{
			Broker:   ordered.Config{URL: "mem://shop"},
			Store:    config.Store{URL: "postgres://shop@localhost/shop", SQL: sqlstore.Config{Retention: 48 * time.Hour}},
			Topics:   map[string]ordered.Topic{"orders": {Name: "orders", Partitions: 16, Groups: []string{"audit", "billing"}}},
			Producer: ordered.ProducerConfig{Buffer: 1000},
			Consumers: map[string]config.Consumer{"billing": {Topic: "orders", ConsumerConfig: ordered.ConsumerConfig{
				Group: "billing", Tags: "paid || refunded", Concurrency: 256, HandlerTimeout: 30 * time.Second,
				MaxAttempts: 10, ID: ordered.Source{JSON: "event.id"},
			}}},
		}, f, name)
	}
}

func TestFaultsNameTheirLineAndField(t *testing.T) {
	t.Setenv("SECRET", "hunter2")
	const consumer = "topics:\n  t:\nconsumers:\n  c:\n    topic: t\n    "
	for text, want := range map[string]string{
		"":                                           "f.yaml is empty",
		"- a":                                        "f.yaml:1: top level: want indented lines",
		"store: {}\n---\nstore: {}":                  "f.yaml:2: a second YAML document",
		"broker:\n\turl: x":                          "f.yaml: yaml: line 2: found character that cannot start any token; indent with spaces",
		"\nBroker:\n  url: x":                        "f.yaml:2: Broker: unknown field; known are broker, consumers, producer, store, topics",
		"broker: amqp://u:hunter2@h":                 "f.yaml:1: broker: want indented lines",
		"broker:\n  url: u:${SECRET}":                "f.yaml:2: broker.url: the URL is not scheme://",
		"broker:\n  password: ${ABSENT}":             "f.yaml:2: broker.password: the environment variable ABSENT is not set",
		"broker:\n  password: hunter2${":             "f.yaml:2: broker.password: want ${NAME}",
		"broker:\n  password: *hunter2":              "f.yaml: a value starts with *",
		"broker:\n  password: !hunter2":              "f.yaml:2: broker.password: put text that starts with ! or & in quotes",
		"broker:\n  password: &hunter2":              "f.yaml:2: broker.password: put text that starts with ! or & in quotes",
		"broker:\n  password: !env SECRET":           "f.yaml:2: broker.password: put text that starts with ! or & in quotes",
		"broker:\n  tls:\n    ca: no.pem":            "f.yaml:2: broker.tls: tls_ca: open no.pem",
		"store:\n  url: a\n  url: b":                 "f.yaml:3: store.url: already set in line 2",
		"store:\n  redis: {retention: -1h}":          `f.yaml:2: store.redis.retention: bad value "-1h": it is negative`,
		"producer:\n  buffer: -1":                    `f.yaml:2: producer.buffer: bad value "-1": it is negative`,
		"producer:\n  buffer: ${SECRET}":             `f.yaml:2: producer.buffer: bad value "${SECRET}": want a whole number`,
		"topics:\n  a.b:\n    partitions: 8.5":       `f.yaml:3: topics.a.b.partitions: bad value "8.5"`,
		"topics:\n  t:\n    partitions: 9999":        "f.yaml:3: topics.t.partitions: is 9999, want 1 to 4096",
		"topics:\n  t:\n    groups: a, b":            "f.yaml:3: topics.t.groups: want a list",
		"topics:\n  t:\n    partitioner: crc":        `f.yaml:3: topics.t.partitioner: is "crc", want murmur2`,
		"consumers:\n  c:\n    topic: x":             `f.yaml:3: consumers.c.topic: no topic "x"`,
		"consumers:\n  c:":                           `f.yaml:2: consumers.c.topic: no topic ""`,
		consumer + "concurency: 1":                   "f.yaml:6: consumers.c.concurency: unknown field; known are concurrency,",
		consumer + "drain_timeout: 20":               `f.yaml:6: consumers.c.drain_timeout: bad value "20": want a duration`,
		consumer + "sequenced: maybe":                `f.yaml:6: consumers.c.sequenced: bad value "maybe": want true or false`,
		consumer + "order: global":                   `f.yaml:6: consumers.c.order: is "global", want key or partition`,
		consumer + "dead_letter: {partitions: 9999}": "f.yaml:6: consumers.c.dead_letter.partitions: is 9999",
		strings.Repeat("#", 1<<20+1):                 "larger than 1 MiB",
	} {
		_, err := load(t, text)
		require.ErrorIs(t, err, ordered.ErrConfig, want)
		assert.ErrorContains(t, err, want)
		assert.NotContains(t, err.Error(), "hunter2")
	}
}

func TestVariablesAreNotYAML(t *testing.T) {
	for _, secret := range []string{"", "null", "007", "a: [b\n# ${OTHER} \"'"} {
		t.Setenv("SECRET", secret)
		t.Setenv("N", "010")
		f, err := load(t, "broker:\n  password: ${SECRET}\n  username: a$b$${N}\nproducer:\n  buffer: ${N}")
		require.NoError(t, err)
		assert.Equal(t, ordered.Config{Username: "a$b${N}", Password: secret}, f.Broker)
		assert.Equal(t, 10, f.Producer.Buffer)
	}
}

func TestAnchorsShareSettings(t *testing.T) {
	f, err := load(t, "topics:\n  a: &t {partitions: 3, scope: s}\n  b: *t\n  c: {<<: *t, partitions: 4}")
	require.NoError(t, err)
	assert.Equal(t, ordered.Topic{Name: "b", Partitions: 3, Scope: "s"}, f.Topics["b"])
	assert.Equal(t, ordered.Topic{Name: "c", Partitions: 4, Scope: "s"}, f.Topics["c"])

	text := []byte("topics:\n  t: &t {groups: [" + strings.Repeat("g,", 1000) + "]}\n")
	for i := range 1000 {
		text = fmt.Appendf(text, "  t%d: *t\n", i)
	}
	_, err = load(t, string(text))
	assert.ErrorContains(t, err, "more than 50000 values")
}

func TestURLVariableOverridesTheBroker(t *testing.T) {
	const text = "broker:\n  url: kafka://${ABSENT}\n  username: u\n  password: p\n  tls: {enabled: true}"
	for url, want := range map[string]string{
		"kafka://other":     "u:p true",
		"kafka://v:q@other": "v:q true",
		"amqp://other":      ": false",
	} {
		t.Setenv(config.URLVariable, url)
		f, err := load(t, text)
		require.NoError(t, err)
		assert.Equal(t, url, f.Broker.URL)
		assert.Equal(t, want, fmt.Sprintf("%s:%s %t", f.Broker.Username, f.Broker.Password, f.Broker.TLS != nil))
	}
}

func TestTLSFilesAreBesideTheFile(t *testing.T) {
	server := httptest.NewTLSServer(nil)
	defer server.Close()
	dir := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(dir, "c@ 1.pem"),
		pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw}), 0o600))
	require.NoError(t, os.WriteFile(filepath.Join(dir, "f.yaml"), []byte("broker: {tls: {ca: c@ 1.pem, server_name: n}}"), 0o600))

	f, err := config.Load(filepath.Join(dir, "f.yaml"))
	require.NoError(t, err)
	assert.Equal(t, "n", f.Broker.TLS.ServerName)
	assert.NotNil(t, f.Broker.TLS.RootCAs)
	assert.False(t, f.Broker.TLS.InsecureSkipVerify)
}

// A field added to the engine's settings must load, and be in the manual.
func TestEveryFieldLoadsAndIsDocumented(t *testing.T) {
	manual, err := os.ReadFile("../docs/configuration.md")
	require.NoError(t, err)
	for layout, section := range map[string]reflect.Type{
		"broker: {%s}":                reflect.TypeFor[ordered.Config](),
		"store: {%s}":                 reflect.TypeFor[config.Store](),
		"store: {sql: {%s}}":          reflect.TypeFor[sqlstore.Config](),
		"store: {redis: {%s}}":        reflect.TypeFor[config.Redis](),
		"producer: {%s}":              reflect.TypeFor[ordered.ProducerConfig](),
		"topics: {t: {%s}}":           reflect.TypeFor[ordered.Topic](),
		"consumers: {c: {%s}}":        reflect.TypeFor[config.Consumer](),
		"consumers: {c: {key: {%s}}}": reflect.TypeFor[ordered.Source](),
	} {
		for _, field := range reflect.VisibleFields(section) {
			if name := field.Tag.Get("yaml"); name != "" && name != "-" {
				assert.Contains(t, string(manual), "`"+name+"`")
				if _, err := load(t, fmt.Sprintf(layout, name+": x")); err != nil {
					assert.NotContains(t, err.Error(), "unknown field")
				}
			}
		}
	}
}

// Package config loads the YAML file that describes a broker, its topics, their
// consumers and a store. Programs and the ordmq command read the same file.
//
//	broker:
//	  url: kafka://kafka-1,kafka-2
//	  username: shop
//	  password: ${KAFKA_PASSWORD}
//	topics:
//	  orders: {partitions: 16}
//	consumers:
//	  billing: {topic: orders, concurrency: 256}
//
// docs/configuration.md lists every field.
package config

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/url"
	"os"
	"slices"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"

	"github.com/orderedmq/orderedmq/dedup/sqlstore"
	"github.com/orderedmq/orderedmq/ordered"
)

// URLVariable names the environment variable that overrides a file's broker URL.
const URLVariable = "ORDMQ_URL"

const maxFileBytes = 1 << 20

// File is a checked configuration.
type File struct {
	// Broker is for [ordered.OpenConfig]. Its URL is empty if none was given.
	Broker ordered.Config
	Store  Store `yaml:"store"`
	// Topics are by the name that the file gives them, which is also their
	// default Name. Their Groups include those of the file's consumers.
	Topics   map[string]ordered.Topic `yaml:"topics"`
	Producer ordered.ProducerConfig   `yaml:"producer"`
	// Consumers are by the name that the file gives them, which is also their
	// default Group.
	Consumers map[string]Consumer `yaml:"consumers"`

	tlsParams url.Values // what Broker.TLS was made from
}

// BrokerURL returns the broker's URL with the file's credentials and TLS
// settings written into it, for what takes only a URL. It may hold a password.
func (f *File) BrokerURL() (string, error) {
	target, err := f.Broker.Target()
	if err != nil {
		return "", err
	}
	_, rest, _ := strings.Cut(strings.TrimSpace(f.Broker.URL), "://")
	rest = rest[strings.LastIndex(rest, "@")+1:]
	if f.tlsParams != nil {
		address, query, _ := strings.Cut(rest, "?")
		params, _ := url.ParseQuery(query) // Target has checked it.
		maps.Copy(params, f.tlsParams)
		rest = address + "?" + params.Encode()
	}
	if target.Username+target.Password != "" {
		rest = url.UserPassword(target.Username, target.Password).String() + "@" + rest
	}
	return target.Scheme + "://" + rest, nil
}

// Store describes the database of package dedup. A program opens it with the
// client of its choice, so that this package links none.
type Store struct {
	URL   string          `yaml:"url"`
	SQL   sqlstore.Config `yaml:"sql"`
	Redis Redis           `yaml:"redis"`
}

// Redis converts to redisstore.Config, which describes its fields.
type Redis struct {
	Prefix      string        `yaml:"prefix"`
	Retention   time.Duration `yaml:"retention"`
	ParkedBytes int64         `yaml:"parked_bytes"`
}

// Consumer is a group and the topic that it reads.
type Consumer struct {
	// Topic is a key of [File.Topics].
	Topic string `yaml:"topic"`
	ordered.ConsumerConfig
}

// Load reads a file, with the broker's URL from ORDMQ_URL if that is set. Its
// error lists the faults by line and field, and wraps [ordered.ErrConfig].
func Load(path string) (*File, error) { return LoadWithURL(path, os.Getenv(URLVariable)) }

// LoadWithURL is like [Load], but takes the overriding URL, or none, from rawURL.
// The file's credentials and TLS settings apply to it, unless the file's own URL
// has another scheme.
func LoadWithURL(path, rawURL string) (*File, error) {
	root, err := readYAML(path)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ordered.ErrConfig, err)
	}
	return build(path, root, rawURL)
}

func readYAML(path string) (*yaml.Node, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, maxFileBytes+1))
	if err != nil {
		return nil, err
	}
	if len(data) > maxFileBytes {
		return nil, fmt.Errorf("%s is larger than %d MiB", path, maxFileBytes>>20)
	}
	var root *yaml.Node
	for documents := yaml.NewDecoder(bytes.NewReader(data)); ; {
		var doc yaml.Node
		switch err := documents.Decode(&doc); {
		case errors.Is(err, io.EOF) && root == nil:
			return nil, fmt.Errorf("%s is empty", path)
		case errors.Is(err, io.EOF):
			return root, nil
		case err != nil && strings.Contains(err.Error(), "unknown anchor"): // Its name may be a password.
			return nil, fmt.Errorf("%s: a value starts with * but names no anchor; put it in quotes", path)
		case err != nil && bytes.Contains(data, []byte("\n\t")):
			return nil, fmt.Errorf("%s: %w; indent with spaces, not tabs", path, err)
		case err != nil:
			return nil, fmt.Errorf("%s: %w", path, err)
		case doc.Content[0].ShortTag() == "!!null":
		case root != nil:
			return nil, fmt.Errorf("%s:%d: a second YAML document; remove the ---", path, doc.Line)
		default:
			root = doc.Content[0]
		}
	}
}

// Topic returns the topic that the file has under name.
func (f *File) Topic(name string) (ordered.Topic, error) { return find("topic", f.Topics, name) }

// Consumer returns what [ordered.Client.Consumer] needs for the consumer that
// the file has under name.
func (f *File) Consumer(name string) (ordered.Topic, ordered.ConsumerConfig, error) {
	c, err := find("consumer", f.Consumers, name)
	return f.Topics[c.Topic], c.ConsumerConfig, err
}

func find[T any](kind string, in map[string]T, name string) (T, error) {
	v, found := in[name]
	if !found {
		return v, fmt.Errorf("%w: no %s %q among %q", ordered.ErrConfig, kind, name, slices.Sorted(maps.Keys(in)))
	}
	return v, nil
}

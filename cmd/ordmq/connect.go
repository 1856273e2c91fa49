package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/orderedmq/orderedmq/config"
	"github.com/orderedmq/orderedmq/dedup/redisstore"
	"github.com/orderedmq/orderedmq/internal/storeurl"
	"github.com/orderedmq/orderedmq/ordered"
)

// closeTimeout bounds the tidying up after a command, also after Ctrl-C.
const closeTimeout = 10 * time.Second

var errNoBroker = usageErrorf("no broker: give --url or --config, or set %s", config.URLVariable)

// settings returns the config file, or an empty one, with the flags applied.
func (g *globals) settings() (*config.File, error) {
	url := cmp.Or(g.url, os.Getenv(config.URLVariable))
	if g.configFile == "" {
		return &config.File{Broker: ordered.Config{URL: url}}, nil
	}
	return config.LoadWithURL(g.configFile, url)
}

// brokerURL is for commands that need all about the broker in one string.
func (g *globals) brokerURL() (string, error) {
	file, err := g.settings()
	switch {
	case err != nil:
		return "", err
	case file.Broker.URL == "":
		return "", errNoBroker
	}
	return file.BrokerURL()
}

// connection is an open client and the settings that it came from.
type connection struct {
	*ordered.Client
	file *config.File
}

// withBroker returns the body of a command that needs a broker.
func (g *globals) withBroker(run func(cmd *cobra.Command, c connection, args []string) error) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) error {
		file, err := g.settings()
		if err != nil {
			return err
		}
		if file.Broker.URL == "" {
			return errNoBroker
		}
		file.Broker.Logger = slog.New(slog.NewTextHandler(cmd.ErrOrStderr(), &slog.HandlerOptions{Level: slog.LevelWarn}))
		client, err := ordered.OpenConfig(cmd.Context(), file.Broker)
		if err != nil {
			return err
		}
		err = run(cmd, connection{client, file}, args)
		return errors.Join(err, closeSoon(cmd.Context(), client.Close))
	}
}

func closeSoon(ctx context.Context, closer func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), closeTimeout)
	defer cancel()
	return closer(ctx)
}

// openStore opens the store of a --store flag or of the file, or returns nil.
func openStore(ctx context.Context, file *config.File, url string) (*storeurl.Store, error) {
	options := storeurl.Options{SQL: file.Store.SQL, Redis: redisstore.Config(file.Store.Redis)}
	if url != "" { // A mistyped database or prefix must not get new tables, and pass for an empty store.
		options.SQL.ExistingTables = true
	} else if url = file.Store.URL; url == "" {
		return nil, nil
	}
	return storeurl.Open(ctx, url, options)
}

func parkedIn(store *storeurl.Store, topic ordered.Topic, group string) ordered.Parked {
	return ordered.Parked{Ledger: store.Ledger, Group: group, Topic: cmp.Or(topic.Scope, topic.Name)}
}

// configuredTopic returns what the file says of a topic, by its key or its name.
func configuredTopic(file *config.File, name string) ordered.Topic {
	if t, found := file.Topics[name]; found {
		return t
	}
	for _, key := range slices.Sorted(maps.Keys(file.Topics)) {
		if file.Topics[key].Name == name {
			return file.Topics[key]
		}
	}
	return ordered.Topic{Name: name}
}

// sized gives a topic without a partition count that of the broker, if it exists.
func (c connection) sized(ctx context.Context, t ordered.Topic) (ordered.Topic, error) {
	if t.Partitions != 0 || t.Existing {
		return t, nil
	}
	var err error
	t.Partitions, err = c.Declare(ctx, ordered.Topic{Name: t.Name, Existing: true})
	if errors.Is(err, ordered.ErrConfig) { // It is missing, or has a fault that creating it will report.
		return t, nil
	}
	return t, err
}

// configuredConsumer returns what the file says of a group of a topic. The group
// may be left empty if the file has only one.
func configuredConsumer(file *config.File, topic ordered.Topic, group string) (ordered.ConsumerConfig, error) {
	groups := map[string]ordered.ConsumerConfig{}
	for _, c := range file.Consumers {
		if file.Topics[c.Topic].Name == topic.Name && (group == "" || group == c.Group) {
			groups[c.Group] = c.ConsumerConfig
		}
	}
	switch names := slices.Sorted(maps.Keys(groups)); {
	case len(names) == 1:
		return groups[names[0]], nil
	case group != "":
		return ordered.ConsumerConfig{Group: group}, nil
	case len(names) == 0:
		return ordered.ConsumerConfig{}, usageErrorf("give --group")
	default:
		return ordered.ConsumerConfig{}, usageErrorf("give --group; the config file has %q", names)
	}
}

const (
	groupUsage      = "the consumer `group` (default: the topic's only one in the config file)"
	partitionsUsage = "the topic's partition `count` (default: what it has, or 8 for a new one)"
	storeUsage      = "the `URL` of the group's Redis or SQL store (default: the config file's)"
)

// namedArgs is [cobra.ExactArgs] with a message that says what is wanted.
func namedArgs(names ...string) cobra.PositionalArgs {
	return func(_ *cobra.Command, args []string) error {
		if len(args) < len(names) {
			return fmt.Errorf("%s is missing", names[len(args)])
		}
		if len(args) > len(names) {
			return fmt.Errorf("unexpected argument %q", args[len(names)])
		}
		return nil
	}
}

// newParentCommand returns a command that only holds others. Left to itself,
// cobra would answer a mistyped one with the help text and exit code 0.
func newParentCommand(use, short, long string, children ...*cobra.Command) *cobra.Command {
	cmd := &cobra.Command{
		Use: use, Short: short, Long: long, Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	cmd.AddCommand(children...)
	return cmd
}

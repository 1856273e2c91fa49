package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/orderedmq/orderedmq/ordered"
	"github.com/orderedmq/orderedmq/ordered/admin"
)

// keySource is where stuck keys are found: [ordered.Parked] or [adminClient].
type keySource interface {
	Keys(ctx context.Context) ([]ordered.StuckKey, error)
	Retry(ctx context.Context, key string) error
	Skip(ctx context.Context, key, id string) error
}

// keysFlags holds the flags that the keys commands share.
type keysFlags struct {
	*globals
	group, store, admin string
}

func newKeysCommand(g *globals) *cobra.Command {
	f := &keysFlags{globals: g}
	cmd := newParentCommand("keys", "Find, understand and release stuck and parked keys",
		`Find, understand and release stuck and parked keys.

With --store, or a config file that has one, the commands work on the keys that
the group has parked, whether or not it is running. With --admin, they work on
all stuck keys of one running process, through its admin handler.

A key that a terminal cannot show is printed in quotes with Go's escapes. Give it
back in the same form.`,
		f.newListCommand(), f.newShowCommand(), f.newRetryCommand(), f.newSkipCommand(), f.newAdoptCommand())
	cmd.Example = `  ordmq keys list orders --config ordmq.yaml
  ordmq keys show orders order-7 --group billing --store postgres://localhost/shop
  ordmq keys retry orders order-7 --admin http://localhost:8081/ordmq/`
	flags := cmd.PersistentFlags()
	flags.StringVar(&f.group, "group", "", "the consumer `group` (default: the topic's only one in the config file or the process)")
	flags.StringVar(&f.store, "store", "", storeUsage)
	flags.StringVar(&f.admin, "admin", "", "the `URL` of a running consumer's admin handler")
	cmd.MarkFlagsMutuallyExclusive("store", "admin")
	return cmd
}

// withSource returns the body of a command whose first argument is a topic.
func (f *keysFlags) withSource(run func(cmd *cobra.Command, source keySource, args []string) error) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) error {
		file, err := f.settings()
		if err != nil {
			return err
		}
		topic := configuredTopic(file, args[0])
		if f.admin != "" {
			client, err := newAdminClient(f.admin, topic.Name, f.group)
			if err != nil {
				return err
			}
			return run(cmd, client, args[1:])
		}
		if f.store == "" && file.Store.URL == "" {
			return usageErrorf("give --store, --admin, or a config file that has a store")
		}
		consumer, err := configuredConsumer(file, topic, f.group)
		if err != nil {
			return err
		}
		store, err := openStore(cmd.Context(), file, f.store)
		if err != nil {
			return err
		}
		defer store.Close()
		return run(cmd, parkedIn(store, topic, consumer.Group), args[1:])
	}
}

// withKey returns the body of a command whose arguments are a topic and a stuck key.
func (f *keysFlags) withKey(run func(cmd *cobra.Command, source keySource, k ordered.StuckKey) error) func(*cobra.Command, []string) error {
	return f.withSource(func(cmd *cobra.Command, source keySource, args []string) error {
		keys, err := source.Keys(cmd.Context())
		if err != nil {
			return err
		}
		key := unquoted(args[0])
		i := slices.IndexFunc(keys, func(k ordered.StuckKey) bool { return k.Key == key })
		if i < 0 {
			return fmt.Errorf("key %q is not stuck here; \"ordmq keys list\" shows the keys that are", key)
		}
		return run(cmd, source, keys[i])
	})
}

// unquoted undoes [printable].
func unquoted(arg string) string {
	if s, err := strconv.Unquote(arg); err == nil && strings.HasPrefix(arg, `"`) {
		return s
	}
	return arg
}

func (f *keysFlags) newListCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "list TOPIC",
		Short: "List the stuck keys, longest waiting first",
		Args:  namedArgs("TOPIC"),
		RunE: f.withSource(func(cmd *cobra.Command, source keySource, _ []string) error {
			keys, err := source.Keys(cmd.Context())
			if err != nil {
				return err
			}
			rows := [][]string{{"KEY", "STATE", "FOR", "ATTEMPTS", "BACKLOG", "WHY"}}
			var lines []admin.StuckKey
			for _, k := range keys {
				lines = append(lines, admin.NewStuckKey(k))
				rows = append(rows, []string{k.Key, state(k), age(k.Since), decimal(k.Attempts), decimal(k.Backlog), fmt.Sprintf("%.120s", why(k))})
			}
			if f.json {
				return printJSON(cmd.OutOrStdout(), lines...)
			}
			if len(keys) > 0 {
				return printTable(cmd.OutOrStdout(), rows)
			}
			if f.admin != "" {
				cmd.PrintErrln("no key is stuck in that process")
			} else {
				cmd.PrintErrln("no key is parked for that topic and group; --admin also shows stuck keys that are not parked")
			}
			return nil
		}),
	}
}

func state(k ordered.StuckKey) string {
	switch {
	case k.Missing != 0:
		return "gap"
	case k.Held:
		return "held"
	case k.Error != "":
		return "retrying"
	default:
		return "draining"
	}
}

func why(k ordered.StuckKey) string { return cmp.Or(k.Error, "no failure is recorded") }

func (f *keysFlags) newShowCommand() *cobra.Command {
	var limit uint16
	cmd := &cobra.Command{
		Use:   "show TOPIC KEY",
		Short: "Show why a key is stuck and, from a store, its first messages",
		Args:  namedArgs("TOPIC", "KEY"),
		RunE: f.withKey(func(cmd *cobra.Command, source keySource, k ordered.StuckKey) error {
			var lines []line[*string]
			if parked, inStore := source.(ordered.Parked); inStore && limit > 0 {
				msgs, err := parked.Messages(cmd.Context(), k.Key, int(limit))
				if err != nil {
					return err
				}
				for _, m := range msgs {
					lines = append(lines, newLine(&m))
				}
			}
			out := cmd.OutOrStdout()
			if f.json {
				return printJSON(out, struct {
					admin.StuckKey
					Messages []line[*string] `json:"messages,omitempty"`
				}{admin.NewStuckKey(k), lines})
			}
			return errors.Join(printTable(out, [][]string{
				{"Key:", k.Key},
				{"Partition:", decimal(k.Partition)},
				{"State:", state(k)},
				{"Since:", k.Since.Local().Format(time.RFC3339) + " (" + age(k.Since) + " ago)"},
				{"Message id:", k.ID},
				{"Attempts:", decimal(k.Attempts)},
				{"Backlog:", counted(k.Backlog, "message")},
				{"Parked:", strconv.FormatBool(k.Parked)},
				{"Why:", why(k)},
			}), printJSON(out, lines...))
		}),
	}
	cmd.Flags().Uint16Var(&limit, "messages", 3, "the `number` of parked messages to print")
	return cmd
}

func (f *keysFlags) newRetryCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "retry TOPIC KEY",
		Short: "Have a key's failing message tried again now",
		Args:  namedArgs("TOPIC", "KEY"),
		RunE: f.withKey(func(cmd *cobra.Command, source keySource, k ordered.StuckKey) error {
			if k.Missing != 0 {
				return fmt.Errorf("there is nothing to retry: %s; send it, or skip it", k.Error)
			}
			if err := source.Retry(cmd.Context(), k.Key); err != nil {
				return err
			}
			return f.confirm(cmd, k, "asked for a retry of key "+printable(k.Key))
		}),
	}
}

func (f *keysFlags) newSkipCommand() *cobra.Command {
	var id string
	cmd := &cobra.Command{
		Use:   "skip TOPIC KEY",
		Short: "Give up the one message that a key is stuck on",
		Long: `Give up the one message that a key is stuck on, or the one number that its
sequence is missing. Its effect is never applied. The consumer logs it, and sends
it to the dead-letter topic if it has one.`,
		Args: namedArgs("TOPIC", "KEY"),
		RunE: f.withKey(func(cmd *cobra.Command, source keySource, k ordered.StuckKey) error {
			if cmd.Flags().Changed("id") && unquoted(id) != k.ID {
				return fmt.Errorf("skipped nothing: the key is stuck on message %q", k.ID)
			}
			if err := source.Skip(cmd.Context(), k.Key, k.ID); err != nil {
				return err
			}
			return f.confirm(cmd, k, fmt.Sprintf("skipped message %s of key %s", printable(k.ID), printable(k.Key)))
		}),
	}
	cmd.Flags().StringVar(&id, "id", "", "skip only the message with this `id`, so that repeating the command does no harm")
	return cmd
}

func (f *keysFlags) newAdoptCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "adopt TOPIC KEY SEQ",
		Short: "Record that a sequenced key's messages up to SEQ were handled elsewhere",
		Args:  namedArgs("TOPIC", "KEY", "SEQ"),
		RunE: f.withSource(func(cmd *cobra.Command, source keySource, args []string) error {
			seq, err := strconv.ParseUint(args[1], 10, 64)
			if err != nil {
				return usageErrorf("SEQ is %q, want a whole number", args[1])
			}
			parked, inStore := source.(ordered.Parked)
			if !inStore {
				return usageErrorf("adopt works on a store, not through --admin")
			}
			key := unquoted(args[0])
			if err := parked.Adopt(cmd.Context(), key, seq); err != nil {
				return err
			}
			cmd.PrintErrf("the messages of key %s up to number %d count as handled\n", printable(key), seq)
			return nil
		}),
	}
}

// confirm tells what was done to k, or prints k as it was before.
func (f *keysFlags) confirm(cmd *cobra.Command, k ordered.StuckKey, done string) error {
	if f.json {
		return printJSON(cmd.OutOrStdout(), admin.NewStuckKey(k))
	}
	cmd.PrintErrln(done)
	return nil
}

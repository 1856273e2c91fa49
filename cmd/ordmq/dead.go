package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/orderedmq/orderedmq/backend"
	"github.com/orderedmq/orderedmq/ordered"
)

// deadFlags holds the flags that the dead commands share.
type deadFlags struct {
	*globals
	group, deadTopic string
}

func newDeadCommand(g *globals) *cobra.Command {
	f := &deadFlags{globals: g}
	cmd := newParentCommand("dead", "List and redrive the messages that a group gave up",
		`List and redrive the messages that a group gave up.

TOPIC is the topic that the group consumes. Each key's dead letters come in the
order in which they were given up.`,
		f.newListCommand(), f.newRedriveCommand())
	cmd.Example = `  ordmq dead list orders --group billing
  ordmq dead redrive orders --group billing`
	cmd.PersistentFlags().StringVar(&f.group, "group", "", groupUsage)
	cmd.PersistentFlags().StringVar(&f.deadTopic, "dead-topic", "", "the dead-letter `topic` (default: the config file's, or TOPIC-dead)")
	return cmd
}

// deadLetters is a dead-letter topic as one group reads it.
type deadLetters struct {
	topic  ordered.Topic
	reader string
	// of is the group whose letters count, or empty for all. Groups that share a
	// dead-letter topic each read all of it, and pass over the others' letters.
	of string
}

func (f *deadFlags) locate(c connection, topicName string) (deadLetters, error) {
	topic := configuredTopic(c.file, topicName)
	consumer, err := configuredConsumer(c.file, topic, f.group)
	d := deadLetters{topic: consumer.DeadLetter, reader: consumer.Group, of: consumer.Group}
	d.topic.Name = cmp.Or(f.deadTopic, d.topic.Name, topic.Name+"-dead")
	if groups := d.topic.Groups; len(groups) > 0 && !slices.Contains(groups, consumer.Group) {
		d.reader, d.of = groups[0], "" // It may read for several groups, and must pass over none.
	}
	return d, err
}

func (d deadLetters) parse(records []backend.Record) ([]ordered.DeadLetter, error) {
	var letters []ordered.DeadLetter
	for _, r := range records {
		if r.Void {
			continue
		}
		letter, err := ordered.ParseDeadLetter(r.Message)
		if err != nil {
			return nil, fmt.Errorf("topic %q: %w; \"ordmq consume\" can take such messages out", d.topic.Name, err)
		}
		if d.of == "" || letter.Group == d.of {
			letters = append(letters, letter)
		}
	}
	return letters, nil
}

// deadLine is a dead letter in JSON Lines.
type deadLine struct {
	line[*string]
	Topic    string `json:"topic"`
	Group    string `json:"group"`
	Error    string `json:"error"`
	Attempts int    `json:"attempts"`
}

func (f *deadFlags) newListCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "list TOPIC",
		Short: "List the dead letters that have not been redriven, and leave them in place",
		Args:  namedArgs("TOPIC"),
		RunE: f.withBroker(func(cmd *cobra.Command, c connection, args []string) error {
			dead, err := f.locate(c, args[0])
			if err != nil {
				return err
			}
			ctx := cmd.Context()
			total, capped := 0, false
			err = scanClaims(ctx, c.file.Broker, dead.topic, dead.reader, func(claim backend.Claim) error {
				for fetched := 0; ; {
					if claim.Capacity > 0 && fetched >= claim.Capacity {
						newest, err := claim.Cursor.Newest(ctx)
						capped = capped || newest >= 0
						return err
					}
					records, err := fetchNext(ctx, claim)
					if err != nil || len(records) == 0 {
						return err
					}
					letters, err := dead.parse(records)
					if err = cmp.Or(err, f.print(cmd, letters, total == 0)); err != nil {
						return err
					}
					fetched, total = fetched+len(records), total+len(letters)
				}
			})
			switch {
			case err != nil:
				return err
			case capped:
				return errors.New("the list is incomplete: this broker shows no more without taking some out; " +
					"raise the URL's prefetch parameter, or redrive, which has no such limit")
			case !f.json:
				cmd.PrintErrln(counted(total, "dead letter"))
			}
			return nil
		}),
	}
}

func (f *deadFlags) print(cmd *cobra.Command, letters []ordered.DeadLetter, first bool) error {
	if f.json {
		lines := make([]deadLine, len(letters))
		for i, l := range letters {
			lines[i] = deadLine{newLine(&l.Message), l.Topic, l.Group, l.Error, l.Attempts}
			lines[i].Partition = &l.Partition
		}
		return printJSON(cmd.OutOrStdout(), lines...)
	}
	// The list has no bound, so the columns cannot wait to be measured.
	const layout = "%-24s  %-32s  %-20s  %-8s  %s\n"
	var text []byte
	if first && len(letters) > 0 {
		text = fmt.Appendf(text, layout, "KEY", "ID", "SENT", "ATTEMPTS", "WHY")
	}
	for _, l := range letters {
		text = fmt.Appendf(text, layout,
			printable(l.Key), printable(l.ID), l.Time.UTC().Format(time.RFC3339), decimal(l.Attempts), printable(l.Error))
	}
	_, err := cmd.OutOrStdout().Write(text)
	return err
}

func (f *deadFlags) newRedriveCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "redrive TOPIC",
		Short: "Send the dead letters back to their topic, for the group that gave them up",
		Long: `Send the dead letters back to their topic, for the group that gave them up.

They queue behind their key's newer messages. A letter leaves the list only once
the broker has confirmed it, so the command can be interrupted and run again. It
may then send some letters twice, under the same id.`,
		Args: namedArgs("TOPIC"),
		RunE: f.withBroker(func(cmd *cobra.Command, c connection, args []string) error {
			dead, err := f.locate(c, args[0])
			if err != nil {
				return err
			}
			r := &redrive{
				connection: c, dead: dead,
				producers: map[string]*ordered.Producer{}, sent: map[string]bool{}, origins: map[topicKey]int{},
			}
			progress := newProgress(cmd, "redriving")
			err = scanClaims(cmd.Context(), c.file.Broker, dead.topic, dead.reader, func(claim backend.Claim) error {
				for {
					more, err := r.step(cmd.Context(), claim)
					_ = progress.Set(len(r.sent))
					if !more || err != nil {
						return err
					}
				}
			})
			_ = progress.Finish()
			if f.json {
				return errors.Join(err, printJSON(cmd.OutOrStdout(), map[string]int{"redriven": len(r.sent)}))
			}
			cmd.PrintErrln("redrove", counted(len(r.sent), "dead letter"))
			return err
		}),
	}
}

type redrive struct {
	connection
	dead      deadLetters
	producers map[string]*ordered.Producer // by topic; the client closes them
	sent      map[string]bool              // by new id
	origins   map[topicKey]int             // the partition that each key's first letter came from
}

type topicKey struct{ topic, key string }

// step sends and commits a claim's next letters, and reports whether to go on.
func (r *redrive) step(ctx context.Context, claim backend.Claim) (more bool, err error) {
	records, err := fetchNext(ctx, claim)
	// A letter that this run sent has died again. Going on would never end.
	again := slices.IndexFunc(records, func(record backend.Record) bool { return r.sent[record.ID] })
	if again >= 0 {
		records = records[:again]
	}
	if err != nil || len(records) == 0 {
		return false, err
	}
	letters, err := r.dead.parse(records)
	if err != nil {
		return false, err
	}
	ctx, cancel := context.WithTimeout(ctx, claimTimeout)
	defer cancel()
	if err := r.send(ctx, letters); err != nil {
		return false, err
	}
	_, err = claim.Cursor.Commit(ctx, records[len(records)-1].Pos, nil)
	return again < 0, err
}

func (r *redrive) send(ctx context.Context, letters []ordered.DeadLetter) error {
	byTopic := map[string][]ordered.Message{}
	for _, l := range letters {
		byTopic[l.Topic] = append(byTopic[l.Topic], l.Redrive())
		if _, known := r.origins[topicKey{l.Topic, l.Key}]; !known {
			r.origins[topicKey{l.Topic, l.Key}] = l.Partition
		}
	}
	for name, msgs := range byTopic {
		if r.producers[name] == nil {
			topic := configuredTopic(r.file, name)
			topic.Existing, topic.Groups = true, nil
			if topic.Partitioner == "" { // The default need not be what the topic's producers use.
				topic.PartitionFunc = func(key string, _ int) int { return r.origins[topicKey{name, key}] }
			}
			producer, err := r.Producer(ctx, topic, r.file.Producer)
			if err != nil {
				return err
			}
			r.producers[name] = producer
		}
		if err := r.producers[name].Send(ctx, msgs...); err != nil {
			return err
		}
		for _, m := range msgs {
			r.sent[m.ID] = true
		}
	}
	return nil
}

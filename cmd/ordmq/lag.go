package main

import (
	"context"
	"fmt"
	"io"
	"time"

	"github.com/spf13/cobra"

	"github.com/orderedmq/orderedmq/internal/storeurl"
	"github.com/orderedmq/orderedmq/internal/wait"
	"github.com/orderedmq/orderedmq/ordered"
)

func newLagCommand(g *globals) *cobra.Command {
	var (
		group, storeURL string
		watch           bool
		interval        time.Duration
	)
	cmd := &cobra.Command{
		Use:   "lag TOPIC --group GROUP",
		Short: "Show a group's backlog in each partition",
		Long: `Show how many messages a group has not committed and, given a store, how many it
has parked there. A "+" marks a count that omits what running consumers hold,
which RabbitMQ does not tell.`,
		Example: `  ordmq lag orders --group billing
  ordmq lag orders --config ordmq.yaml --watch`,
		Args: namedArgs("TOPIC"),
		RunE: g.withBroker(func(cmd *cobra.Command, c connection, args []string) error {
			if interval <= 0 {
				return usageErrorf("--interval must be positive")
			}
			ctx, out, topic := cmd.Context(), cmd.OutOrStdout(), configuredTopic(c.file, args[0])
			consumer, err := configuredConsumer(c.file, topic, group)
			if err != nil {
				return err
			}
			store, err := openStore(ctx, c.file, storeURL)
			if err != nil {
				return err
			}
			if store != nil {
				defer store.Close()
			}
			for first := true; first || watch && wait.Sleep(ctx, interval); first = false {
				report, err := readLag(ctx, c, store, topic, consumer.Group)
				if err != nil && !first { // A watch is most wanted during an outage.
					if ctx.Err() == nil {
						printError(cmd, err)
					}
					continue
				}
				if err == nil && g.json {
					err = printJSON(out, report)
				} else if err == nil {
					err = report.print(out, watch)
				}
				if err != nil {
					return err
				}
				if !topic.Existing {
					topic.Partitions = len(report.Partitions) // RabbitMQ then need not search for it again.
				}
			}
			return nil
		}),
	}
	flags := cmd.Flags()
	flags.StringVar(&group, "group", "", groupUsage)
	flags.StringVar(&storeURL, "store", "", storeUsage)
	flags.BoolVarP(&watch, "watch", "w", false, "repeat until Ctrl-C")
	flags.DurationVar(&interval, "interval", 2*time.Second, "the `time` between the reports of --watch")
	return cmd
}

type lagReport struct {
	Time  time.Time `json:"time"`
	Topic string    `json:"topic"`
	Group string    `json:"group"`
	backlog
	// Partitions is indexed by partition.
	Partitions []backlog `json:"partitions"`
}

type backlog struct {
	Lag     int64 `json:"lag"`
	AtLeast bool  `json:"at_least"`
	// Parked is nil without a store.
	Parked *parkedBacklog `json:"parked,omitempty"`
}

type parkedBacklog struct {
	Keys     int   `json:"keys"`
	Messages int64 `json:"messages"`
}

func (p *parkedBacklog) add(k ordered.StuckKey) {
	p.Keys++
	p.Messages += k.Backlog
}

func readLag(ctx context.Context, c connection, store *storeurl.Store, topic ordered.Topic, group string) (lagReport, error) {
	r := lagReport{Time: time.Now(), Topic: topic.Name, Group: group}
	lags, err := c.Lag(ctx, topic, group)
	if err != nil {
		return r, err
	}
	for _, l := range lags {
		r.Lag, r.AtLeast = r.Lag+l.Messages, r.AtLeast || l.AtLeast
		r.Partitions = append(r.Partitions, backlog{Lag: l.Messages, AtLeast: l.AtLeast})
	}
	if store == nil {
		return r, nil
	}
	r.Parked = new(parkedBacklog)
	for p := range r.Partitions {
		r.Partitions[p].Parked = new(parkedBacklog)
	}
	keys, err := parkedIn(store, topic, group).Keys(ctx)
	for _, k := range keys {
		r.Parked.add(k)
		if k.Partition < len(r.Partitions) { // It may be from a topic that this one replaced.
			r.Partitions[k.Partition].Parked.add(k)
		}
	}
	return r, err
}

func (r lagReport) print(w io.Writer, dated bool) error {
	rows := [][]string{{"PARTITION", "LAG"}}
	if r.Parked != nil {
		rows[0] = append(rows[0], "PARKED KEYS", "PARKED MESSAGES")
	}
	for p, b := range r.Partitions {
		rows = append(rows, b.row(decimal(p)))
	}
	if dated {
		if _, err := fmt.Fprintf(w, "\n%s\n", r.Time.Format(time.DateTime)); err != nil {
			return err
		}
	}
	return printTable(w, append(rows, r.row("total")))
}

func (b backlog) row(label string) []string {
	row := []string{label, decimal(b.Lag)}
	if b.AtLeast {
		row[1] += "+"
	}
	if b.Parked != nil {
		row = append(row, decimal(b.Parked.Keys), decimal(b.Parked.Messages))
	}
	return row
}

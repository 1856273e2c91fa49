package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"time"

	"github.com/spf13/cobra"

	"github.com/orderedmq/orderedmq/internal/wait"
	"github.com/orderedmq/orderedmq/ordered"
)

// consumeBatch is how many lines share a write, when there is no --count to stop at.
const consumeBatch = 256

func newConsumeCommand(g *globals) *cobra.Command {
	var (
		group, tags string
		partitions  int
		count       uint64
		idle        time.Duration
	)
	cmd := &cobra.Command{
		Use:   "consume TOPIC --group GROUP",
		Short: "Print a group's messages as JSON Lines",
		Long: `Print a group's messages as the JSON Lines that produce reads.

The command is a member of the group: a message that it has written, or that
--tags leaves out, is committed, and no other member gets it. To look without
taking, use a group of your own. It runs until Ctrl-C, --count or --idle.`,
		Example: `  ordmq consume orders --group peek --count 10
  ordmq consume orders --group copy --idle 5s | ordmq produce orders --url kafka://new-cluster`,
		Args: namedArgs("TOPIC"),
		RunE: g.withBroker(func(cmd *cobra.Command, c connection, args []string) error {
			if cmd.Flags().Changed("count") && count == 0 || cmd.Flags().Changed("idle") && idle <= 0 {
				return usageErrorf("--count and --idle must be positive")
			}
			topic := configuredTopic(c.file, args[0])
			topic.Partitions = cmp.Or(partitions, topic.Partitions)
			// One worker in log order leaves no gap in the progress, wherever it stops.
			cfg := ordered.ConsumerConfig{Group: group, Tags: tags, Order: ordered.OrderPartition, Concurrency: 1}
			if err := errors.Join(topic.Validate(), cfg.Validate()); err != nil {
				return usageError{err}
			}
			topic, err := c.sized(cmd.Context(), topic)
			if err != nil {
				return err
			}
			consumer, err := c.Consumer(cmd.Context(), topic, cfg)
			if err != nil {
				return err
			}
			ctx, stop := context.WithCancel(cmd.Context())
			var watcher sync.WaitGroup
			defer watcher.Wait()
			defer stop()
			if idle > 0 {
				watcher.Go(func() { awaitIdle(ctx, consumer, idle); stop() })
			}
			p := &printer{out: cmd.OutOrStdout(), limit: count, halt: func() { consumer.Pause(); stop() }}
			return p.run(ctx, consumer)
		}),
	}
	flags := cmd.Flags()
	flags.StringVar(&group, "group", "", "the consumer `group` to read as")
	flags.StringVar(&tags, "tags", "", "print only messages with these `tags`, as in 'paid || shipped'")
	flags.Uint64Var(&count, "count", 0, "stop after this `number` of messages")
	flags.DurationVar(&idle, "idle", 0, "stop once nothing has arrived for this `time`")
	flags.IntVar(&partitions, "partitions", 0, partitionsUsage)
	cobra.CheckErr(cmd.MarkFlagRequired("group"))
	return cmd
}

// printer writes deliveries without a buffer, so that none is committed unwritten.
type printer struct {
	out   io.Writer
	limit uint64 // 0 for none
	halt  func()

	mu      sync.Mutex // a blocked write may outlast Consume
	written uint64
	err     error
}

func (p *printer) run(ctx context.Context, consumer *ordered.Consumer) error {
	batch := consumeBatch
	if p.limit > 0 {
		batch = 1
	}
	err := consumer.Consume(ctx, ordered.Batch(batch, p.print))
	p.mu.Lock()
	defer p.mu.Unlock()
	return errors.Join(p.err, err)
}

func (p *printer) print(_ context.Context, ds []*ordered.Delivery) error {
	lines := make([]line[*string], len(ds))
	for i, d := range ds {
		lines[i] = newLine(&d.Message)
		lines[i].Partition, lines[i].Attempt = &d.Partition, d.Attempt
	}
	err := printJSON(p.out, lines...)

	p.mu.Lock()
	defer p.mu.Unlock()
	if err != nil {
		p.err = fmt.Errorf("%w; what was not written stays with the group", err)
		p.halt()
		return fmt.Errorf("%w: %w", ordered.ErrPostponed, err)
	}
	if p.written += uint64(len(ds)); p.written == p.limit {
		p.halt()
	}
	return nil
}

// awaitIdle returns once the consumer has been in its group with nothing to do
// for d. Time spent joining, in an outage or on a slow reader does not count.
func awaitIdle(ctx context.Context, consumer *ordered.Consumer, d time.Duration) {
	var last ordered.ConsumerStats
	for active := time.Now(); time.Since(active) < d && wait.Sleep(ctx, min(d, 50*time.Millisecond)); {
		s := consumer.Stats()
		if !s.Ready || !last.Ready || s.Buffered > 0 || s.Counts != last.Counts || len(s.Partitions) != len(last.Partitions) {
			active = time.Now()
		}
		last = s
	}
}

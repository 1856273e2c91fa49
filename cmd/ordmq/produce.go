package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/orderedmq/orderedmq/internal/wait"
	"github.com/orderedmq/orderedmq/ordered"
)

func newProduceCommand(g *globals) *cobra.Command {
	var (
		partitions int
		groups     []string
		timeout    time.Duration
	)
	cmd := &cobra.Command{
		Use:   "produce TOPIC",
		Short: "Send the JSON Lines on standard input",
		Long: `Send the JSON Lines on standard input, in order.

Each line is an object with "key" and, optionally, "body", "id", "tag", "seq",
"headers" and "time". A body that is a JSON string is sent as its text, any other
JSON value as its JSON, and "body_base64" as its bytes. The first bad line stops
the command, which says how far it got.`,
		Example: `  echo '{"key":"order-1","tag":"paid","body":{"cents":995}}' | ordmq produce orders --groups billing
  ordmq produce orders --partitions 16 < events.jsonl`,
		Args: namedArgs("TOPIC"),
		RunE: g.withBroker(func(cmd *cobra.Command, c connection, args []string) error {
			if timeout <= 0 {
				return usageErrorf("--timeout must be positive")
			}
			topic := configuredTopic(c.file, args[0])
			topic.Partitions, topic.Groups = cmp.Or(partitions, topic.Partitions), slices.Concat(topic.Groups, groups)
			if err := topic.Validate(); err != nil {
				return usageError{err}
			}
			topic, err := c.sized(cmd.Context(), topic)
			if err != nil {
				return err
			}
			producer, err := c.Producer(cmd.Context(), topic, c.file.Producer)
			if err != nil {
				return err
			}
			u := &upload{producer: producer, timeout: timeout}
			err = u.run(cmd)
			receipt := u.receipt()
			if g.json {
				return errors.Join(err, printJSON(cmd.OutOrStdout(), receipt))
			}
			if err != nil {
				return fmt.Errorf("%w\n%v", err, receipt)
			}
			cmd.PrintErrf("sent %s to %s\n", counted(receipt.Sent, "message"), printable(topic.Name))
			return nil
		}),
	}
	flags := cmd.Flags()
	flags.IntVar(&partitions, "partitions", 0, partitionsUsage)
	flags.StringSliceVar(&groups, "groups", nil, "the `names` of groups that must get every message; RabbitMQ needs one")
	flags.DurationVar(&timeout, "timeout", time.Minute, "give up if the broker confirms nothing for this `time`")
	return cmd
}

// upload sends the lines of an input, and tracks how many are certainly stored.
type upload struct {
	producer *ordered.Producer
	timeout  time.Duration

	accepted  uint64 // messages handed to the producer
	lastLine  int    // of the last of them
	confirmed int    // the line up to which all are stored
}

// checkpoint is how many messages a failure can leave in doubt.
const checkpoint = 50_000

func (u *upload) run(cmd *cobra.Command) error {
	ctx, abort := context.WithCancelCause(cmd.Context())
	watched := make(chan struct{})
	go func() {
		defer close(watched)
		abort(u.watch(ctx, cmd))
	}()
	inputs := make(chan input, 64)
	go readLines(ctx, cmd.InOrStdin(), inputs)

	err := u.send(ctx, inputs)
	if ctx.Err() == nil { // The lines before a bad one still go out.
		err = errors.Join(err, u.flush(ctx))
	}
	if ctx.Err() != nil && errors.Is(err, context.Canceled) {
		err = context.Cause(ctx)
	}
	abort(nil)
	<-watched

	// Close names the messages that failed, which says more than that some did.
	closeErr := closeSoon(ctx, u.producer.Close)
	if closeErr != nil && errors.Is(err, errSendFailed) {
		return closeErr
	}
	return errors.Join(err, closeErr)
}

func (u *upload) send(ctx context.Context, inputs <-chan input) error {
	for {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case in, more := <-inputs:
			if !more {
				return ctx.Err() // An interrupt ends the input too.
			}
			if in.err == nil {
				in.err = u.producer.SendAsync(ctx, in.message)
			}
			if in.err == nil || errors.Is(in.err, ordered.ErrUnknown) {
				u.accepted, u.lastLine = u.accepted+1, in.line
			}
			if in.err != nil {
				return fmt.Errorf("line %d: %w", in.line, in.err)
			}
			if u.accepted%checkpoint == 0 {
				if err := u.flush(ctx); err != nil {
					return err
				}
			}
		}
	}
}

func (u *upload) flush(ctx context.Context) error {
	err := u.producer.Flush(ctx)
	u.confirmed = u.receipt().ThroughLine
	return err
}

// watch shows progress until ctx ends, or returns why to give up. The input may
// pause for any length of time, so the sender would not notice.
func (u *upload) watch(ctx context.Context, cmd *cobra.Command) error {
	progress := newProgress(cmd, "sending")
	defer progress.Finish() //nolint:errcheck // Progress is a courtesy.
	var sent uint64
	for moved := time.Now(); wait.Sleep(ctx, 100*time.Millisecond); {
		stats := u.producer.Stats()
		switch {
		case stats.Failed > 0:
			return errSendFailed
		case stats.Sent > sent || stats.Buffered == 0:
			sent, moved = stats.Sent, time.Now()
		case time.Since(moved) > u.timeout:
			return fmt.Errorf("the broker has confirmed nothing for %v", u.timeout)
		}
		_ = progress.Set64(int64(sent))
	}
	return nil
}

// receipt says what became of an input.
type receipt struct {
	Sent uint64 `json:"sent"`
	// Unconfirmed counts the messages that failed or whose fate is unknown.
	Unconfirmed uint64 `json:"unconfirmed"`
	// ThroughLine is the line up to which every message was sent.
	ThroughLine int `json:"through_line"`
}

func (u *upload) receipt() receipt {
	sent := u.producer.Stats().Sent
	if sent == u.accepted {
		return receipt{Sent: sent, ThroughLine: u.lastLine}
	}
	return receipt{Sent: sent, Unconfirmed: u.accepted - sent, ThroughLine: u.confirmed}
}

func (r receipt) String() string {
	switch {
	case r.Unconfirmed > 0:
		return fmt.Sprintf("sent %s and could not confirm %d; to be sure of every line, go on from line %d",
			counted(r.Sent, "message"), r.Unconfirmed, r.ThroughLine+1)
	case r.Sent == 0:
		return "sent nothing"
	default:
		return fmt.Sprintf("sent %s: all up to line %d, and none after it", counted(r.Sent, "message"), r.ThroughLine)
	}
}

var errSendFailed = errors.New("a message could not be sent")

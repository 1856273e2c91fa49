package main

import (
	"runtime/debug"

	"github.com/spf13/cobra"
)

// globals holds the flags that every command takes.
type globals struct {
	url        string
	configFile string
	json       bool
}

func newRootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:   "ordmq",
		Short: "Send, read and inspect ordered messages on RabbitMQ, RocketMQ and Kafka",
		Example: `  export ORDMQ_URL=kafka://localhost:9092
  echo '{"key":"order-1","body":"paid"}' | ordmq produce orders --groups billing
  ordmq consume orders --group billing --count 1`,
		Version:       version(),
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	g := &globals{}
	flags := root.PersistentFlags()
	flags.StringVar(&g.url, "url", "", "the broker's `URL`; overrides $ORDMQ_URL, which overrides the config file")
	flags.StringVar(&g.configFile, "config", "", "a YAML `file` that describes the broker, topics, consumers and store")
	flags.BoolVar(&g.json, "json", false, "print JSON, for scripts")

	root.AddCommand(newProduceCommand(g), newConsumeCommand(g), newLagCommand(g), newKeysCommand(g), newDeadCommand(g),
		newConformanceCommand(g), newDevCommand(g))
	return root
}

func version() string {
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" {
		return info.Main.Version
	}
	return "(devel)"
}

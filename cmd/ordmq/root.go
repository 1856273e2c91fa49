package main

import (
	"cmp"
	"os"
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
		Use:           "ordmq",
		Short:         "Send, read and inspect ordered messages on RabbitMQ, RocketMQ and Kafka",
		Version:       version(),
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	g := &globals{}
	flags := root.PersistentFlags()
	flags.StringVar(&g.url, "url", "", "the broker's `URL`; overrides $ORDMQ_URL, which overrides the config file")
	flags.StringVar(&g.configFile, "config", "", "a YAML `file` that describes the broker, topics, consumers and store")
	flags.BoolVar(&g.json, "json", false, "print JSON, for scripts")

	root.AddCommand(newConformanceCommand(g), newDevCommand(g))
	return root
}

// brokerURL returns the broker that the flags and the environment name.
func (g *globals) brokerURL() (string, error) {
	url := cmp.Or(g.url, os.Getenv("ORDMQ_URL"))
	if url == "" {
		return "", usageErrorf("no broker: give --url or --config, or set ORDMQ_URL")
	}
	return url, nil
}

func version() string {
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" {
		return info.Main.Version
	}
	return "(devel)"
}

package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/orderedmq/orderedmq/conformance/brokers"
)

func newDevCommand(g *globals) *cobra.Command {
	dev := &cobra.Command{
		Use:   "dev",
		Short: "Run local servers, without Docker",
		Long: fmt.Sprintf(`Run local servers on free loopback ports, without Docker.

The servers are %v; naming none means all.
Each is installed once into your cache folder, or into $ORDMQ_CACHE_DIR.`, brokers.Kinds()),
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	dev.AddCommand(
		&cobra.Command{
			Use:     "up [SERVER]...",
			Short:   "Start servers in the background, unless they run, and print NAME=URL lines",
			Example: "  export $(ordmq dev up kafka redis)\n  ordmq consume orders --group billing --url $ORDMQ_TEST_KAFKA_URL",
			RunE:    func(cmd *cobra.Command, names []string) error { return devUp(cmd, names, g.json) },
		},
		&cobra.Command{
			Use:   "down [SERVER]...",
			Short: "Stop servers that up started, and delete their data",
			RunE:  devDown,
		},
		&cobra.Command{
			Use:   "run [SERVER]... -- COMMAND [ARG]...",
			Short: "Run a command with new servers that end when it does",
			Long: `Run a command with new servers that end when it does. It finds their URLs in
the variables that up prints. A variable that is already set is passed on, and
that server is not started.`,
			Example: "  ordmq dev run kafka postgres -- go test ./...",
			RunE:    devRun,
		},
		newHoldCommand(),
	)
	return dev
}

func devUp(cmd *cobra.Command, names []string, asJSON bool) error {
	kinds, err := parseKinds(names)
	if err != nil {
		return err
	}
	var mu sync.Mutex
	urls := map[string]string{}
	err = forEachKind(cmd, kinds, func(kind brokers.Kind, progress io.Writer) error {
		return withHolder(cmd.Context(), kind, func(h holder) error {
			url, err := h.up(cmd.Context(), progress)
			if err == nil {
				mu.Lock()
				defer mu.Unlock()
				urls[kind.Variable()] = url
			}
			return err
		})
	})
	// The servers that did start stay up, so print them even after a failure.
	if asJSON {
		return errors.Join(err, json.NewEncoder(cmd.OutOrStdout()).Encode(urls))
	}
	for _, kind := range kinds {
		if url, ok := urls[kind.Variable()]; ok {
			_, printErr := fmt.Fprintf(cmd.OutOrStdout(), "%s=%s\n", kind.Variable(), url)
			err = errors.Join(err, printErr)
		}
	}
	return err
}

func devDown(cmd *cobra.Command, names []string) error {
	kinds, err := parseKinds(names)
	if err != nil {
		return err
	}
	return forEachKind(cmd, kinds, func(kind brokers.Kind, progress io.Writer) error {
		return withHolder(cmd.Context(), kind, func(h holder) error { return h.down(cmd.Context(), progress) })
	})
}

func devRun(cmd *cobra.Command, args []string) (err error) {
	dash := cmd.ArgsLenAtDash()
	if dash < 0 || dash == len(args) {
		return usageErrorf("give the command to run after --")
	}
	kinds, err := parseKinds(args[:dash])
	if err != nil {
		return err
	}
	child := exec.CommandContext(cmd.Context(), args[dash], args[dash+1:]...)
	if child.Err != nil {
		return child.Err
	}
	child.Stdin, child.Stdout, child.Stderr = cmd.InOrStdin(), cmd.OutOrStdout(), cmd.ErrOrStderr()
	child.Cancel = func() error { return child.Process.Signal(syscall.SIGTERM) }
	child.WaitDelay = 10 * time.Second
	child.Env = os.Environ()

	var mu sync.Mutex
	var servers []*brokers.Server
	defer func() {
		for _, server := range servers {
			err = errors.Join(err, server.Close())
		}
	}()
	kinds = slices.DeleteFunc(kinds, func(kind brokers.Kind) bool { return os.Getenv(kind.Variable()) != "" })
	err = forEachKind(cmd, kinds, func(kind brokers.Kind, progress io.Writer) error {
		server, err := brokers.Start(cmd.Context(), kind, brokers.Options{Progress: progress})
		if err == nil {
			mu.Lock()
			defer mu.Unlock()
			servers = append(servers, server)
			child.Env = append(child.Env, kind.Variable()+"="+server.URL())
		}
		return err
	})
	if err != nil {
		return err
	}
	if err := child.Run(); err != nil {
		return fmt.Errorf("%s: %w", args[dash], err)
	}
	return nil
}

func parseKinds(names []string) ([]brokers.Kind, error) {
	if len(names) == 0 {
		return brokers.Kinds(), nil
	}
	var kinds []brokers.Kind
	for _, name := range names {
		kind, err := brokers.ParseKind(name)
		if err != nil {
			return nil, usageError{err}
		}
		if !slices.Contains(kinds, kind) {
			kinds = append(kinds, kind)
		}
	}
	return kinds, nil
}

// forEachKind works on the kinds in parallel, and reports every failure.
func forEachKind(cmd *cobra.Command, kinds []brokers.Kind, do func(kind brokers.Kind, progress io.Writer) error) error {
	errs := make([]error, len(kinds))
	var all sync.WaitGroup
	for i, kind := range kinds {
		all.Go(func() { errs[i] = do(kind, cmd.ErrOrStderr()) })
	}
	all.Wait()
	return errors.Join(errs...)
}

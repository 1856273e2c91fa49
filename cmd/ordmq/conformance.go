package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/orderedmq/orderedmq/conformance"
	_ "github.com/orderedmq/orderedmq/conformance/stores"
)

// The suite runs this program again for each consumer that it kills.
func init() { conformance.ServeChild() }

func newConformanceCommand(g *globals) *cobra.Command {
	var (
		config               conformance.Config
		junit, html, logFile string
	)
	cmd := &cobra.Command{
		Use:   "conformance",
		Short: "Test that a broker and a store keep every guarantee under faults",
		Long: "Runs workloads under faults, and checks what happened. It exits with 0 only if every\n" +
			"guarantee held. It uses topics of its own, and deletes them afterwards.\n\nScenarios:\n" + scenarioList(),
		Example: "  ordmq conformance --url kafka://localhost:9092 --store redis://localhost --html report.html",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			if config.URL, err = g.brokerURL(); err != nil {
				return err
			}
			// A bad path should not cost a whole run.
			files := map[string]io.Writer{"": io.Discard}
			for _, name := range []string{junit, html, logFile} {
				if name == "" {
					continue
				}
				if files[name] != nil {
					return usageErrorf("%s is named for two outputs", name)
				}
				f, createErr := os.Create(name)
				if createErr != nil {
					return createErr
				}
				defer func() { err = errors.Join(err, f.Close()) }()
				files[name] = f
			}

			config.Progress, config.Log = cmd.ErrOrStderr(), files[logFile]
			report, err := conformance.Check(cmd.Context(), config)
			if report == nil {
				return err
			}
			for _, s := range report.Scenarios {
				s.Repeat = fmt.Sprintf("ordmq conformance%s --scenario %s --seed %d", targetFlags(cmd.Flags()), s.Name, s.Seed)
			}
			if err == nil && !report.Passed() {
				err = errors.New("the conformance suite did not pass")
			}
			return errors.Join(err, printReport(cmd.OutOrStdout(), report, g.json),
				report.WriteJUnit(files[junit]), report.WriteHTML(files[html]))
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&config.Store, "store", "", "the `URL` of a Redis or SQL store for the effects (default: in memory)")
	flags.StringArrayVar(&config.MoveTo, "move-to", nil, "the `URL` of a broker for the scenario move to go on to; may be repeated")
	flags.StringVar((*string)(&config.Profile), "profile", string(conformance.Quick), "the `size` of the workloads: smoke, quick or full")
	flags.DurationVar(&config.Soak, "soak", 0, "repeat with new seeds for this `time`")
	flags.StringSliceVar(&config.Scenarios, "scenario", nil, "run only these `names`")
	flags.Uint64Var(&config.Seed, "seed", 0, "the `number` that decides workloads and faults (default: random)")
	flags.DurationVar(&config.Patience, "patience", 2*time.Minute, "the `time` without progress after which a message counts as lost")
	flags.StringVar(&junit, "junit", "", "write JUnit XML to this `file`")
	flags.StringVar(&html, "html", "", "write an HTML page to this `file`")
	flags.StringVar(&logFile, "log", "", "write the clients' logs to this `file`")
	return cmd
}

// printReport escapes the report, since its errors quote the broker and the store.
func printReport(w io.Writer, report *conformance.Report, asJSON bool) error {
	var text strings.Builder
	if asJSON {
		err := report.WriteJSON(&text)
		_, writeErr := w.Write(escapeUnprintable([]byte(text.String())))
		return errors.Join(err, writeErr)
	}
	err := report.WriteTable(&text)
	_, writeErr := io.WriteString(w, printableLines(text.String()))
	return errors.Join(err, writeErr)
}

func scenarioList() string {
	var b strings.Builder
	for _, s := range conformance.Scenarios() {
		fmt.Fprintf(&b, "  %-15s %s\n", s.Name, s.About)
	}
	return strings.TrimSuffix(b.String(), "\n")
}

// targetFlags repeats the flags that say what was tested. A value that may hold
// a secret gives way to a variable.
func targetFlags(flags *pflag.FlagSet) string {
	var b strings.Builder
	for _, name := range []string{"config", "url", "store", "move-to", "profile", "patience"} {
		flag := flags.Lookup(name)
		if !flag.Changed {
			continue
		}
		values := []string{flag.Value.String()}
		if list, ok := flag.Value.(pflag.SliceValue); ok {
			values = list.GetSlice()
		}
		for i, value := range values {
			variable := strings.ToUpper(strings.ReplaceAll(name, "-", "_"))
			if len(values) > 1 {
				variable += "_" + decimal(i+1)
			}
			if strings.Contains(value, "@") || strings.Contains(strings.ToLower(value), "password") {
				fmt.Fprintf(&b, ` --%s "$%s"`, name, variable)
			} else {
				fmt.Fprintf(&b, " --%s '%s'", name, strings.ReplaceAll(value, "'", `'\''`))
			}
		}
	}
	return b.String()
}

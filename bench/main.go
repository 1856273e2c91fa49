// Bench measures orderedmq beside its peers on real servers, and writes the
// tables and charts of docs/performance.md. Run it in its own folder:
//
//	go run . [-run REGEXP] [-rounds N] [-only ours] [-scale X] [-cpuprofile DIR]
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"regexp"
	"slices"
	"syscall"
	"time"
)

const (
	resultsFile = "results.json"
	docsDir     = "../docs"
)

func main() {
	serveJob()
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func run() (err error) {
	started := servers{}
	b := &bench{url: started.url, progress: os.Stderr}
	pattern := flag.String("run", "", "measure only the rows whose ids match this `regexp`")
	skip := flag.String("skip", "^$", "leave out the rows whose ids match this `regexp`")
	list := flag.Bool("list", false, "print the rows' ids, and measure nothing")
	render := flag.Bool("render", false, "write the page from "+resultsFile+", and measure nothing")
	side := flag.String("only", "", "`ours` leaves out the peers, and compares with their saved figures; nothing is saved")
	flag.IntVar(&b.rounds, "rounds", 3, "runs of each contender")
	flag.Float64Var(&b.scale, "scale", 1, "multiply the message counts by this; nothing is saved unless it is 1")
	flag.StringVar(&b.profileDir, "cpuprofile", "", "write a CPU profile of our side of each row into this `folder`; nothing is saved")
	flag.DurationVar(&b.timeout, "timeout", time.Minute, "give up on a run after this `time`")
	flag.Parse()
	if flag.NArg() > 0 || b.rounds < 1 || !(b.scale > 0) || *side != "" && *side != "ours" {
		return errors.New(`want only flags, with -rounds and -scale above 0, and -only "ours" if at all`)
	}
	rows, err := selectRows(*pattern, *skip)
	if err != nil {
		return err
	}
	if *list {
		for _, r := range rows {
			fmt.Printf("%-32s %s\n", r.id, r.title)
		}
		return nil
	}
	saved, err := loadResults(resultsFile)
	if err != nil {
		return fmt.Errorf("%w; run this in the folder bench", err)
	}
	if *render {
		return saved.publish(docsDir)
	}
	if b.profileDir != "" {
		if err := os.MkdirAll(b.profileDir, 0o750); err != nil {
			return err
		}
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	defer func() { err = errors.Join(err, started.close()) }()
	return b.measureAll(ctx, rows, *side == "ours", started, saved)
}

func selectRows(pattern, skip string) ([]row, error) {
	wanted, err := regexp.Compile(pattern)
	unwanted, skipErr := regexp.Compile(skip)
	if err := errors.Join(err, skipErr); err != nil {
		return nil, err
	}
	rows := slices.DeleteFunc(allRows(), func(r row) bool { return !wanted.MatchString(r.id) || unwanted.MatchString(r.id) })
	if len(rows) == 0 {
		return nil, errors.New("no row matches; -list shows them")
	}
	return rows, nil
}

// measureAll saves after each row, so that an interrupted run keeps what it has.
func (b *bench) measureAll(ctx context.Context, rows []row, oursOnly bool, started servers, saved results) error {
	var failed []string
	begun := time.Now()
	for _, r := range rows {
		contenders := r.contenders()
		if oursOnly {
			contenders = r.ours
		}
		rowBegun := time.Now()
		res := b.measure(ctx, r, contenders)
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		if len(res.Failures) > 0 {
			failed = append(failed, r.id)
		}
		if oursOnly {
			for _, peer := range r.peers {
				res.Samples[peer.name] = saved.Rows[r.id].Samples[peer.name]
			}
		}
		fmt.Fprintf(b.progress, "%s (%.0f s, %.0f s in all)\n%s", r.id, time.Since(rowBegun).Seconds(), time.Since(begun).Seconds(), res.summary(r))
		// A saved ratio comes from one undisturbed run of the stated size.
		if !oursOnly && b.scale == 1 && b.profileDir == "" {
			res.Environment = started.environment(ctx, r)
			saved.Rows[r.id] = res
			if err := errors.Join(saved.save(resultsFile), saved.publish(docsDir)); err != nil {
				return err
			}
		}
	}
	if len(failed) > 0 {
		return fmt.Errorf("these rows failed: %v", failed)
	}
	return nil
}

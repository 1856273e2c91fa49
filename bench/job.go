package main

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"runtime/pprof"
	"slices"
	"strings"
	"syscall"
	"time"
)

// jobVariable makes this program a child, which runs the job in its value.
const jobVariable = "ORDMQ_BENCH_JOB"

// A job is one run of one contender.
type job struct {
	Row, Contender string
	workload
	URL, StoreURL string
	// Group is new for each job, and also names what the job keeps in a store.
	Topic, Group string
	// Built is what the contender's build returned.
	Built   string
	Profile string
	Timeout time.Duration

	tally  *tally // nil if the contender fills in sample itself
	sample sample
}

// A sample is what one job measured.
type sample struct {
	Rate          float64 `json:"rate"`
	CPUMicros     float64 `json:"cpu_us"`
	PeakMB        float64 `json:"peak_mb"`
	LatencyMillis float64 `json:"latency_ms,omitempty"`
	StartMillis   float64 `json:"start_ms,omitempty"`
	StopMillis    float64 `json:"stop_ms,omitempty"`
	IdlePercent   float64 `json:"idle_percent,omitempty"`
}

// spawn runs the job in a process of its own, so that its memory, its CPU time
// and whatever it leaves running are its own.
func (j *job) spawn(ctx context.Context) (s sample, err error) {
	program, err := os.Executable()
	if err != nil {
		return s, err
	}
	spec, err := json.Marshal(j)
	if err != nil {
		return s, err
	}
	ctx, cancel := context.WithTimeout(ctx, j.Timeout+10*time.Second)
	defer cancel()
	cmd := exec.CommandContext(ctx, program)
	cmd.Env = append(os.Environ(), jobVariable+"="+string(spec))
	out, err := output(cmd)
	if err != nil {
		return s, err
	}
	return s, json.Unmarshal(out, &s)
}

// output runs a command. An error includes the end of its complaints.
func output(cmd *exec.Cmd) ([]byte, error) {
	var complaints bytes.Buffer
	cmd.Stderr, cmd.WaitDelay = &complaints, time.Second
	out, err := cmd.Output()
	if err != nil {
		if complaints.Len() == 0 {
			complaints.Write(out)
		}
		text := strings.TrimSpace(complaints.String())
		return nil, fmt.Errorf("%w: %s", err, text[max(0, len(text)-2000):])
	}
	return out, nil
}

// serveJob runs a job and exits, if this process is a child.
func serveJob() {
	spec := os.Getenv(jobVariable)
	if spec == "" {
		return
	}
	if err := runJob(spec); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	os.Exit(0)
}

func runJob(spec string) error {
	j := new(job)
	if err := json.Unmarshal([]byte(spec), j); err != nil {
		return err
	}
	rows := allRows()
	contenders := rows[slices.IndexFunc(rows, func(r row) bool { return r.id == j.Row })].contenders()
	c := contenders[slices.IndexFunc(contenders, func(c contender) bool { return c.name == j.Contender })]
	if j.Profile != "" {
		file, err := os.Create(j.Profile)
		if err != nil {
			return err
		}
		defer file.Close()
		if err := pprof.StartCPUProfile(file); err != nil {
			return err
		}
		defer pprof.StopCPUProfile()
	}
	ctx, cancel := context.WithTimeout(context.Background(), j.Timeout)
	defer cancel()
	j.tally = newTally(&j.workload, !c.unordered)
	if err := c.run(ctx, j); err != nil {
		return err
	}
	if j.tally != nil {
		j.tally.record(&j.sample)
		j.sample.PeakMB = procNumber("/proc/self/status", "VmHWM") / 1024
	}
	return json.NewEncoder(os.Stdout).Encode(j.sample)
}

// cpuTime returns what this process and its finished children have used.
func cpuTime() (total time.Duration) {
	for _, who := range []int{syscall.RUSAGE_SELF, syscall.RUSAGE_CHILDREN} {
		var usage syscall.Rusage
		_ = syscall.Getrusage(who, &usage) // It fails only on bad arguments.
		total += time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
	}
	return total
}

// procField returns a "name: value" line's value from a file of Linux, or "".
func procField(file, name string) string {
	text, _ := os.ReadFile(file)
	for line := range strings.Lines(string(text)) {
		if label, value, _ := strings.Cut(line, ":"); strings.TrimSpace(label) == name {
			return strings.TrimSpace(value)
		}
	}
	return ""
}

func procNumber(file, name string) (n float64) {
	_, _ = fmt.Sscan(procField(file, name), &n) // Zero stands for unknown.
	return n
}

package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"time"

	"github.com/gofrs/flock"
	"github.com/spf13/cobra"

	"github.com/orderedmq/orderedmq/conformance/brokers"
)

const lockRetry = 20 * time.Millisecond

// A holder is the background process that keeps one server of "dev up" alive,
// since servers end with the process that started them. It holds a lock for as
// long as it lives, so the process id in its record is never a stale one.
type holder struct {
	kind brokers.Kind
	dir  string
}

type holderRecord struct {
	PID int `json:"pid"`
	// URL and Addrs, the addresses that must answer, are set once it serves.
	URL   string   `json:"url,omitempty"`
	Addrs []string `json:"addrs,omitempty"`
}

func newHolder(kind brokers.Kind) (holder, error) {
	cache, err := brokers.CacheDir()
	if err != nil {
		return holder{}, err
	}
	h := holder{kind: kind, dir: filepath.Join(cache, "dev-v1", string(kind))}
	return h, os.MkdirAll(h.dir, 0o700)
}

// withHolder calls do while no other "dev up" or "dev down" works on the kind.
func withHolder(ctx context.Context, kind brokers.Kind, do func(holder) error) error {
	h, err := newHolder(kind)
	if err != nil {
		return err
	}
	turn := flock.New(filepath.Join(h.dir, "turn.lock"))
	if _, err := turn.TryLockContext(ctx, lockRetry); err != nil {
		return err
	}
	defer turn.Close()
	return do(h)
}

func (h holder) lifeLock() *flock.Flock { return flock.New(filepath.Join(h.dir, "life.lock")) }
func (h holder) recordFile() string     { return filepath.Join(h.dir, "record.json") }

// find returns the record of the living holder, or nil if there is none.
func (h holder) find() (*holderRecord, error) {
	life := h.lifeLock()
	defer life.Close()
	if free, err := life.TryLock(); free || err != nil {
		return nil, err
	}
	text, err := os.ReadFile(h.recordFile())
	if err != nil {
		return nil, err
	}
	var record holderRecord
	return &record, json.Unmarshal(text, &record)
}

// up returns the server's URL, after starting a holder unless one serves.
func (h holder) up(ctx context.Context, progress io.Writer) (string, error) {
	record, err := h.find()
	if err != nil {
		return "", err
	}
	if record.serves(ctx) {
		return record.URL, nil
	}
	if err := h.down(ctx, progress); err != nil {
		return "", err
	}
	if err := h.spawn(ctx, progress); err != nil {
		return "", err
	}
	if record, err = h.find(); err != nil {
		return "", err
	}
	if !record.serves(ctx) {
		return "", errors.Join(fmt.Errorf("%s did not start", h.kind), h.down(context.WithoutCancel(ctx), io.Discard))
	}
	return record.URL, nil
}

func (r *holderRecord) serves(ctx context.Context) bool {
	if r == nil || r.URL == "" {
		return false
	}
	for _, addr := range r.Addrs {
		conn, err := new(net.Dialer).DialContext(context.WithoutCancel(ctx), "tcp", addr)
		if err != nil {
			return false
		}
		_ = conn.Close()
	}
	return true
}

// spawn starts a holder, and relays its progress until it serves or exits.
func (h holder) spawn(ctx context.Context, progress io.Writer) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	cmd := exec.Command(self, "dev", "hold", string(h.kind))
	detach(cmd)
	reports, err := cmd.StderrPipe()
	if err != nil {
		return err
	}
	defer reports.Close()
	if err := cmd.Start(); err != nil {
		return err
	}
	defer context.AfterFunc(ctx, func() { _ = cmd.Process.Signal(syscall.SIGTERM) })()
	_, err = io.Copy(progress, reports)
	return err
}

// down ends the holder, if there is one, and waits until it has cleaned up.
func (h holder) down(ctx context.Context, progress io.Writer) error {
	record, err := h.find()
	if err != nil {
		return err
	}
	if record != nil {
		process, err := os.FindProcess(record.PID)
		if err != nil {
			return err
		}
		if err := process.Signal(syscall.SIGTERM); err != nil && !errors.Is(err, os.ErrProcessDone) {
			return err
		}
		life := h.lifeLock()
		defer life.Close()
		if _, err := life.TryLockContext(ctx, lockRetry); err != nil {
			return err
		}
		_, _ = fmt.Fprintf(progress, "%s: stopped\n", h.kind)
	}
	if err := os.Remove(h.recordFile()); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

func newHoldCommand() *cobra.Command {
	return &cobra.Command{
		Use:    "hold SERVER",
		Hidden: true,
		Args:   cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			kind, err := brokers.ParseKind(args[0])
			if err != nil {
				return err
			}
			h, err := newHolder(kind)
			if err != nil {
				return err
			}
			return h.hold(cmd.Context())
		},
	}
}

// hold is the holder's own life: it runs the server until the context ends.
func (h holder) hold(ctx context.Context) (err error) {
	life := h.lifeLock()
	defer life.Close()
	if _, err := life.TryLockContext(ctx, lockRetry); err != nil {
		return err
	}
	record := holderRecord{PID: os.Getpid()}
	if err := h.write(record); err != nil {
		return err
	}
	server, err := brokers.Start(ctx, h.kind, brokers.Options{Progress: os.Stderr})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, server.Close()) }()
	entry, err := url.Parse(server.URL())
	if err != nil {
		return err
	}
	record.URL, record.Addrs = server.URL(), []string{entry.Host, server.Node(0).Addr()}
	if err := h.write(record); err != nil {
		return err
	}
	// This tells spawn that the server is ready.
	if err := os.Stderr.Close(); err != nil {
		return err
	}
	<-ctx.Done()
	return nil
}

func (h holder) write(record holderRecord) error {
	text, err := json.Marshal(record)
	if err != nil {
		return err
	}
	return os.WriteFile(h.recordFile(), text, 0o600)
}

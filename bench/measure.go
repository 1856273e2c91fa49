package main

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/orderedmq/orderedmq/conformance/brokers"
	"github.com/orderedmq/orderedmq/ordered"
)

// A bench measures rows.
type bench struct {
	rounds     int
	scale      float64
	timeout    time.Duration
	profileDir string
	url        func(context.Context, brokers.Kind) (string, error)
	progress   io.Writer
}

// measure runs some of a row's contenders in turn, round after round. One that
// fails drops out.
func (b *bench) measure(ctx context.Context, r row, contenders []contender) result {
	res := result{Samples: map[string][]sample{}, Failures: map[string]string{}}
	topics := &topics{backlogs: map[traffic]*job{}}
	defer topics.delete(ctx, b.progress)
	contenders = slices.Clone(contenders)
	for round := 0; round < b.rounds && (round == 0 || !r.single); round++ {
		for _, c := range contenders {
			if res.Failures[c.name] != "" {
				continue
			}
			s, err := b.runOnce(ctx, r, c, topics)
			if err != nil {
				res.Failures[c.name] = err.Error()
				delete(res.Samples, c.name)
				continue
			}
			res.Samples[c.name] = append(res.Samples[c.name], s)
			if !replays(r) {
				topics.delete(ctx, b.progress)
			}
		}
		slices.Reverse(contenders) // so that nobody always goes first
	}
	return res
}

// replays reports whether one backlog can serve every run of a row.
func replays(r row) bool { return r.stage == backlog && r.broker != brokers.RabbitMQ }

func uniqueName() string { return "bench_" + strings.ToLower(rand.Text()[:10]) }

func (b *bench) newJob(ctx context.Context, r row, c contender) (j *job, err error) {
	w := r.workload
	w.Messages, w.Limit = cmp.Or(c.messages, w.Messages), c.limit
	if c.adjust != nil {
		c.adjust(&w)
	}
	if w.Limit > 0 && !replays(r) {
		w.Messages = w.Limit * 5 / 4 // Enough that no partition runs dry.
	}
	j = &job{Row: r.id, Contender: c.name, workload: w.scaled(b.scale), Topic: uniqueName(), Group: uniqueName(), Timeout: b.timeout}
	if i := slices.IndexFunc(r.ours, func(ours contender) bool { return ours.name == c.name }); i >= 0 && b.profileDir != "" {
		j.Profile = filepath.Join(b.profileDir, strings.ReplaceAll(r.id, "/", "-")+strings.Repeat("+", i)+".prof")
	}
	if r.store != "" {
		if j.StoreURL, err = b.url(ctx, r.store); err != nil {
			return nil, err
		}
	}
	if r.broker == inMemory {
		j.URL = "mem://" + j.Topic
	} else if j.URL, err = b.url(ctx, r.broker); err != nil {
		return nil, err
	}
	if c.build != nil {
		j.Built, err = build(ctx, c)
	}
	return j, err
}

// building makes builds take turns, since contenders share their results.
var building sync.Mutex

func build(ctx context.Context, c contender) (string, error) {
	building.Lock()
	defer building.Unlock()
	return c.build(ctx)
}

func (b *bench) runOnce(ctx context.Context, r row, c contender, topics *topics) (sample, error) {
	j, err := b.newJob(ctx, r, c)
	if err != nil {
		return sample{}, err
	}
	if err := topics.prepare(ctx, r, j); err != nil {
		return sample{}, fmt.Errorf("prepare the topic: %w", err)
	}
	s, err := j.spawn(ctx)
	if err != nil || r.stage != readBack {
		return s, err
	}
	ctx, cancel := context.WithTimeout(ctx, j.Timeout)
	defer cancel()
	j.tally = newTally(&j.workload, true)
	if err := ourConsumer(ctx, j); err != nil {
		return s, fmt.Errorf("read back what was sent: %w", err)
	}
	return s, nil
}

// topics holds the topics of a row, each as the job that it was made for.
type topics struct {
	made     []*job
	backlogs map[traffic]*job
}

func (t *topics) prepare(ctx context.Context, r row, j *job) error {
	if first := t.backlogs[j.traffic]; first != nil {
		j.Topic = first.Topic
		return nil
	}
	t.made = append(t.made, j)
	// A client of its own, since one that creates queues waits before it sends.
	err := j.withClient(ctx, func(ctx context.Context, client *ordered.Client) error {
		_, err := client.Declare(ctx, j.topic())
		return err
	})
	if err != nil || r.stage != backlog {
		return err
	}
	err = j.withClient(ctx, func(ctx context.Context, client *ordered.Client) error {
		p, err := client.Producer(ctx, j.topic(), ordered.ProducerConfig{})
		if err != nil {
			return err
		}
		return j.asyncSender(p).sendAll(ctx, j, func() {})
	})
	if err == nil && replays(r) {
		t.backlogs[j.traffic] = j
	}
	return err
}

func (t *topics) delete(ctx context.Context, progress io.Writer) {
	for _, j := range t.made {
		err := j.withClient(context.WithoutCancel(ctx), func(ctx context.Context, client *ordered.Client) error {
			return client.DeleteTopic(ctx, j.topic())
		})
		if err != nil {
			fmt.Fprintf(progress, "topic %s was left behind: %v\n", j.Topic, err)
		}
	}
	t.made = nil
}

func (j *job) withClient(ctx context.Context, use func(context.Context, *ordered.Client) error) error {
	ctx, cancel := context.WithTimeout(ctx, j.Timeout)
	defer cancel()
	client, err := ordered.Open(ctx, j.URL)
	if err != nil {
		return err
	}
	return errors.Join(use(ctx, client), client.Close(ctx))
}

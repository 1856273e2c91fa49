package mem

import (
	"crypto/rand"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/orderedmq/orderedmq/backend"
	"github.com/orderedmq/orderedmq/internal/wait"
)

// topic holds channels only while it has members, so that it can outlive the
// synctest bubble in which it was declared.
type topic struct {
	name       string
	id         string // differs for a recreated topic
	partitions []partition
	deleted    atomic.Bool

	mu     sync.Mutex // guards groups
	groups map[string]*group
}

func newTopic(name string, partitions int) *topic {
	return &topic{name: name, id: rand.Text(), partitions: make([]partition, partitions), groups: map[string]*group{}}
}

// group returns the named group. A new one starts at the oldest message.
func (t *topic) group(name string) *group {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.groups[name] == nil {
		t.groups[name] = &group{topic: t, seats: make([]seat, len(t.partitions))}
	}
	return t.groups[name]
}

func (t *topic) delete() {
	t.deleted.Store(true)
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, g := range t.groups {
		g.evict()
	}
}

func (t *topic) err() error {
	if t.deleted.Load() {
		return errDeleted(t.name)
	}
	return nil
}

func errDeleted(topic string) error { return fmt.Errorf("%w: %q", backend.ErrTopicRecreated, topic) }

// partition is a log. A message's position is its index.
type partition struct {
	mu      sync.Mutex
	log     []backend.Message // entries never change, so a snapshot is read without the lock
	readers []wait.Signal
}

func (p *partition) append(msgs []backend.Message) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if cap(p.log)-len(p.log) < len(msgs) { // Doubling copies a long log less often than append would.
		p.log = slices.Grow(p.log, max(len(p.log), len(msgs)))
	}
	p.log = append(p.log, msgs...)
	for _, reader := range p.readers {
		reader.Poke()
	}
}

func (p *partition) snapshot() []backend.Message {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.log
}

// watch pokes s after each append, until stop is called.
func (p *partition) watch(s wait.Signal) (stop func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.readers = append(p.readers, s)
	return func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.readers = slices.DeleteFunc(p.readers, func(other wait.Signal) bool { return other == s })
	}
}

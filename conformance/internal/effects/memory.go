package effects

import (
	"context"
	"sync"

	"github.com/orderedmq/orderedmq/dedup/memstore"
)

// memories holds a store for each Target.Name, which its consumers share.
var (
	memoriesMu sync.Mutex
	memories   = map[string]*memstore.Store{}
)

type memory struct {
	*memstore.Store
	name string
}

func openMemory(_ context.Context, t Target) (*Store, error) {
	memoriesMu.Lock()
	defer memoriesMu.Unlock()
	if memories[t.Name] == nil {
		memories[t.Name] = memstore.New(memstore.Config{})
	}
	m := memory{memories[t.Name], t.Name}
	return New(m.Store, m, Traits{Local: true}, func(_ context.Context, tx *memstore.Tx, key, id string) error {
		tx.Append(key, id)
		return nil
	}), nil
}

func (m memory) Read(_ context.Context, key string) ([]string, error) { return m.List(key), nil }

func (m memory) Remove(context.Context, []string) error {
	memoriesMu.Lock()
	defer memoriesMu.Unlock()
	delete(memories, m.name)
	return nil
}

func (memory) Close() error { return nil }

package memstore

import (
	"maps"
	"slices"
)

// Tx is a handler's transaction. Transactions are serializable: if a value that
// one has read changes before it commits, its handler is called again. A Tx is
// not safe for concurrent use.
type Tx struct {
	store         *Store
	read, written map[string]string
	appended      []element
}

type element struct{ list, value string }

// Get returns a value, which is empty if it was never set.
func (tx *Tx) Get(name string) string {
	if value, ok := tx.written[name]; ok {
		return value
	}
	if _, ok := tx.read[name]; !ok {
		put(&tx.read, name, tx.store.Get(name))
	}
	return tx.read[name]
}

// Set sets a value.
func (tx *Tx) Set(name, value string) { put(&tx.written, name, value) }

// Append adds a value to the end of a list.
func (tx *Tx) Append(list, value string) { tx.appended = append(tx.appended, element{list, value}) }

func put(m *map[string]string, name, value string) {
	if *m == nil {
		*m = map[string]string{}
	}
	(*m)[name] = value
}

func (tx *Tx) staleLocked() bool {
	for name, value := range tx.read {
		if tx.store.values[name] != value {
			return true
		}
	}
	return false
}

func (tx *Tx) commitLocked() {
	maps.Copy(tx.store.values, tx.written)
	for _, e := range tx.appended {
		tx.store.lists[e.list] = append(tx.store.lists[e.list], e.value)
	}
}

// Get returns a committed value, which is empty if it was never set.
func (s *Store) Get(name string) string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.values[name]
}

// List returns a copy of a committed list.
func (s *Store) List(list string) []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.lists[list])
}

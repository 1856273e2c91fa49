package sqlstore

// UseOneLane makes an unused store commit one group at a time.
func UseOneLane(s *Store) { s.groups.width = 1 }

// Waiting returns how many calls wait for a group.
func Waiting(s *Store) int {
	s.groups.mu.Lock()
	defer s.groups.mu.Unlock()
	return len(s.groups.waiting)
}

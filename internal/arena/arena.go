// Package arena makes many short strings with few allocations.
package arena

import "strings"

// blockSize is small because one string that is kept keeps its block alive.
const blockSize = 1024

// Strings hands out strings that share blocks. Its zero value is ready to use.
type Strings struct{ block strings.Builder }

// Copy returns b as a string.
func (s *Strings) Copy(b []byte) string {
	if len(b) > s.block.Cap()-s.block.Len() {
		if len(b) > blockSize/4 {
			return string(b)
		}
		s.block.Reset()
		s.block.Grow(blockSize)
	}
	start := s.block.Len()
	s.block.Write(b)
	return s.block.String()[start:]
}

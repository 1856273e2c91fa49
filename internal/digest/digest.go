// Package digest gives a list of strings a name of fixed size. Digests are
// stored and handed to outside services, so the function must never change.
package digest

import (
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
)

// Size is the length of a [Sum] in bytes.
const Size = 16

// Sum is a digest.
type Sum [Size]byte

// Of returns the first half of the SHA-256 of the fields. Each has its length
// before it as a varint, so that ("ab", "c") differs from ("a", "bc").
func Of(fields ...string) Sum {
	b := make([]byte, 0, 256) // usually enough to stay on the stack
	for _, field := range fields {
		b = append(binary.AppendUvarint(b, uint64(len(field))), field...)
	}
	sum := sha256.Sum256(b)
	return Sum(sum[:Size])
}

// String returns s as 32 hexadecimal digits.
func (s Sum) String() string { return hex.EncodeToString(s[:]) }

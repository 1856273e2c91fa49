package ordered

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
	"unicode/utf16"
)

// Partitioner names a way to map keys to partitions. Each is the same on every
// broker, and never changes.
type Partitioner string

// The partitioners, with their equivalents in Java.
const (
	// Murmur2 is the default of Java's Kafka client.
	Murmur2 Partitioner = "murmur2"
	// JavaHash is Math.abs(key.hashCode() % n).
	JavaHash Partitioner = "java-hash"
	// Numeric is Long.parseLong(key) % n. It refuses other and negative keys.
	Numeric Partitioner = "numeric"
)

type partitionFunc func(key string, n int) (int, error)

func (t Topic) partitioner() (partitionFunc, error) {
	if t.PartitionFunc != nil {
		if t.Partitioner != "" {
			return nil, invalid("Topic.Partitioner and PartitionFunc are both set")
		}
		return func(key string, n int) (int, error) {
			p := t.PartitionFunc(key, n)
			if p < 0 || p >= n {
				return 0, fmt.Errorf("Topic.PartitionFunc returned %d, want 0 to %d", p, n-1)
			}
			return p, nil
		}, nil
	}
	switch Partitioner(strings.ToLower(string(t.Partitioner))) {
	case "", Murmur2:
		return func(key string, n int) (int, error) { return int(murmur2(key)&0x7fffffff) % n, nil }, nil
	case JavaHash:
		return func(key string, n int) (int, error) {
			p := int(javaHashCode(key)) % n
			return max(p, -p), nil
		}, nil
	case Numeric:
		return func(key string, n int) (int, error) {
			number, err := strconv.ParseInt(key, 10, 64)
			if err != nil || number < 0 {
				return 0, errors.New("the numeric partitioner needs a key that is a whole number from 0")
			}
			return int(number % int64(n)), nil
		}, nil
	default:
		return nil, invalid("Topic.Partitioner is %q, want %s, %s or %s", t.Partitioner, Murmur2, JavaHash, Numeric)
	}
}

// murmur2 is 32-bit MurmurHash2 with Kafka's seed. kafka-go has it only in its
// client package, which programs on other brokers must not link.
func murmur2(key string) uint32 {
	const seed, m = 0x9747b28c, 0x5bd1e995
	h := seed ^ uint32(len(key))
	for ; len(key) >= 4; key = key[4:] {
		word := (uint32(key[0]) | uint32(key[1])<<8 | uint32(key[2])<<16 | uint32(key[3])<<24) * m
		h = h*m ^ (word^word>>24)*m
	}
	if key != "" {
		for i := range len(key) {
			h ^= uint32(key[i]) << (8 * i)
		}
		h *= m
	}
	h = (h ^ h>>13) * m
	return h ^ h>>15
}

// javaHashCode is Java's String.hashCode, which runs over UTF-16 code units.
func javaHashCode(key string) int32 {
	var h int32
	for _, r := range key {
		if utf16.RuneLen(r) == 2 {
			var high rune
			high, r = utf16.EncodeRune(r)
			h = 31*h + high
		}
		h = 31*h + r
	}
	return h
}

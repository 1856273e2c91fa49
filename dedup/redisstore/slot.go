package redisstore

import (
	"strconv"
	"strings"
	"sync"

	"github.com/orderedmq/orderedmq/internal/digest"
)

// Key returns a Redis key for the data called name that belongs to a message
// key, such as "{order-1}:balance". On Redis Cluster a handler may write only to
// its message key's slot, and all such keys are in it. Different arguments give
// different results, also for a message key that cannot be a hash tag.
func Key(messageKey, name string) string {
	if tag := hashTag(messageKey); tag != messageKey {
		return "{" + tag + "}#" + name
	}
	return "{" + messageKey + "}:" + name
}

// hashTag returns the text that decides a message key's slot.
func hashTag(messageKey string) string {
	if messageKey == "" || strings.Contains(messageKey, "}") {
		return digest.Of(messageKey).String()
	}
	return messageKey
}

const slots = 16384

// slotOf returns a Redis key's slot as the Cluster specification defines it.
// Go-redis does not export its own function.
func slotOf(key string) uint16 {
	if _, rest, ok := strings.Cut(key, "{"); ok {
		if tag, _, ok := strings.Cut(rest, "}"); ok && tag != "" {
			key = tag
		}
	}
	var crc uint16 // CRC-16/XMODEM
	for i := range len(key) {
		x := crc>>8 ^ uint16(key[i])
		x ^= x >> 4
		crc = crc<<8 ^ x<<12 ^ x<<5 ^ x
	}
	return crc % slots
}

// slotTags has a short hash tag for each slot: the lowest number in base 36 that
// falls in it. With these, a marker's name does not grow with its key, and the
// journal can rebuild it from two bytes.
var slotTags = sync.OnceValue(func() *[slots]string {
	var tags [slots]string
	for n, missing := int64(0), slots; missing > 0; n++ {
		tag := strconv.FormatInt(n, 36)
		if slot := slotOf(tag); tags[slot] == "" {
			tags[slot] = "{" + tag + "}"
			missing--
		}
	}
	return &tags
})

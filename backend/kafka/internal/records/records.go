// Package records writes and reads Kafka's record batches, format 2.
//
// kafka-go has both, but its writer cannot number a batch, and its readers
// deliver aborted records, hide where a batch ends and allocate per record.
package records

import (
	"hash/crc32"

	"github.com/orderedmq/orderedmq/backend"
)

// The headers that carry what a record has no field for.
const (
	headerID   = backend.HeaderPrefix + "id"
	headerTag  = backend.HeaderPrefix + "tag"
	headerSeq  = backend.HeaderPrefix + "seq"
	headerTime = backend.HeaderPrefix + "time"
)

// Where each field of a batch's header starts.
const (
	atLength      = 8
	atLeaderEpoch = 12 // The length counts from here.
	atMagic       = 16
	atChecksum    = 17
	atAttributes  = 21 // The checksum covers the batch from here.
	atLastDelta   = 23
	atBaseTime    = 27
	atMaxTime     = 35
	atProducerID  = 43
	atEpoch       = 51
	atSequence    = 53
	atCount       = 57

	// HeaderSize is the size of a batch without records.
	HeaderSize = 61
)

const magic = 2

// The bits of a batch's attributes.
const (
	codecMask        = 0x07
	appendTimeBit    = 0x08
	transactionalBit = 0x10
	controlBit       = 0x20
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

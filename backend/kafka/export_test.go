package kafka

import (
	"github.com/orderedmq/orderedmq/backend"
	"github.com/orderedmq/orderedmq/backend/kafka/internal/records"
)

// NextStamp returns the number of partition 0's next batch, for a test to put
// out of step with the broker.
func NextStamp(w backend.Writer) *records.Stamp {
	own, _ := w.(*writer)
	return &own.sequences[0].next
}

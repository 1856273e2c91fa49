package scenario

import (
	"bytes"
	"errors"
	"math"
	"math/rand/v2"
	"strings"
	"time"

	"github.com/orderedmq/orderedmq/conformance/internal/history"
	"github.com/orderedmq/orderedmq/ordered"
)

func producers(r *run) {
	r.plan(history.CancelSend)
	r.spec.Behaviour.Delay = time.Millisecond
	r.begin()
	r.join(2)
	other := r.producerOn(r.open(ordered.Config{URL: r.URL}), r.topic())
	shared := someKeys[:8]

	// In turns, the two have an order between them; side by side, each its own.
	r.inject(history.TwoProducers, other.name)
	for range 20 * r.Sizes.Rounds {
		r.send(r.main, r.each(shared)...)
		r.send(other, r.each(shared)...)
	}
	r.flow(func(dice *rand.Rand) { r.pipeline(other, r.batch(dice, burst, shared)) })

	// A send that is cancelled either never arrives, or arrives in its place.
	for i := range 100 * r.Sizes.Rounds {
		if r.try(time.Duration(i%20)*100*time.Microsecond, r.main, r.batch(r.dice, 4, shared)...) != nil {
			r.inject(history.CancelSend, r.main.name)
		}
		if i%4 == 3 {
			r.send(r.main, r.batch(r.dice, 4, shared)...)
		}
	}
}

// oddTexts are tried as a key, an id, a tag, and a header's name and value.
var oddTexts = []string{
	"Plain", "plain", "plain ", " plain", "two words", "a || b", "*", "a.b#", "{tag}", "%41", `"'\`, "line\r\nbreak",
	"é", "e\u0301", "订单😀", "nul\x00", "one\x01two\x02three", "\xff\xfe", "", "0", "null",
	strings.Repeat("x", 255), strings.Repeat("x", 256), strings.Repeat("y", 40<<10), strings.Repeat("z", 200<<10),
	// These mean something to a broker.
	"CC", "BCC", "x-death", "x-delivery-count", "DELAY", "TAGS", "KEYS", "UNIQ_KEY", "WAIT", "TRAN_MSG", "ordmq-id",
}

func content(r *run) {
	r.spec.Behaviour.Delay = 0
	r.begin()
	r.join(1)
	var msgs []ordered.Message
	vary := func(change func(*ordered.Message)) {
		m := r.next(someKeys[len(msgs)%len(someKeys)])
		change(&m)
		msgs = append(msgs, m)
	}
	for _, text := range oddTexts {
		msgs = append(msgs, r.next(text))
		vary(func(m *ordered.Message) { m.ID += text })
		vary(func(m *ordered.Message) { m.Tag = text })
		vary(func(m *ordered.Message) { m.Headers = map[string]string{text: "3"} })
		vary(func(m *ordered.Message) { m.Headers = map[string]string{"name": text, "Name": "other"} })
		vary(func(m *ordered.Message) { m.Body = []byte(text) })
	}
	for _, size := range []int{4 << 10, 512 << 10, 1 << 20, 5 << 20} {
		vary(func(m *ordered.Message) { m.Body = bytes.Repeat([]byte{0x78, 0x9c, 0, 0xff}, size/4) })
	}
	for _, seq := range []uint64{1, math.MaxInt64, math.MaxUint64} {
		vary(func(m *ordered.Message) { m.Seq, m.Body = seq, nil })
	}

	for _, m := range msgs {
		r.inject(history.OddContent, r.main.name)
		// The broker may refuse any of these, but it has to say so.
		if err := r.try(r.Patience, r.main, m); !errors.Is(err, ordered.ErrNotSent) {
			r.must("send odd content", err)
		}
	}
	r.send(r.main, r.each(someKeys)...)
}

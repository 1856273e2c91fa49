package main

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/orderedmq/orderedmq/ordered"
)

const maxLineBytes = 64 << 20

// input is a message, or why there is none, and its line number.
type input struct {
	line    int
	message ordered.Message
	err     error
}

// readLines parses r up to its first bad line. It runs apart from the sender,
// which must be able to stop while a read blocks.
func readLines(ctx context.Context, r io.Reader, inputs chan<- input) {
	defer close(inputs)
	emit := func(in input) bool {
		select {
		case inputs <- in:
			return in.err == nil
		case <-ctx.Done():
			return false
		}
	}
	lines := bufio.NewScanner(transform.NewReader(r, unicode.BOMOverride(transform.Nop)))
	lines.Buffer(nil, maxLineBytes)
	n := 1
	for ; lines.Scan(); n++ {
		if data := bytes.TrimSpace(lines.Bytes()); len(data) > 0 {
			if m, err := parseLine(data); !emit(input{n, m, err}) {
				return
			}
		}
	}
	if err := lines.Err(); errors.Is(err, bufio.ErrTooLong) {
		emit(input{line: n, err: fmt.Errorf("longer than %d MiB", maxLineBytes>>20)})
	} else if err != nil {
		emit(input{line: n, err: err})
	}
}

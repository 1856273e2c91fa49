package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"

	"github.com/orderedmq/orderedmq/backend"
	"github.com/orderedmq/orderedmq/ordered"
)

// events returns n lines, spread over ten keys, with their numbers as ids.
func events(n int) string {
	var b strings.Builder
	for i := range n {
		fmt.Fprintf(&b, `{"key":"k%d","id":"%d","tag":"t%d","body":{"n":%[2]d}}`+"\n", i%10, i, i%2)
	}
	return b.String()
}

func (s *shell) lag() int64 {
	return decodeLines[lagReport](s, s.ok("", "lag TOPIC --group GROUP --json"))[0].Lag
}

func TestConsumeIntoProduceCopiesATopic(t *testing.T) {
	onEveryBroker(t, func(s *shell) {
		const odd = `{"key":"é","id":"b","seq":7,"headers":{"h":"v"},"body_base64":"/wA=","time":"2020-01-02T03:04:05.678Z"}`
		s.ok(events(299)+odd, "produce TOPIC --partitions 2 --groups GROUP")
		s.await("the lag", func() bool { return s.lag() == 300 })

		// The second command must find the partition count, and start where the first stopped.
		printed := s.ok("", "consume TOPIC --group GROUP --count 7")
		assert.EqualValues(s, 293, s.lag())
		printed += s.ok("", "consume TOPIC --group GROUP --count 293")
		original := s.messagesByKey(printed)
		assert.Equal(s, s.messagesByKey(odd)["é"], original["é"])
		require.Len(s, original["k3"], 30)
		for i, m := range original["k3"] {
			assert.JSONEq(s, fmt.Sprintf(`{"n":%d}`, 10*i+3), string(m.Body))
		}

		s.ok(printed, "produce TOPIC-copy --partitions 1 --groups GROUP")
		assert.Equal(s, original, s.messagesByKey(s.ok("", "consume TOPIC-copy --group GROUP --count 300")))
	})
}

func TestConsumeCommitsOnlyWhatItWrote(t *testing.T) {
	s := newShell(t, "mem://?commit=offset")
	s.ok(events(1000), "produce TOPIC")
	var written strings.Builder
	o := s.pipe(t.Context(), nil, writerFunc(func(p []byte) (int, error) {
		if written.Len() > 10_000 {
			return 0, errors.New("disk full")
		}
		return written.Write(p)
	}), "consume TOPIC --group GROUP")
	assert.Equal(t, exitFailure, o.code)
	assert.Contains(t, o.stderr, "ordmq: disk full; what was not written stays")

	lines := slices.Sorted(strings.Lines(written.String() + s.ok("", "consume TOPIC --group GROUP --idle 100ms")))
	assert.Len(t, lines, 1000)
	assert.Len(t, slices.Compact(lines), 1000)
}

func TestIdleDoesNotCountASlowReader(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newShell(t, "mem://")
		s.ok(events(20), "produce TOPIC")
		lines := 0
		o := s.pipe(t.Context(), nil, writerFunc(func(p []byte) (int, error) {
			time.Sleep(3 * time.Second)
			lines += strings.Count(string(p), `"tag":"t1"`)
			return len(p), nil
		}), "consume TOPIC --group GROUP --idle 1s --tags t1")
		assert.Equal(t, outcome{}, o)
		assert.Equal(t, 10, lines)
		assert.Zero(t, s.lag())
	})
}

func TestProduceStopsAtABadLine(t *testing.T) {
	for bad, want := range map[string]string{
		`{"key":"k",`: "line 5: unexpected EOF",
		`{"key":"k","body":"` + strings.Repeat("x", 5000) + `"}`: "max_message_bytes",
		`{"key":"k","headers":{"ordmq-x":""}}`:                   "reserved",
	} {
		s := newShell(t, "mem://?max_message_bytes=4096")
		o := s.run(events(3)+"\n"+bad+"\n"+events(3), "produce TOPIC")
		assert.Equal(t, exitFailure, o.code)
		assert.Contains(t, o.stderr, "ordmq: line 5: ")
		assert.Contains(t, o.stderr, want)
		assert.Contains(t, o.stderr, "sent 3 messages: all up to line 3, and none after it")
		assert.EqualValues(t, 3, s.lag())
	}
}

func TestProduceReadsWhatWindowsSaves(t *testing.T) {
	windows := strings.ReplaceAll(events(3), "\n", "\r\n\r\n")
	wide, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(windows)
	require.NoError(t, err)
	for _, text := range []string{windows, "\ufeff" + windows, wide} {
		assert.JSONEq(t, `{"sent":3,"unconfirmed":0,"through_line":5}`, newShell(t, "mem://").ok(text, "produce TOPIC --json"))
	}
}

// mute is a broker that stores nothing.
type mute struct{ backend.Conn }

type muteWriter struct{ backend.Writer }

func (m mute) Writer(ctx context.Context, t backend.Topic) (backend.Writer, error) {
	w, err := m.Conn.Writer(ctx, t)
	return muteWriter{w}, err
}

func (muteWriter) Append(_ context.Context, batches []backend.Batch) {
	for i := range batches {
		batches[i].Err = errors.New("no answer")
	}
}

func init() {
	backend.Register("mute", func(ctx context.Context, t backend.Target) (backend.Conn, error) {
		t.Scheme = "mem"
		conn, err := backend.Open(ctx, t)
		return mute{conn}, err
	})
}

func TestProduceEndsWhileItsInputStaysOpen(t *testing.T) {
	for name, c := range map[string]struct {
		url       string
		meanwhile func(s *shell, interrupt func(), input io.Writer)
		code      int
		stderr    string
	}{
		"Ctrl-C": {
			"mem://", func(_ *shell, interrupt func(), _ io.Writer) { interrupt() },
			exitInterrupted, "sent 3 messages: all up to line 3",
		},
		"silent broker": {
			"mute://", func(*shell, func(), io.Writer) {},
			exitFailure, "(?s)confirmed nothing for 1m0s.*no answer.*could not confirm 3; .*go on from line 1",
		},
		"deleted topic": {"mem://", func(s *shell, _ func(), input io.Writer) {
			assert.NoError(s, s.client.DeleteTopic(s.Context(), ordered.Topic{Name: s.topic}))
			fmt.Fprint(input, events(1))
		}, exitFailure, "(?s)topic deleted.*sent 3 messages and could not confirm 1"},
	} {
		synctest.Test(t, func(t *testing.T) {
			s := newShell(t, c.url)
			ctx, interrupt := context.WithCancel(t.Context())
			defer interrupt()
			r, w := io.Pipe()
			defer w.Close()
			go func() {
				fmt.Fprint(w, events(3))
				time.Sleep(time.Second)
				c.meanwhile(s, interrupt, w)
			}()
			o := s.pipe(ctx, r, io.Discard, "produce TOPIC")
			assert.Equal(t, c.code, o.code, name)
			assert.Regexp(t, c.stderr, o.stderr, name)
		})
	}
}

func TestWatchersStopCleanlyOnCtrlC(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newShell(t, "mem://")
		s.ok(events(5), "produce TOPIC --partitions 1")
		for _, c := range []struct {
			command, shown string
			times          int
		}{
			{"lag TOPIC --group GROUP --watch", "PARTITION  LAG\n0          5\ntotal      5\n", 3},
			{"consume TOPIC --group GROUP", `"partition":0,"attempt":1}`, 5},
		} {
			ctx, cancel := context.WithTimeout(t.Context(), 5*time.Second)
			var out strings.Builder
			assert.Equal(t, outcome{}, s.pipe(ctx, nil, &out, c.command))
			assert.Equal(t, c.times, strings.Count(out.String(), c.shown), out.String())
			cancel()
		}
		assert.Zero(t, s.lag())
	})
}

func TestExitCodes(t *testing.T) {
	s := newShell(t, "mem://")
	s.ok("", "produce TOPIC")
	for command, want := range map[string]outcome{
		"--version":                           {0, "ordmq version", ""},
		"completion bash":                     {0, "bash completion", ""},
		"prodce":                              {exitUsage, "", "Did you mean this?"},
		"produce":                             {exitUsage, "", "TOPIC is missing"},
		"consume TOPIC":                       {exitUsage, "", `"group" not set`},
		"consume TOPIC --group g --count 0":   {exitUsage, "", "must be positive"},
		"consume TOPIC --group g --tags a||":  {exitUsage, "", "tags separated by"},
		"produce TOPIC --partitions -1":       {exitUsage, "", "want 1 to 4096"},
		"lag TOPIC":                           {exitUsage, "", "give --group"},
		"keys lst":                            {exitUsage, "", `unknown command "lst"`},
		"keys list TOPIC --group g":           {exitUsage, "", "give --store, --admin"},
		"keys list TOPIC --admin localhost:1": {exitUsage, "", "--admin wants"},
		"produce TOPIC --partitions 3":        {exitFailure, "", "the broker has 8"},
		"produce TOPIC --config absent.yaml":  {exitFailure, "", "absent.yaml"},
		"lag TOPIC-typo --group g":            {exitFailure, "", "does not exist"},
		"dead list TOPIC --group g":           {exitFailure, "", "does not exist"},
	} {
		o := s.run("", command)
		assert.Equal(t, want.code, o.code, command)
		assert.Contains(t, o.stdout, want.stdout, command)
		assert.Contains(t, o.stderr, want.stderr, command)
	}
}

func TestInterruptIsNotTheEndOfTheInput(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	inputs := make(chan input)
	close(inputs)
	for range 100 { // Both are ready, and select picks at random.
		require.ErrorIs(t, new(upload).send(ctx, inputs), context.Canceled)
	}
}

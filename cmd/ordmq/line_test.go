package main

import (
	"bytes"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/orderedmq/orderedmq/ordered"
)

func TestBodyForms(t *testing.T) {
	for field, want := range map[string][]byte{
		``:                             nil,
		`,"body":""`:                   {},
		`,"body":"a\n\u00e9"`:          []byte("a\né"),
		`,"body": {"n": 1.50, "a":[]}`: []byte(`{"n": 1.50, "a":[]}`),
		`,"body":12345678901234567890`: []byte("12345678901234567890"),
		`,"body":null`:                 []byte("null"),
		`,"body_base64":"/wA="`:        {0xff, 0},
	} {
		m, err := parseLine([]byte(`{"key":"k"` + field + `}`))
		require.NoError(t, err, field)
		assert.Equal(t, want, m.Body, field)
	}
}

func TestNumbersAndTimesAsExportsWriteThem(t *testing.T) {
	for _, fields := range []string{
		`"seq":7,"time":"1970-01-01T00:00:01.5Z"`,
		`"seq":7.0,"time":"1970-01-01 01:00:01.5+01"`,
		`"seq":"7","time":"1970-01-01T01:00:01.500+0100"`,
	} {
		m, err := parseLine([]byte(`{"key":"k",` + fields + `}`))
		require.NoError(t, err, fields)
		assert.EqualValues(t, 7, m.Seq, fields)
		assert.EqualValues(t, 1500, m.Time.UnixMilli(), fields)
	}
}

func TestEscapesThatLoseNothingAreRead(t *testing.T) {
	m, err := parseLine([]byte(`{"key":"\ud83d\uDE00\\ud800","body":["\ud800"]}`))
	require.NoError(t, err)
	assert.Equal(t, ordered.Message{Key: `😀\ud800`, Body: []byte(`["\ud800"]`)}, m)
}

func TestBadLinesNameTheirCause(t *testing.T) {
	for text, want := range map[string]string{
		`{`:                                          "want one JSON object on each line",
		`key,body`:                                   "want one JSON object on each line",
		`[{"key":"k"}]`:                              "found a JSON array",
		`{"key":"a"}{"key":"b"}`:                     "text follows",
		`{"body":"b"}`:                               `"key" is missing`,
		`{"key":7}`:                                  `"key" holds a JSON number, want a string in quotes`,
		`{"key":"k","seq":-1}`:                       "want a whole number from 1",
		`{"key":"k\udcff"}`:                          "half of a surrogate pair",
		`{"key":"k","body":"\uD83D!"}`:               "half of a surrogate pair",
		`{"key":"k","time":"unix-ms:1.5e12"}`:        `"time" is "unix-ms:1.5e12"`,
		`{"key":"k","bdy":1}`:                        `unknown field "bdy"`,
		`{"key":"k","time":"today"}`:                 `"time" is "today"`,
		`{"key":"k","body_base64":"*"}`:              "base64",
		`{"key":"k","key_base64":"aw=="}`:            "both key and key_base64",
		`{"key":"k","body":"","body_base64":"aw=="}`: "both body and body_base64",
		"{\"key\":\"caf\xe9\"}":                      "not UTF-8",
	} {
		_, err := parseLine([]byte(text))
		assert.ErrorContains(t, err, want, text)
	}
}

func FuzzLinesCarryAnyMessageAsPlainText(f *testing.F) {
	f.Add("k", "", []byte("<é>"), int64(1001))
	f.Add("\xff", "\x00\xfe", []byte{0x80}, int64(-1))
	f.Add("\x1b[2J\u009b\x7f", "\u202e\U000e0001", []byte("\\\u0085\r\n"), int64(1<<52))
	f.Fuzz(func(t *testing.T, key, text string, body []byte, ms int64) {
		sent := ordered.Message{
			Key: "k" + key, ID: text, Tag: text, Seq: 1<<64 - 1, Body: body,
			Headers: map[string]string{"a": text, "b" + key: ""}, Time: time.UnixMilli(ms).UTC(),
		}
		var out bytes.Buffer
		require.NoError(t, printJSON(&out, newLine(&sent)))
		got, err := parseLine(out.Bytes())
		require.NoError(t, err)
		assert.Equal(t, sent, got)

		shown := strings.TrimSuffix(out.String(), "\n") + printable(key)
		assert.False(t, strings.ContainsFunc(shown, func(r rune) bool { return !strconv.IsGraphic(r) }), "%q", shown)
		assert.Equal(t, key, unquoted(printable(key)))
	})
}

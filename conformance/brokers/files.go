package brokers

import (
	"fmt"
	"io"
	"maps"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// settings holds a server's configuration by name.
type settings map[string]string

// with returns a copy of s in which overrides take precedence.
func (s settings) with(overrides map[string]string) settings {
	merged := maps.Clone(s)
	maps.Copy(merged, overrides)
	return merged
}

// format applies layout to each name and value, in order of name.
func (s settings) format(layout string) []string {
	lines := make([]string, 0, len(s))
	for _, name := range slices.Sorted(maps.Keys(s)) {
		lines = append(lines, fmt.Sprintf(layout, name, s[name]))
	}
	return lines
}

// file returns the text of a configuration file whose lines have this layout.
func (s settings) file(layout string) string { return strings.Join(s.format(layout+"\n"), "") }

func writeFiles(dir string, files map[string]string) error {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	for name, text := range files {
		path := filepath.Join(dir, name)
		if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
			return err
		}
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			return err
		}
	}
	return nil
}

// readFrom reads to the end without moving the offset, which a child shares.
func readFrom(f *os.File, offset int64) ([]byte, error) {
	return io.ReadAll(io.NewSectionReader(f, offset, math.MaxInt64-offset))
}

// tail returns the end of a log, to explain a failure.
func tail(path string) string {
	text, err := os.ReadFile(path)
	if err != nil {
		return err.Error()
	}
	return lastLines(string(text))
}

func lastLines(text string) string {
	const count = 50
	lines := strings.Split(strings.TrimSpace(text), "\n")
	return strings.Join(lines[max(0, len(lines)-count):], "\n")
}

// Package docs_test keeps the manual true: its Go compiles and its links lead somewhere.
package docs_test

import (
	"encoding/json"
	"fmt"
	"go/format"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var (
	fenced      = regexp.MustCompile("(?ms)^```(\\w*)[^\n]*\n(.*?)^```$")
	inlineCode  = regexp.MustCompile("`[^`\n]*`")
	link        = regexp.MustCompile(`\]\(([^)\s]+)[^)]*\)|(?m:^\[[^\]]+\]: +(\S+))|(?:src|href)="([^"]+)"`)
	heading     = regexp.MustCompile(`(?m)^#+ +(.+)$`)
	punctuation = regexp.MustCompile(`[^\pL\pN _-]`)
)

func pages(t *testing.T) []string {
	t.Helper()
	var all []string
	for _, pattern := range []string{"../*.md", "../*/*.md", "../docs/*/*.md", "../examples/*/*.md"} {
		matches, err := filepath.Glob(pattern)
		require.NoError(t, err)
		all = append(all, matches...)
	}
	require.NotEmpty(t, all)
	return all
}

func read(t *testing.T, page string) string {
	t.Helper()
	text, err := os.ReadFile(page)
	require.NoError(t, err)
	return strings.ReplaceAll(string(text), "\r\n", "\n")
}

// Each block becomes a package of this module through an overlay, so that
// nothing is written to the source tree.
func TestGoBlocksCompile(t *testing.T) {
	dir := t.TempDir()
	overlay := map[string]string{}
	var packages []string
	for _, page := range pages(t) {
		text := read(t, page)
		for _, at := range fenced.FindAllStringSubmatchIndex(text, -1) {
			if text[at[2]:at[3]] != "go" {
				continue
			}
			code, line := text[at[4]:at[5]], strings.Count(text[:at[4]], "\n")+1
			formatted, err := format.Source([]byte(code))
			require.NoError(t, err, "%s:%d", page, line)
			assert.Equal(t, string(formatted), code, "%s:%d is not as gofmt has it", page, line)

			name := fmt.Sprintf("block%d", len(packages))
			source := filepath.Join(dir, name+".go")
			require.NoError(t, os.WriteFile(source, fmt.Appendf(nil, "//line %s:%d\n%s", page, line, code), 0o600))
			overlay[filepath.Join(name, "block.go")] = source
			packages = append(packages, "./"+name)
		}
	}
	require.NotEmpty(t, packages)
	spec, err := json.Marshal(map[string]map[string]string{"Replace": overlay})
	require.NoError(t, err)
	specFile := filepath.Join(dir, "overlay.json")
	require.NoError(t, os.WriteFile(specFile, spec, 0o600))

	// "list -export" compiles without the cost of linking.
	out, err := exec.CommandContext(t.Context(), "go",
		append([]string{"list", "-export", "-buildvcs=false", "-overlay", specFile}, packages...)...).CombinedOutput()
	require.NoError(t, err, "%s", out)
}

func TestRelativeLinksLeadSomewhere(t *testing.T) {
	for _, page := range pages(t) {
		prose := inlineCode.ReplaceAllString(fenced.ReplaceAllString(read(t, page), ""), "")
		for _, match := range link.FindAllStringSubmatch(prose, -1) {
			target, err := url.Parse(strings.Join(match[1:], ""))
			require.NoError(t, err, page)
			if target.IsAbs() {
				continue
			}
			file := page
			if target.Path != "" {
				file = filepath.Join(filepath.Dir(page), target.Path)
			}
			if _, err := os.Stat(file); err != nil {
				t.Errorf("%s links to %s: %v", page, target, err)
			} else if target.Fragment != "" && filepath.Ext(file) == ".md" && !slices.Contains(anchors(t, file), target.Fragment) {
				t.Errorf("%s links to %s, but there is no such heading", page, target)
			}
		}
	}
}

// anchors names a page's headings as GitHub does.
func anchors(t *testing.T, page string) []string {
	t.Helper()
	var all []string
	for _, match := range heading.FindAllStringSubmatch(fenced.ReplaceAllString(read(t, page), ""), -1) {
		all = append(all, strings.ReplaceAll(punctuation.ReplaceAllString(strings.ToLower(match[1]), ""), " ", "-"))
	}
	return all
}

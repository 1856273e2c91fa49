package main

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/orderedmq/orderedmq/conformance"
)

func runConformance(t *testing.T, args ...string) (code int, stdout, stderr string) {
	t.Helper()
	var out, diagnostics strings.Builder
	root := newRootCommand()
	root.SetArgs(append([]string{"conformance"}, args...))
	root.SetOut(&out)
	root.SetErr(&diagnostics)
	return execute(t.Context(), root), out.String(), diagnostics.String()
}

func TestConformanceWritesEveryReport(t *testing.T) {
	dir := t.TempDir()
	junit, html := filepath.Join(dir, "report.xml"), filepath.Join(dir, "report.html")
	code, stdout, stderr := runConformance(t, "--url", "mem://user:secret@name", "--store", "sqlite:"+filepath.Join(dir, "effects.db"),
		"--scenario", "poison,once", "--seed", "5", "--junit", junit, "--html", html, "--json")
	require.Equal(t, 0, code, stdout+stderr)
	assert.Contains(t, stderr, "poison: passed")

	var report struct {
		Passed    bool
		Scenarios []struct{ Repeat string }
	}
	require.NoError(t, json.Unmarshal([]byte(stdout), &report))
	assert.True(t, report.Passed)
	assert.Regexp(t, `^ordmq conformance --url "\$URL" --store 'sqlite:.*' --scenario once --seed 5$`, report.Scenarios[0].Repeat)
	assert.NotContains(t, stdout+stderr, "secret")
	for file, want := range map[string]string{junit: `<testcase name="independent"`, html: "PASS in"} {
		text, err := os.ReadFile(file)
		require.NoError(t, err)
		assert.Contains(t, string(text), want)
		assert.NotContains(t, string(text), "secret")
	}
}

func TestConformanceFailsIfNothingWasTested(t *testing.T) {
	code, stdout, _ := runConformance(t, "--url", "mem://", "--scenario", "network")
	assert.Equal(t, exitFailure, code)
	assert.Contains(t, stdout, "Not tested in network")
}

func TestConformanceNamesBadInput(t *testing.T) {
	for want, args := range map[string][]string{
		`no scenario "crush"`:  {"--scenario", "crush"},
		"no such file":         {"--html", filepath.Join(t.TempDir(), "missing", "report.html")},
		"smoke, quick or full": {"--profile", "long"},
	} {
		code, _, stderr := runConformance(t, append(args, "--url", "mem://")...)
		assert.NotZero(t, code)
		assert.Contains(t, stderr, want)
	}
}

func TestConformanceTakesCredentialsFromTheFile(t *testing.T) {
	path := filepath.Join(t.TempDir(), "ordmq.yaml")
	require.NoError(t, os.WriteFile(path, []byte("broker: {url: 'mem://', username: user, password: secret}"), 0o600))
	code, stdout, stderr := runConformance(t, "--config", path, "--scenario", "poison", "--json",
		"--move-to", "mem://user:secret@a", "--move-to", "mem://user:secret@b")
	require.Equal(t, 0, code, stdout+stderr)
	assert.Contains(t, stdout, `--move-to \"$MOVE_TO_1\" --move-to \"$MOVE_TO_2\"`)
	assert.NotContains(t, stdout+stderr, "secret")
}

func TestConformanceEscapesWhatABrokerSays(t *testing.T) {
	var report conformance.Report
	require.NoError(t, json.Unmarshal([]byte(`{"scenarios":[{"errors":["refused\u001b[2J\u009b"]}]}`), &report))
	for _, asJSON := range []bool{false, true} {
		var out strings.Builder
		require.NoError(t, printReport(&out, &report, asJSON))
		assert.Contains(t, out.String(), "refused")
		assert.False(t, strings.ContainsAny(out.String(), "\x1b\u009b"), "%q", out.String())
	}
}

package conformance

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/orderedmq/orderedmq/internal/drivertest"
	"github.com/orderedmq/orderedmq/ordered"
)

func TestBadConfig(t *testing.T) {
	for want, config := range map[string]Config{
		"URL is empty":              {},
		"unknown URL scheme":        {URL: "nats://user:secret@host"},
		"unknown URL parameter":     {URL: "mem://?what=1"},
		"want smoke, quick or full": {URL: "mem://", Profile: "slow"},
		`no scenario "crush"`:       {URL: "mem://", Scenarios: []string{"crush"}},
		"must not be negative":      {URL: "mem://", Soak: -1},
		"conformance/stores":        {URL: "mem://", Store: "oracle://user:secret@host"},
	} {
		_, err := Check(t.Context(), config)
		require.ErrorIs(t, err, ordered.ErrConfig, want)
		assert.Contains(t, err.Error(), want)
		assert.NotContains(t, err.Error(), "secret")
	}
}

func TestWhatCannotBeInjectedDoesNotPass(t *testing.T) {
	report, err := Check(t.Context(), Config{URL: "mem://", Scenarios: []string{"network", "broker-restart"}})
	require.NoError(t, err)
	for _, s := range report.Scenarios {
		assert.EqualValues(t, "not tested", s.Status("durable"))
	}
	assert.False(t, report.Passed())
}

type onWrite func(line string)

func (f onWrite) Write(p []byte) (int, error) { f(string(p)); return len(p), nil }

func TestCancellingLeavesNothingRunning(t *testing.T) {
	defer goleak.VerifyNone(t, append(drivertest.IgnoreRocketMQ(), goleak.IgnoreCurrent())...)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	report, err := Check(ctx, Config{URL: "mem://", Profile: Smoke, Progress: onWrite(func(string) { cancel() })})
	require.ErrorIs(t, err, context.Canceled)
	for _, s := range report.Scenarios {
		assert.Empty(t, s.Violations, "being interrupted is no violation")
	}
}

func TestSoakRepeatsUntilItIsStopped(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	rounds := 0
	report, err := Check(ctx, Config{
		URL: "mem://", InProcess: true, Scenarios: []string{"producers"}, Soak: time.Hour,
		Progress: onWrite(func(line string) {
			if strings.HasPrefix(line, "so far") {
				if rounds++; rounds == 3 {
					cancel()
				}
			}
		}),
	})
	require.ErrorIs(t, err, context.Canceled)
	assert.Equal(t, 3, report.Scenarios[0].Runs)
	assert.True(t, report.Passed())
}

func TestRepeatCommand(t *testing.T) {
	assert.Equal(t, `ORDMQ_CONFORMANCE_SEED=7 go test -run '^TestA$/^v1\.2$/^crash$'`, repeatCommand(7, "TestA/v1.2/crash"))
}

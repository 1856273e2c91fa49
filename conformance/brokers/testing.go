package brokers

import (
	"context"
	"os"
	"slices"
	"sync"
	"testing"
)

// serversVariable allows tests to install and start servers: "1" for those of
// every run, "all" for the extended tests too.
const serversVariable = "ORDMQ_TEST_SERVERS"

// shared starts each kind at most once for a test binary. The servers end with it.
var shared = func() map[Kind]func() (*Server, error) {
	starters := map[Kind]func() (*Server, error){}
	for _, kind := range Kinds() {
		starters[kind] = sync.OnceValues(func() (*Server, error) {
			return Start(context.Background(), kind, Options{Progress: os.Stderr})
		})
	}
	return starters
}()

// URL returns the URL of a server that the test shares with others, so it must
// use names of its own and leave the server running.
//
// That is the server in the kind's [Kind.Variable], if set. Otherwise, if
// ORDMQ_TEST_SERVERS is 1 or all, the test binary starts one, and the test fails
// if it cannot. Otherwise the test is skipped.
func URL(t testing.TB, kind Kind) string {
	t.Helper()
	kind, err := ParseKind(string(kind))
	if err != nil {
		t.Fatal(err)
	}
	if url := os.Getenv(kind.Variable()); url != "" {
		return url
	}
	if !enabled(t) {
		t.Skipf("needs %s: run `make test`, or set %s=1 or %s", kind, serversVariable, kind.Variable())
	}
	s, err := shared[kind]()
	if err != nil {
		t.Fatal(err)
	}
	return s.URL()
}

// Private starts a server for this test alone, and closes it when the test
// ends. It skips the test unless ORDMQ_TEST_SERVERS is 1 or all.
func Private(t testing.TB, kind Kind, opts Options) *Server {
	t.Helper()
	skipUnlessEnabled(t, kind)
	if opts.Progress == nil {
		opts.Progress = t.Output()
	}
	_, benchmark := t.(*testing.B)
	opts.shortLived = !benchmark
	s, err := Start(t.Context(), kind, opts)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if t.Failed() {
			for _, n := range slices.Concat(s.nodes, s.support) {
				t.Logf("end of the output of %s %s:\n%s", kind, n.name, tail(n.LogFile()))
			}
		}
		if err := s.Close(); err != nil {
			t.Error(err)
		}
	})
	return s
}

// Extended skips the test unless ORDMQ_TEST_SERVERS is all, as under
// `make test-all`. It marks tests of clusters, Java peers and old versions.
func Extended(t testing.TB) {
	t.Helper()
	if !enabled(t) || os.Getenv(serversVariable) != "all" {
		t.Skipf("extended test: run `make test-all`, or set %s=all", serversVariable)
	}
}

func skipUnlessEnabled(t testing.TB, kind Kind) {
	t.Helper()
	if !enabled(t) {
		t.Skipf("needs a %s of its own: run `make test`, or set %s=1", kind, serversVariable)
	}
}

func enabled(t testing.TB) bool {
	t.Helper()
	switch value := os.Getenv(serversVariable); value {
	case "1", "all":
		return true
	case "", "0":
	default:
		// A typo must not turn a whole run into skips.
		t.Fatalf("%s is %q: want 0, 1 or all", serversVariable, value)
	}
	return false
}

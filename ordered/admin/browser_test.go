package admin_test

import (
	"bufio"
	"bytes"
	"encoding/json"
	"io"
	"net/http"
	"os"
	"os/exec"
	"regexp"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// browser is a headless Chromium, driven through the W3C WebDriver protocol.
type browser struct {
	t   *testing.T
	url string
}

type object = map[string]any

func newBrowser(t *testing.T) *browser {
	t.Helper()
	program, err := exec.LookPath("chromedriver")
	if err != nil {
		const needs = "needs chromedriver and Chromium on PATH (Debian: chromium chromium-driver)"
		require.Empty(t, os.Getenv("ORDMQ_TEST_SERVERS"), needs)
		t.Skip(needs)
	}
	profile := t.TempDir()
	driver := exec.Command(program, "--port=0")
	output, err := driver.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, driver.Start())
	t.Cleanup(func() {
		_ = driver.Process.Kill()
		_ = driver.Wait()
	})

	b := &browser{t: t}
	started := regexp.MustCompile(`started successfully on port (\d+)`)
	for lines := bufio.NewScanner(output); b.url == ""; {
		require.True(t, lines.Scan(), "chromedriver did not start")
		if port := started.FindStringSubmatch(lines.Text()); port != nil {
			b.url = "http://127.0.0.1:" + port[1]
		}
	}
	go io.Copy(io.Discard, output) //nolint:errcheck // Ends with the driver.

	args := []string{
		"--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking",
		"--disable-component-update", "--disable-sync", "--disable-dev-shm-usage", "--window-size=1100,1000",
		"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--user-data-dir=" + profile,
	}
	if os.Geteuid() == 0 { // Chromium's sandbox refuses root.
		args = append(args, "--no-sandbox")
	}
	session := call[struct{ SessionID string }](b, http.MethodPost, "/session", object{"capabilities": object{
		"alwaysMatch": object{"goog:chromeOptions": object{"args": args}, "timeouts": object{"implicit": patience.Milliseconds()}},
	}})
	b.url += "/session/" + session.SessionID
	t.Cleanup(func() { call[any](b, http.MethodDelete, "", object{}) })
	return b
}

func call[T any](b *browser, method, path string, params object) T {
	b.t.Helper()
	body, err := json.Marshal(params)
	require.NoError(b.t, err)
	req, err := http.NewRequest(method, b.url+path, bytes.NewReader(body))
	require.NoError(b.t, err)
	req.Close = true
	resp, err := http.DefaultClient.Do(req)
	require.NoError(b.t, err)
	defer resp.Body.Close()
	body, err = io.ReadAll(resp.Body)
	require.NoError(b.t, err)
	require.Equal(b.t, http.StatusOK, resp.StatusCode, "%s: %s", path, body)
	var reply struct{ Value T }
	require.NoError(b.t, json.Unmarshal(body, &reply))
	return reply.Value
}

func (b *browser) open(url string) { call[any](b, http.MethodPost, "/url", object{"url": url}) }

func (b *browser) click(selector string) {
	b.t.Helper()
	for _, id := range call[map[string]string](b, http.MethodPost, "/element", object{"using": "css selector", "value": selector}) {
		call[any](b, http.MethodPost, "/element/"+id+"/click", object{})
	}
}

// answer accepts or dismisses a dialog, and returns its text.
func (b *browser) answer(choice string) string {
	b.t.Helper()
	text := call[string](b, http.MethodGet, "/alert/text", object{})
	call[any](b, http.MethodPost, "/alert/"+choice, object{})
	return text
}

// evaluate returns the value of a JavaScript expression as a string.
func (b *browser) evaluate(expression string) string {
	b.t.Helper()
	return call[string](b, http.MethodPost, "/execute/sync", object{"script": "return Promise.resolve(" + expression + ").then(String)", "args": []any{}})
}

// await waits until the page shows text.
func (b *browser) await(text string) {
	b.t.Helper()
	var shown string
	for deadline := time.Now().Add(patience); time.Now().Before(deadline); time.Sleep(50 * time.Millisecond) {
		if shown = b.evaluate("document.body.innerText"); regexp.MustCompile(text).MatchString(shown) {
			break
		}
	}
	if !assert.Regexp(b.t, text, shown) {
		b.t.FailNow()
	}
}

// screenshot saves a picture, which go test -artifacts keeps.
func (b *browser) screenshot(name string) {
	b.t.Helper()
	png := call[[]byte](b, http.MethodGet, "/screenshot", object{})
	require.NoError(b.t, os.WriteFile(b.t.ArtifactDir()+"/"+name+".png", png, 0o600))
}

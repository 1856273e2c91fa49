package admin_test

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"regexp"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/orderedmq/orderedmq/ordered"
	"github.com/orderedmq/orderedmq/ordered/admin"
)

func TestPageInABrowser(t *testing.T) {
	b := newBrowser(t)
	const markup = `<img src=x onerror="document.title='run'">`
	s := newShop(t, failing(markup+"\u202e\xff", "payment-\xff", "<b>bad</b>\x1b[2J"))
	mux := http.NewServeMux()
	mux.Handle("/ops/", admin.Handler(admin.Config{Actions: true}, s.Consumer))
	mux.Handle("/view/", http.StripPrefix("/view/", admin.Handler(admin.Config{}, s.Consumer)))
	server := httptest.NewServer(mux)
	defer server.Close()

	b.open(server.URL + "/view/")
	b.await("Live, read-only(?s).*Stuck keys: 1")
	assert.NotContains(t, b.evaluate("document.body.innerText"), "Skip")

	t.Log("The page follows what happens, and shows markup as text.")
	require.NoError(t, s.producer.Send(t.Context(), failing("order-7", "payment-7", "card declined"), ordered.Message{Key: "order-7"}))
	b.open(server.URL + "/ops/")
	b.await(`order-7\s+held\s+\d+s\s+1\s+2\s+permanent: card declined`)
	b.await(regexp.QuoteMeta(markup+`\u{202e}`) + `.*` + regexp.QuoteMeta(`<b>bad</b>\u{1b}[2J`))
	assert.Equal(t, "0", b.evaluate("document.querySelectorAll('img, b').length"))
	for i := range 1000 {
		require.NoError(t, s.producer.SendAsync(t.Context(), ordered.Message{Key: fmt.Sprint(i)}))
	}
	b.await(`(?s)Settled per second\s+[1-9].*applied [1-9]`)
	b.screenshot("page")

	t.Log("Another site can make the browser send a request, but to no effect.")
	other := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "<p>elsewhere") }))
	defer other.Close()
	b.open(other.URL)
	assert.Equal(t, "opaque", b.evaluate(fmt.Sprintf(`fetch(%q, {method: "POST", mode: "no-cors", body: %q}).then((r) => r.type)`,
		server.URL+"/ops/skip", `{"topic":"orders","group":"billing","key":"order-7","id":"payment-7"}`)))

	t.Log("Skip asks first.")
	b.open(server.URL + "/ops/")
	b.click(".skip")
	assert.Contains(t, b.answer("dismiss"), "Skip message payment-")
	b.click(".skip")
	assert.Zero(t, s.Stats().Skipped)
	b.answer("accept")
	b.await("(?s)Skipped message.*skipped 1 .*Stuck keys: 1")

	s.mended.Store(true)
	b.click(".retry")
	b.await("(?s)Retrying order-7.*No stuck keys")
	assert.Eventually(t, func() bool { return s.Stats().Applied == 1002 }, patience, 10*time.Millisecond)

	server.Close()
	b.await("No answer; these figures are old")
}

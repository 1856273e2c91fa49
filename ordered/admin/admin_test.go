package admin_test

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	_ "github.com/orderedmq/orderedmq/backend/mem"
	"github.com/orderedmq/orderedmq/ordered"
	"github.com/orderedmq/orderedmq/ordered/admin"
)

const patience = time.Minute

// shop is a running consumer that holds each message with a body, giving the
// body as the reason, until it is mended.
type shop struct {
	*ordered.Consumer
	producer *ordered.Producer
	mended   atomic.Bool
}

func newShop(t *testing.T, msgs ...ordered.Message) *shop {
	t.Helper()
	client, err := ordered.OpenConfig(t.Context(), ordered.Config{URL: "mem://" + rand.Text(), Logger: slog.New(slog.DiscardHandler)})
	require.NoError(t, err)
	s, topic := &shop{}, ordered.Topic{Name: "orders", Partitions: 4}
	s.producer, err = client.Producer(t.Context(), topic, ordered.ProducerConfig{})
	require.NoError(t, err)
	require.NoError(t, s.producer.Send(t.Context(), msgs...))
	s.Consumer, err = client.Consumer(t.Context(), topic, ordered.ConsumerConfig{Group: "billing"})
	require.NoError(t, err)
	done := make(chan error)
	go func() {
		done <- s.Consume(t.Context(), ordered.HandlerFunc(func(_ context.Context, d *ordered.Delivery) error {
			if d.Body == nil || s.mended.Load() {
				return nil
			}
			return ordered.Permanent(errors.New(string(d.Body)))
		}))
	}()
	t.Cleanup(func() { assert.NoError(t, errors.Join(<-done, client.Close(context.Background()))) })
	return s
}

func failing(key, id, why string) ordered.Message {
	return ordered.Message{Key: key, ID: id, Body: []byte(why)}
}

// serve makes a request with headers given as name, value, and lets it take effect.
func serve(h http.Handler, method, url, body string, headers ...string) *httptest.ResponseRecorder {
	synctest.Wait()
	defer synctest.Wait()
	if strings.HasPrefix(url, "/") {
		url = "http://localhost:8080" + url
	}
	r := httptest.NewRequest(method, url, strings.NewReader(body))
	r.Header.Set("Content-Type", "application/json")
	for pair := range slices.Chunk(headers, 2) {
		r.Header.Set(pair[0], pair[1])
	}
	w := httptest.NewRecorder()
	h.ServeHTTP(w, r)
	return w
}

func get[T any](t *testing.T, h http.Handler, url string) (v T) {
	t.Helper()
	require.NoError(t, json.Unmarshal(serve(h, http.MethodGet, url, "").Body.Bytes(), &v))
	return v
}

func TestStateAndLag(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newShop(t, failing("k\xff", "1", "declined"), ordered.Message{Key: "k\xff"}, ordered.Message{Key: "fine"})
		h := admin.Handler(admin.Config{}, s.Consumer)
		time.Sleep(time.Minute)

		c := get[admin.State](t, h, "/any/where/state").Consumers[0]
		assert.EqualValues(t, 1, c.Applied)
		assert.Len(t, c.Partitions, 4)
		assert.Equal(t, 2, c.Busiest[0].Buffered)
		require.Len(t, c.Stuck, 1)
		assert.Equal(t, "k\xff", c.Stuck[0].Exact().Key)
		assert.Equal(t, "permanent: declined", c.Stuck[0].Error)
		assert.Empty(t, get[admin.State](t, h, "/state?stuck=0").Consumers[0].Stuck)
		assert.Equal(t, http.StatusBadRequest, serve(h, http.MethodGet, "/state?stuck=-1", "").Code)
		assert.EqualValues(t, 2, get[[]admin.Lag](t, h, "/lag")[0].Messages[c.Stuck[0].Partition])
	})
}

const skipFirst = `{"topic":"orders","group":"billing","key":"k","id":"1"}`

func TestRepeatedSkipGivesUpOneMessage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		idle, s := newShop(t), newShop(t, failing("k", "1", "no"), failing("k", "2", "no"))
		h := admin.Handler(admin.Config{Actions: true}, idle.Consumer, s.Consumer)
		assert.Equal(t, http.StatusNoContent, serve(h, http.MethodPost, "/skip", skipFirst).Code)
		assert.Equal(t, http.StatusConflict, serve(h, http.MethodPost, "/skip", skipFirst).Code)
		assert.EqualValues(t, 1, s.Stats().Skipped)
	})
}

func TestRefusedRequestsChangeNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newShop(t, failing("k", "1", "no"))
		h := admin.Handler(admin.Config{Actions: true, Hosts: []string{"ops.example"}}, s.Consumer)
		const post = http.MethodPost
		for name, c := range map[string]struct {
			want int
			got  *httptest.ResponseRecorder
		}{
			"read-only":      {403, serve(admin.Handler(admin.Config{}, s.Consumer), post, "/skip", skipFirst)},
			"GET":            {404, serve(h, http.MethodGet, "/skip", skipFirst)},
			"cross-site":     {403, serve(h, post, "/skip", skipFirst, "Sec-Fetch-Site", "cross-site")},
			"other origin":   {403, serve(h, post, "/skip", skipFirst, "Origin", "http://localhost:9")},
			"form":           {415, serve(h, post, "/skip", skipFirst, "Content-Type", "text/plain")},
			"rebound name":   {403, serve(h, post, "http://other.example/skip", skipFirst)},
			"rebound reader": {403, serve(h, http.MethodGet, "http://other.example/state", "")},
			"no id":          {400, serve(h, post, "/skip", strings.Replace(skipFirst, `,"id":"1"`, "", 1))},
			"other group":    {409, serve(h, post, "/skip", strings.Replace(skipFirst, "billing", "audit", 1))},
			"too large":      {400, serve(h, post, "/skip", strings.Repeat(" ", 1<<20)+skipFirst)},
		} {
			assert.Equal(t, c.want, c.got.Code, name)
		}
		assert.Zero(t, s.Stats().Skipped)
		for _, host := range []string{"OPS.example:443", "[::1]:80", "127.0.0.1", "billing"} {
			assert.Equal(t, http.StatusOK, serve(h, http.MethodGet, "http://"+host+"/", "").Code, host)
		}
	})
}

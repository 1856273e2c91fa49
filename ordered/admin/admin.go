// Package admin shows running consumers over HTTP, as JSON and as a live page,
// and lets an operator retry or skip what a key is stuck on.
//
// The handler has no login, and shows keys and error texts. Mount it on a port
// that only operators reach, or behind your own authentication.
package admin

import (
	"context"
	"embed"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"net/url"
	"path"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/orderedmq/orderedmq/ordered"
)

//go:embed page
var page embed.FS

const (
	defaultStuck   = 100
	maxActionBytes = 1 << 20
	// timeout bounds what waits for a broker or a store.
	timeout = 10 * time.Second
)

// Config says what the handler permits. With its zero value, it is read-only.
type Config struct {
	// Actions allows retrying and skipping.
	Actions bool
	// Hosts lists the domain names under which the handler is reached, or "*".
	// IP addresses and names without a dot, such as localhost, always work.
	// Others are refused, since a hostile site can point its own name at a
	// private address and so pass for the same origin.
	Hosts []string
}

type handler struct {
	cfg       Config
	consumers []*ordered.Consumer
}

// Handler returns a handler for any path that ends in a slash. Below that path:
//
//	GET  ./       the page
//	GET  ./state  a [State]; ?stuck=N sets how many stuck keys, 100 by default
//	GET  ./lag    a [Lag] for each consumer, from the broker
//	POST ./retry  takes an [Action]
//	POST ./skip   takes an [Action]
//
// It refuses requests that another site makes through a browser.
func Handler(cfg Config, consumers ...*ordered.Consumer) http.Handler {
	return http.NewCrossOriginProtection().Handler(&handler{cfg, slices.Clone(consumers)})
}

func (h *handler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Content-Security-Policy",
		"default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; frame-ancestors 'none'")
	w.Header().Set("Cross-Origin-Resource-Policy", "same-origin")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	w.Header().Set("Cache-Control", "no-store")
	if !h.trusts(r.Host) {
		http.Error(w, "this host name is not in admin.Config.Hosts", http.StatusForbidden)
		return
	}
	_, name := path.Split(r.URL.Path)
	method := r.Method
	if method == http.MethodHead {
		method = http.MethodGet
	}
	switch method + " " + name {
	case "GET ":
		serveFile(w, "index.html", "text/html")
	case "GET page.js":
		serveFile(w, name, "text/javascript")
	case "GET page.css":
		serveFile(w, name, "text/css")
	case "GET state":
		h.serveState(w, r)
	case "GET lag":
		ctx, cancel := context.WithTimeout(r.Context(), timeout)
		defer cancel()
		serveJSON(w, readLags(ctx, h.consumers))
	case "POST retry":
		h.act(w, r, func(_ context.Context, c *ordered.Consumer, key, _ string) error { return c.Retry(key) })
	case "POST skip":
		h.act(w, r, skip)
	default:
		http.Error(w, "want GET ./, ./state or ./lag, or POST ./retry or ./skip, below a path that ends in a slash", http.StatusNotFound)
	}
}

func (h *handler) trusts(hostPort string) bool {
	host := (&url.URL{Host: hostPort}).Hostname()
	if _, err := netip.ParseAddr(host); err == nil || !strings.Contains(host, ".") {
		return true
	}
	return slices.ContainsFunc(h.cfg.Hosts, func(name string) bool { return name == "*" || strings.EqualFold(name, host) })
}

func (h *handler) serveState(w http.ResponseWriter, r *http.Request) {
	limit := defaultStuck
	if given := r.URL.Query().Get("stuck"); given != "" {
		var err error
		if limit, err = strconv.Atoi(given); err != nil || limit < 0 {
			http.Error(w, "stuck must be a whole number from 0", http.StatusBadRequest)
			return
		}
	}
	serveJSON(w, readState(h.consumers, h.cfg.Actions, limit))
}

var errNoID = errors.New("skip needs the id of the stuck message, so that a repeated request cannot skip another")

func skip(ctx context.Context, c *ordered.Consumer, key, id string) error {
	if id == "" && slices.ContainsFunc(c.Stuck(), func(k ordered.StuckKey) bool { return k.Key == key && k.ID != "" }) {
		return errNoID
	}
	return c.Skip(ctx, key, id)
}

func (h *handler) act(w http.ResponseWriter, r *http.Request, do func(ctx context.Context, c *ordered.Consumer, key, id string) error) {
	if !h.cfg.Actions {
		http.Error(w, "this handler is read-only; set admin.Config.Actions", http.StatusForbidden)
		return
	}
	// A browser sends this type to another site only if that site agrees.
	if !strings.HasPrefix(r.Header.Get("Content-Type"), "application/json") {
		http.Error(w, "Content-Type must be application/json", http.StatusUnsupportedMediaType)
		return
	}
	var a Action
	body := json.NewDecoder(http.MaxBytesReader(w, r.Body, maxActionBytes))
	body.DisallowUnknownFields()
	if err := body.Decode(&a); err != nil {
		http.Error(w, "bad request body: "+err.Error(), http.StatusBadRequest)
		return
	}
	ctx, cancel := context.WithTimeout(r.Context(), timeout)
	defer cancel()

	// Several consumers may be members of the group; one of them has the key.
	err := fmt.Errorf("%w here: no consumer has topic %q and group %q", ordered.ErrNotStuck, a.Topic, a.Group)
	for _, c := range h.consumers {
		if s := c.Stats(); s.Topic == a.Topic && s.Group == a.Group && errors.Is(err, ordered.ErrNotStuck) {
			err = do(ctx, c, exact(a.Key, a.KeyBase64), exact(a.ID, a.IDBase64))
		}
	}
	switch {
	case err == nil:
		w.WriteHeader(http.StatusNoContent)
	case errors.Is(err, errNoID):
		http.Error(w, err.Error(), http.StatusBadRequest)
	case errors.Is(err, ordered.ErrNotStuck):
		http.Error(w, err.Error(), http.StatusConflict)
	default:
		http.Error(w, err.Error(), http.StatusServiceUnavailable)
	}
}

// serveFile avoids [http.ServeFileFS], whose redirects assume where it is mounted.
func serveFile(w http.ResponseWriter, name, contentType string) {
	data, _ := page.ReadFile("page/" + name) // The names are those embedded.
	w.Header().Set("Content-Type", contentType+"; charset=utf-8")
	_, _ = w.Write(data) //nolint:gosec // The content is constant.
}

func serveJSON[T State | []Lag](w http.ResponseWriter, v T) {
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(v) // It fails only if the client has gone.
}

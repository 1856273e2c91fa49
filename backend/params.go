package backend

import (
	"errors"
	"fmt"
	"maps"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"
)

// Params reads a URL's parameters. Each getter returns its default for one that
// is absent or invalid; [Params.Err] then reports what was wrong.
type Params struct {
	values url.Values
	known  []string
	errs   []error
}

// String returns the named parameter.
func (p *Params) String(name, def string) string {
	return param(p, name, def, "", func(s string) (string, bool) { return s, true })
}

// Choice returns the named parameter, which is def or one of others.
func (p *Params) Choice(name, def string, others ...string) string {
	choices := append([]string{def}, others...)
	return param(p, name, def, "one of "+strings.Join(choices, ", "), func(s string) (string, bool) {
		s = strings.ToLower(s)
		return s, slices.Contains(choices, s)
	})
}

// Bool returns the named parameter.
func (p *Params) Bool(name string, def bool) bool {
	return param(p, name, def, "true or false", func(s string) (bool, bool) {
		b, err := strconv.ParseBool(s)
		return b, err == nil
	})
}

// Int returns the named parameter, which is from lo to hi.
func (p *Params) Int(name string, def, lo, hi int) int {
	return param(p, name, def, fmt.Sprintf("a number from %d to %d", lo, hi), func(s string) (int, bool) {
		n, err := strconv.Atoi(s)
		return n, err == nil && lo <= n && n <= hi
	})
}

// Duration returns the named parameter, which is at least lo.
func (p *Params) Duration(name string, def, lo time.Duration) time.Duration {
	return param(p, name, def, fmt.Sprintf("a duration of at least %v", lo), func(s string) (time.Duration, bool) {
		d, err := time.ParseDuration(s)
		return d, err == nil && d >= lo
	})
}

// Err reports the invalid parameters, and those that no getter asked for.
func (p *Params) Err() error {
	errs := slices.Clone(p.errs)
	for _, name := range slices.Sorted(maps.Keys(p.values)) {
		if !slices.Contains(p.known, name) {
			errs = append(errs, fmt.Errorf("%w: unknown URL parameter %q; known are %s",
				ErrConfig, name, strings.Join(slices.Sorted(slices.Values(p.known)), ", ")))
		}
	}
	return errors.Join(errs...)
}

func param[T any](p *Params, name string, def T, want string, parse func(string) (T, bool)) T {
	p.known = append(p.known, name)
	switch given := p.values[name]; len(given) {
	case 0:
	case 1:
		if v, ok := parse(given[0]); ok {
			return v
		}
		p.errs = append(p.errs, fmt.Errorf("%w: URL parameter %s is %q, want %s", ErrConfig, name, given[0], want))
	default:
		p.errs = append(p.errs, fmt.Errorf("%w: URL parameter %s is given %d times", ErrConfig, name, len(given)))
	}
	return def
}

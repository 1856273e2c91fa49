package storeurl

import (
	"cmp"
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"net/url"

	"github.com/redis/go-redis/v9"

	"github.com/orderedmq/orderedmq/backend"
)

func (l *location) redis() (redis.UniversalClient, error) {
	addresses, err := l.Addresses("6379")
	if err != nil {
		return nil, err
	}
	query := l.driverQuery()
	for _, address := range addresses[1:] {
		query.Add("addr", address)
	}
	u := url.URL{Scheme: l.Scheme, Host: addresses[0], Path: l.Path, RawQuery: query.Encode()}
	if l.Username+l.Password != "" {
		u.User = url.UserPassword(l.Username, l.Password)
	}
	if _, err := url.Parse(u.String()); err != nil { // go-redis would quote the URL.
		return nil, fmt.Errorf("%w: the first host is not host:port", backend.ErrConfig)
	}

	switch {
	case query.Has("master_name"):
		o, err := redis.ParseFailoverURL(u.String())
		if err != nil {
			return nil, fmt.Errorf("%w: %w", backend.ErrConfig, err)
		}
		o.Dialer, o.TLSConfig = l.redisTransport(o.TLSConfig)
		return redis.NewFailoverClient(o), nil
	case query.Has("addr"):
		o, err := redis.ParseClusterURL(u.String())
		if err != nil {
			return nil, fmt.Errorf("%w: %w", backend.ErrConfig, err)
		}
		o.Dialer, o.TLSConfig = l.redisTransport(o.TLSConfig)
		return redis.NewClusterClient(o), nil
	default:
		o, err := redis.ParseURL(u.String())
		if err != nil {
			return nil, fmt.Errorf("%w: %w", backend.ErrConfig, err)
		}
		o.Dialer, o.TLSConfig = l.redisTransport(o.TLSConfig)
		return redis.NewClient(o), nil
	}
}

// redisTransport returns the dialer and TLS settings for go-redis, which leaves
// TLS to a dialer if it has one.
func (l *location) redisTransport(implied *tls.Config) (func(context.Context, string, string) (net.Conn, error), *tls.Config) {
	target := l.Target
	target.TLS = cmp.Or(l.TLS, implied)
	if l.Dialer == nil {
		return nil, target.TLS
	}
	return func(ctx context.Context, _, address string) (net.Conn, error) { return target.Dial(ctx, address) }, nil
}

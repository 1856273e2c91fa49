package redisstore

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"sync/atomic"

	"github.com/redis/go-redis/v9"
)

// inspect refuses a client or server that cannot keep the guarantees, and learns
// what the store needs to know about the others.
func (s *Store) inspect(ctx context.Context) error {
	if err := s.inspectClient(); err != nil {
		return err
	}
	var volatile atomic.Bool
	err := s.eachPrimary(ctx, func(ctx context.Context, node redis.Cmdable) error {
		logged, err := s.inspectServer(ctx, node)
		if !logged {
			volatile.Store(true)
		}
		return err
	})
	if err != nil {
		return err
	}
	s.durable = !volatile.Load()

	infos, err := s.client.Command(ctx).Result()
	if err != nil {
		return fmt.Errorf("redisstore: list the server's commands: %w", err)
	}
	s.commands = commandTable(infos)
	return s.inspectFormat(ctx)
}

func (s *Store) inspectClient() error {
	var cached bool
	switch client := s.client.(type) {
	case *redis.Client:
		cached = client.Options().ClientSideCache != nil || client.Options().ClientSideCacheConfig != nil
	case *redis.ClusterClient:
		options := client.Options()
		if options.ReadOnly || options.RouteByLatency || options.RouteRandomly {
			return misconfigured("the client reads from replicas, which may be behind; turn off ReadOnly, RouteByLatency and RouteRandomly")
		}
		s.cluster, cached = client, options.ClientSideCacheConfig != nil
	default:
		return misconfigured("the client is a %T; use redis.NewClient, NewFailoverClient or NewClusterClient", client)
	}
	if cached {
		return misconfigured("the client has a client-side cache, which may be behind; give the store a client without one")
	}
	return nil
}

// inspectServer also reports whether the server has an append-only log. It asks
// INFO, because managed servers hide CONFIG.
func (s *Store) inspectServer(ctx context.Context, node redis.Cmdable) (logged bool, err error) {
	text, err := node.Info(ctx).Result()
	if err != nil {
		return false, fmt.Errorf("redisstore: ask for INFO: %w", err)
	}
	info := map[string]string{}
	for line := range strings.Lines(text) {
		name, value, _ := strings.Cut(strings.TrimSpace(line), ":")
		info[name] = value
	}
	major, _, _ := strings.Cut(info["redis_version"], ".")
	switch version, _ := strconv.Atoi(major); {
	case version < 7:
		err = misconfigured("%v has version %q, and 7 or later is needed", node, info["redis_version"])
	case info["redis_mode"] == "sentinel":
		err = misconfigured("%v is a sentinel; use redis.NewFailoverClient", node)
	case info["cluster_enabled"] == "1" && s.cluster == nil:
		err = misconfigured("%v is part of a cluster; use redis.NewClusterClient", node)
	case info["role"] == "slave":
		err = misconfigured("%v is a replica; connect to the primary", node)
	case info["maxmemory_policy"] != "noeviction":
		err = misconfigured("%v has maxmemory-policy %q, so it may evict keys and let effects repeat; set maxmemory-policy to noeviction",
			node, info["maxmemory_policy"])
	}
	return info["aof_enabled"] == "1", err
}

func (s *Store) inspectFormat(ctx context.Context) error {
	name := s.config.Prefix + formatKey
	// Reading first lets a consumer start, and expire markers, on a full server.
	found, err := s.client.Get(ctx, name).Result()
	if errors.Is(err, redis.Nil) {
		found, err = s.client.SetArgs(ctx, name, format, redis.SetArgs{Mode: "NX", Get: true}).Result()
	}
	switch {
	case errors.Is(err, redis.Nil):
	case err != nil:
		return fmt.Errorf("redisstore: check %s: %w", name, err)
	case found != format:
		return misconfigured("the data under %q has format %.20q, and this release reads format %s", s.config.Prefix, found, format)
	}
	return nil
}

package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/redis/go-redis/v9"

	"github.com/orderedmq/orderedmq/conformance/brokers"
)

// servers holds those that this program started.
type servers map[brokers.Kind]*brokers.Server

// url returns the server that the environment names, or else starts one.
func (s servers) url(ctx context.Context, kind brokers.Kind) (string, error) {
	if url := os.Getenv(kind.Variable()); url != "" {
		return url, nil
	}
	if s[kind] == nil {
		server, err := brokers.Start(ctx, kind, brokers.Options{Progress: os.Stderr})
		if err != nil {
			return "", err
		}
		s[kind] = server
	}
	return s[kind].URL(), nil
}

func (s servers) close() (err error) {
	for _, server := range s {
		err = errors.Join(err, server.Close())
	}
	return err
}

// environment lists the hardware and the versions that a row ran on.
func (s servers) environment(ctx context.Context, r row) []string {
	facts := []string{
		fmt.Sprintf("%d cores of %s with %.0f GiB", runtime.NumCPU(), cmp.Or(procField("/proc/cpuinfo", "model name"), "an unknown processor"),
			procNumber("/proc/meminfo", "MemTotal")/(1<<20)),
		fmt.Sprintf("%s on %s/%s", runtime.Version(), runtime.GOOS, runtime.GOARCH),
	}
	for _, kind := range []brokers.Kind{r.broker, r.store} {
		if kind != "" && kind != inMemory {
			facts = append(facts, brokerNames[kind]+" "+cmp.Or(s.version(ctx, kind), "of an unknown version"))
		}
	}
	if build, ok := debug.ReadBuildInfo(); ok {
		for _, module := range build.Deps {
			name := path.Base(strings.TrimSuffix(module.Path, "/v2"))
			if slices.Contains([]string{"franz-go", "kafka-go", "amqp091-go", "rocketmq-client-go"}, name) {
				facts = append(facts, name+" "+module.Version)
			}
		}
	}
	return facts
}

// version returns a server's version, or "" if that cannot be known.
func (s servers) version(ctx context.Context, kind brokers.Kind) string {
	url := os.Getenv(kind.Variable())
	if server := s[kind]; server != nil {
		url = server.URL()
	}
	switch kind {
	case brokers.RabbitMQ:
		if conn, err := dialAMQP(url); err == nil {
			defer conn.Close()
			return fmt.Sprint(conn.Properties["version"])
		}
	case brokers.Redis:
		if options, err := redis.ParseURL(url); err == nil {
			client := redis.NewClient(options)
			defer client.Close()
			return client.InfoMap(ctx, "server").Item("Server", "redis_version")
		}
	case brokers.Postgres:
		if results, err := queryPostgres(ctx, url, "SHOW server_version"); err == nil {
			number, _, _ := strings.Cut(string(results[0].Rows[0][0]), " ")
			return number
		}
	default: // Kafka and RocketMQ do not tell a client.
		if s[kind] != nil {
			return kind.DefaultVersion()
		}
	}
	return ""
}

func queryPostgres(ctx context.Context, url, statement string) ([]*pgconn.Result, error) {
	conn, err := pgconn.Connect(ctx, url)
	if err != nil {
		return nil, err
	}
	defer conn.Close(ctx)
	return conn.Exec(ctx, statement).ReadAll()
}

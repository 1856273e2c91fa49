package brokers

import (
	"context"
	"fmt"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
)

// SentinelMaster is the name under which sentinels know the primary.
const SentinelMaster = "ordmq"

const sentinelCount = 3

var redisPackage = nativePackage{
	conda:          "redis-server",
	versionCommand: []string{"redis-server", "--version"},
	suitable:       regexp.MustCompile(`v=([7-9]|\d\d)\.`),
	wanted:         "Redis 7 or later",
}

func startRedis(ctx context.Context, s *Server) error {
	bin, err := redisPackage.binDir(ctx, s.release)
	if err != nil {
		return err
	}
	cluster := s.opts.Nodes > 1 && !s.opts.Sentinel
	s.addNodes("redis-%d")
	for i, n := range s.nodes {
		config := settings{"appendonly": "yes", "maxmemory-policy": "noeviction", "save": `""`, "repl-diskless-sync-delay": "0"}
		if cluster {
			config["cluster-enabled"] = "yes"
			config["cluster-port"] = strconv.Itoa(s.ports.take())
		} else if i > 0 {
			config["replicaof"] = fmt.Sprint(loopback, " ", s.nodes[0].port)
		}
		if err := configureRedis(n, bin, config.with(s.opts.Settings).file("%s %s")); err != nil {
			return err
		}
	}
	if err := startAll(ctx, s.nodes); err != nil {
		return err
	}
	s.url = "redis://" + join(s.nodes, (*Node).Addr, ",")
	switch {
	case cluster:
		return formRedisCluster(ctx, s.nodes)
	case s.opts.Sentinel:
		return startSentinels(ctx, s, bin)
	}
	return nil
}

func configureRedis(n *Node, bin, config string) error {
	n.command = isolated(n.dir, filepath.Join(bin, "redis-server"), n.path("redis.conf"))
	n.banner = "Ready to accept connections"
	n.control = new(isolated(n.dir, filepath.Join(bin, "redis-cli"), "-e", "-h", loopback, "-p", strconv.Itoa(n.port)))
	return n.write(map[string]string{"redis.conf": fmt.Sprintf("bind %s\nport %d\n%s", loopback, n.port, config)})
}

func formRedisCluster(ctx context.Context, nodes []*Node) error {
	create := []string{"--cluster-yes", "--cluster", "create"}
	for _, n := range nodes {
		create = append(create, n.Addr())
	}
	if _, err := nodes[0].Control(ctx, create...); err != nil {
		return err
	}
	return awaitRedisReply(ctx, nodes, "cluster_state:ok", "cluster", "info")
}

func startSentinels(ctx context.Context, s *Server, bin string) error {
	// A sentinel asks the primary for its replicas at once, then only every 10 s.
	if err := awaitRedisReply(ctx, s.nodes[1:], "master_link_status:up", "info", "replication"); err != nil {
		return err
	}
	config := fmt.Sprintf("sentinel monitor %[1]s %[2]s %[3]d 2\n"+
		"sentinel down-after-milliseconds %[1]s 2000\n"+
		"sentinel failover-timeout %[1]s 5000\n", SentinelMaster, loopback, s.nodes[0].port)
	for i := range sentinelCount {
		n := s.newNode(fmt.Sprint("sentinel-", i+1))
		s.support = append(s.support, n)
		if err := configureRedis(n, bin, config); err != nil {
			return err
		}
		n.command, n.banner = n.command.with("--sentinel"), "+monitor master"
	}
	if err := startAll(ctx, s.support); err != nil {
		return err
	}
	s.url = "redis://" + join(s.support, (*Node).Addr, ",") + "?master_name=" + SentinelMaster
	return awaitRedisReply(ctx, s.support, fmt.Sprintf("slaves=%d,sentinels=%d", len(s.nodes)-1, sentinelCount), "info", "sentinel")
}

// awaitRedisReply repeats a command on each node until the reply contains want.
func awaitRedisReply(ctx context.Context, nodes []*Node, want string, args ...string) error {
	ctx, cancel := context.WithTimeoutCause(ctx, startTimeout, fmt.Errorf("redis never reported %q", want))
	defer cancel()
	return each(nodes, func(n *Node) error {
		return poll(ctx, func() (bool, error) {
			reply, err := n.Control(ctx, args...)
			return strings.Contains(reply, want), err
		})
	})
}

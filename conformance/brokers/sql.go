package brokers

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"syscall"
)

var postgresPackage = nativePackage{
	conda:          "postgresql",
	versionCommand: []string{"initdb", "--version"},
	suitable:       regexp.MustCompile(`\(PostgreSQL\) (1[4-9]|[2-9]\d)`),
	offPath:        "/usr/lib/postgresql/*/bin",
	wanted:         "PostgreSQL 14 or later",
}

func startPostgres(ctx context.Context, s *Server) error {
	bin, err := postgresPackage.binDir(ctx, s.release)
	if err != nil {
		return err
	}
	s.addNodes("postgres-%d")
	n := s.nodes[0]
	if err := n.write(map[string]string{"password": admin.Password}); err != nil {
		return err
	}
	user := s.release.account()
	if user != nil {
		for _, path := range []string{s.dir, n.dir, n.path("password")} {
			if err := os.Chown(path, int(user.uid), int(user.gid)); err != nil {
				return err
			}
		}
	}
	initdb := isolated(n.dir, filepath.Join(bin, "initdb"), "--pgdata=data", "--no-sync", "--no-locale", "--encoding=UTF8",
		"--auth=scram-sha-256", "--username="+admin.Name, "--pwfile=password")
	initdb.user = user
	if _, err := initdb.run(ctx); err != nil {
		return err
	}
	config := settings{"listen_addresses": loopback, "port": strconv.Itoa(n.port), "unix_socket_directories": "", "max_connections": "500"}
	n.command = isolated(n.dir, filepath.Join(bin, "postgres"), "-D", "data").with(config.with(s.opts.Settings).format("--%s=%s")...)
	n.command.user = user
	// SIGTERM would wait for clients to leave. SIGQUIT is a crash that, unlike
	// SIGKILL, takes the backends and their shared memory with it.
	n.command.stop, n.command.crash = syscall.SIGINT, syscall.SIGQUIT
	n.banner = "database system is ready to accept connections"
	s.url = "postgres://" + admin.userinfo() + "@" + n.Addr() + "/postgres?sslmode=disable"
	return n.Restart(ctx)
}

var mySQLPackage = nativePackage{
	conda:          "mysql-server",
	versionCommand: []string{"mysqld", "--version"},
	suitable:       regexp.MustCompile(`Ver [89]\.`), // not MariaDB, whose mysqld is set up differently
	wanted:         "MySQL 8 or 9",
}

func startMySQL(ctx context.Context, s *Server) error {
	bin, err := mySQLPackage.binDir(ctx, s.release)
	if err != nil {
		return err
	}
	s.addNodes("mysql-%d")
	n := s.nodes[0]
	const setUp = "CREATE DATABASE ordmq;\nCREATE USER '%[1]s' IDENTIFIED BY '%[2]s';\nGRANT ALL ON *.* TO '%[1]s' WITH GRANT OPTION;\n"
	if err := n.write(map[string]string{"setup.sql": fmt.Sprintf(setUp, admin.Name, admin.Password)}); err != nil {
		return err
	}
	config := settings{
		"datadir":            n.path("data"),
		"bind-address":       loopback,
		"port":               strconv.Itoa(n.port),
		"socket":             "mysql.sock", // relative, as a socket's path is limited to about 100 bytes
		"mysqlx":             "OFF",
		"max-connections":    "500",
		"performance-schema": "OFF",
		"secure-file-priv":   "NULL",
	}
	if os.Geteuid() == 0 {
		config["user"] = "root"
	}
	n.command = isolated(n.dir, filepath.Join(bin, "mysqld"), "--no-defaults", "--skip-log-bin").with(config.with(s.opts.Settings).format("--%s=%s")...)
	n.banner = "ready for connections"
	if _, err := n.command.with("--initialize", "--init-file="+n.path("setup.sql")).run(ctx); err != nil {
		return err
	}
	s.url = "mysql://" + admin.userinfo() + "@" + n.Addr() + "/ordmq"
	return n.Restart(ctx)
}

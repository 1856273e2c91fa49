package brokers

import (
	"context"
	"crypto/rand"
	"fmt"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
)

var rabbitMQPackage = nativePackage{
	conda:          "rabbitmq-server",
	versionCommand: []string{"rabbitmqctl", "--version"},
	suitable:       regexp.MustCompile(`(?m)^4\.2\.`),
	offPath:        "/usr/lib/rabbitmq/bin",
	wanted:         "RabbitMQ 4.2",
}

// erlangFlags keep Erlang's own ports on loopback, and its schedulers from
// spinning while idle.
const erlangFlags = "-kernel inet_dist_use_interface {127,0,0,1} -start_epmd false +sbwt none +sbwtdcpu none +sbwtdio none"

func startRabbitMQ(ctx context.Context, s *Server) error {
	bin, err := rabbitMQPackage.binDir(ctx, s.release)
	if err != nil {
		return err
	}
	erlangEnv, err := startPortMapper(ctx, s, bin)
	if err != nil {
		return err
	}
	s.addNodes("rabbit-%d@localhost")
	for _, n := range s.nodes {
		if err := configureRabbitMQ(s, n, bin, erlangEnv); err != nil {
			return err
		}
	}
	s.url = "amqp://guest:guest@" + join(s.nodes, (*Node).Addr, ",") + "/"
	if s.security != nil {
		s.url = "amqps://" + admin.userinfo() + "@" + join(s.nodes, (*Node).TLSAddr, ",") + "/" + s.security.VirtualHost
	}
	if err := startAll(ctx, s.nodes); err != nil || len(s.nodes) == 1 {
		return err
	}
	_, err = s.nodes[0].Control(ctx, "await_online_nodes", strconv.Itoa(len(s.nodes)))
	return err
}

// startPortMapper starts an epmd for this server alone, and returns the
// environment that makes Erlang use it. Erlang's own would outlive the server.
func startPortMapper(ctx context.Context, s *Server, bin string) ([]string, error) {
	epmd, err := exec.LookPath(filepath.Join(bin, "epmd"))
	if err != nil {
		if epmd, err = exec.LookPath("epmd"); err != nil {
			return nil, fmt.Errorf("put Erlang's programs on PATH: %w", err)
		}
	}
	n := s.newNode("epmd")
	env := []string{"ERL_EPMD_ADDRESS=" + loopback, "ERL_EPMD_PORT=" + strconv.Itoa(n.port)}
	n.command = isolated(n.dir, epmd)
	n.command.env = append(n.command.env, env...)
	n.probe = n.listening
	s.support = []*Node{n}
	// Nodes that start together would race to create the cookie.
	if err := writeFiles(s.dir, map[string]string{".erlang.cookie": rand.Text()}); err != nil {
		return nil, err
	}
	return env, n.Restart(ctx)
}

func configureRabbitMQ(s *Server, n *Node, bin string, erlangEnv []string) error {
	config := settings{"listeners.tcp.1": n.Addr(), "log.console": "true", "log.console.use_colors": "off", "log.file": "false"}
	files := map[string]string{"plugins": "[]."}
	if len(s.nodes) > 1 {
		config["cluster_formation.peer_discovery_backend"] = "classic_config"
		for i, peer := range s.nodes {
			config[fmt.Sprint("cluster_formation.classic_config.nodes.", i+1)] = peer.name
		}
	}
	if sec := s.security; sec != nil {
		n.tlsPort = s.ports.take()
		n.mutualTLSPort = n.tlsPort
		config = config.with(secureRabbitMQSettings(sec, n))
		files["plugins"] = "[rabbitmq_auth_mechanism_ssl]."
		files["definitions.json"] = fmt.Sprintf(rabbitMQDefinitions, sec.VirtualHost, admin.Name, admin.Password, limited.Name, limited.Password)
	}
	files["rabbitmq.conf"] = config.with(s.opts.Settings).file("%s = %s")

	env := slices.Concat(erlangEnv, settings{
		"RABBITMQ_NODENAME":             n.name,
		"RABBITMQ_DIST_PORT":            strconv.Itoa(s.ports.take()),
		"RABBITMQ_CONFIG_FILE":          n.path("rabbitmq.conf"),
		"RABBITMQ_ADVANCED_CONFIG_FILE": n.path("advanced.config"),
		"RABBITMQ_CONF_ENV_FILE":        n.path("rabbitmq-env.conf"),
		"RABBITMQ_ENABLED_PLUGINS_FILE": n.path("plugins"),
		"RABBITMQ_MNESIA_BASE":          n.path("data"),
		"RABBITMQ_LOG_BASE":             n.path("log"),
		"RABBITMQ_CTL_ERL_ARGS":         erlangFlags,
		// Allowing input makes the launcher exec Erlang, so that signals reach
		// the server and not a shell; -noinput then turns it off again.
		"RABBITMQ_ALLOW_INPUT":                "true",
		"RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": erlangFlags + " -noinput",
	}.format("%s=%s"))
	n.command = isolated(s.dir, filepath.Join(bin, "rabbitmq-server"))
	n.command.env = append(n.command.env, env...)
	n.banner = "Server startup complete"
	n.control = &command{args: []string{filepath.Join(bin, "rabbitmqctl")}, dir: s.dir, env: n.command.env}
	return n.write(files)
}

func secureRabbitMQSettings(sec *Security, n *Node) settings {
	return settings{
		"listeners.ssl.1":                  n.TLSAddr(),
		"ssl_options.cacertfile":           sec.CAFile,
		"ssl_options.certfile":             sec.serverCertFile,
		"ssl_options.keyfile":              sec.serverKeyFile,
		"ssl_options.verify":               "verify_peer",
		"ssl_options.fail_if_no_peer_cert": "true",
		"auth_mechanisms.1":                "PLAIN",
		"auth_mechanisms.2":                "EXTERNAL",
		"ssl_cert_login_from":              "common_name",
		"load_definitions":                 n.path("definitions.json"),
	}
}

// rabbitMQDefinitions takes the virtual host, then the name and password of
// the administrator and of the limited user.
const rabbitMQDefinitions = `{
	"vhosts": [{"name": "/"}, {"name": %[1]q}],
	"users": [
		{"name": %[2]q, "password": %[3]q, "tags": ["administrator"]},
		{"name": %[4]q, "password": %[5]q, "tags": []}
	],
	"permissions": [
		{"vhost": %[1]q, "user": %[2]q, "configure": ".*", "write": ".*", "read": ".*"},
		{"vhost": %[1]q, "user": %[4]q, "configure": "^$", "write": ".*", "read": ".*"}
	]
}`

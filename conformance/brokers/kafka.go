package brokers

import (
	"context"
	"fmt"
	"strconv"
	"strings"
)

// Any 16 bytes in base64 will do, as no two clusters ever meet.
const kafkaClusterID = "b3JkZXJlZG1xLXRlc3RzIQ"

func installKafka(ctx context.Context, r release) (JVM, error) {
	return r.installJars(ctx, []string{
		"org.apache.kafka:kafka_2.13:" + r.version,
		"org.apache.kafka:kafka-tools:" + r.version,
		"org.slf4j:slf4j-simple:1.7.36",
	}, func(_ JVM, dir string) error {
		// Kafka 3 brings Log4j 1 along, which prints nothing without this.
		return writeFiles(dir, map[string]string{"log4j.properties": settings{
			"log4j.rootLogger":          "INFO, out",
			"log4j.appender.out":        "org.apache.log4j.ConsoleAppender",
			"log4j.appender.out.layout": "org.apache.log4j.SimpleLayout",
		}.file("%s=%s")})
	})
}

func startKafka(ctx context.Context, s *Server) error {
	jvm, err := installKafka(ctx, s.release)
	if err != nil {
		return err
	}
	s.addNodes("broker-%d")
	controllers, voters := make([]string, len(s.nodes)), make([]string, len(s.nodes))
	for i := range s.nodes {
		controllers[i] = address(s.ports.take())
		voters[i] = fmt.Sprintf("%d@%s", i+1, controllers[i])
	}
	for i, n := range s.nodes {
		config := kafkaSettings(s.opts).with(settings{
			"node.id":                  strconv.Itoa(i + 1),
			"log.dirs":                 n.path("data"),
			"controller.quorum.voters": strings.Join(voters, ","),
			"listeners":                "PLAINTEXT://" + n.Addr() + ",CONTROLLER://" + controllers[i],
		})
		if s.security != nil {
			n.tlsPort, n.mutualTLSPort = s.ports.take(), s.ports.take()
			config = config.with(secureKafkaSettings(s.security))
			config["listeners"] += ",SASL_SSL://" + n.TLSAddr() + ",SSL://" + n.MutualTLSAddr()
		}
		properties, config := config.with(s.opts.Settings).splitProperties()
		if err := n.write(map[string]string{"server.properties": config.file("%s=%s")}); err != nil {
			return err
		}
		n.command = jvm.command(n.dir, s.opts.shortLived).with(properties.format("%s=%s")...).with("kafka.Kafka", "server.properties")
		n.banner = "Kafka Server started"
	}
	if err := each(s.nodes, func(n *Node) error { return formatKafka(ctx, jvm, n, s.opts.Secure) }); err != nil {
		return err
	}
	if err := startAll(ctx, s.nodes); err != nil {
		return err
	}
	if s.security == nil {
		s.url = "kafka://" + join(s.nodes, (*Node).Addr, ",")
		return nil
	}
	s.url = "kafka://" + admin.userinfo() + "@" + join(s.nodes, (*Node).TLSAddr, ",")
	return limitKafkaUser(ctx, jvm, s.nodes[0])
}

func kafkaSettings(opts Options) settings {
	replicas := min(opts.Nodes, 3)
	majority := strconv.Itoa(replicas/2 + 1)
	config := settings{
		"process.roles":                            "broker,controller",
		"controller.listener.names":                "CONTROLLER",
		"default.replication.factor":               strconv.Itoa(replicas),
		"min.insync.replicas":                      majority,
		"offsets.topic.num.partitions":             strconv.Itoa(opts.Nodes),
		"offsets.topic.replication.factor":         strconv.Itoa(replicas),
		"transaction.state.log.num.partitions":     "1",
		"transaction.state.log.replication.factor": strconv.Itoa(replicas),
		"transaction.state.log.min.isr":            majority,
		"log.cleaner.dedupe.buffer.size":           "4194304",
		"group.initial.rebalance.delay.ms":         "0",
		"group.min.session.timeout.ms":             "500",

		"-Dorg.slf4j.simpleLogger.showDateTime":   "true",
		"-Dorg.slf4j.simpleLogger.dateTimeFormat": "HH:mm:ss.SSS",
	}
	if opts.shortLived {
		// A killed broker is replaced, and may come back, only once its session ends.
		config["broker.heartbeat.interval.ms"] = "300"
		config["broker.session.timeout.ms"] = "4000"
	}
	return config
}

func secureKafkaSettings(sec *Security) settings {
	const (
		plain = "org.apache.kafka.common.security.plain.PlainLoginModule required user_%s=%q user_%s=%q;"
		scram = "org.apache.kafka.common.security.scram.ScramLoginModule required;"
	)
	return settings{
		"listener.security.protocol.map":    "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SASL_SSL:SASL_SSL,SSL:SSL",
		"ssl.keystore.type":                 "PEM",
		"ssl.keystore.location":             sec.serverFile,
		"ssl.truststore.type":               "PEM",
		"ssl.truststore.location":           sec.CAFile,
		"listener.name.ssl.ssl.client.auth": "required",
		"sasl.enabled.mechanisms":           "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512",
		"authorizer.class.name":             "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
		"super.users":                       "User:ANONYMOUS;User:" + admin.Name + ";User:CN=" + admin.Name,

		"listener.name.sasl_ssl.plain.sasl.jaas.config":         fmt.Sprintf(plain, admin.Name, admin.Password, limited.Name, limited.Password),
		"listener.name.sasl_ssl.scram-sha-256.sasl.jaas.config": scram,
		"listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config": scram,
	}
}

func formatKafka(ctx context.Context, jvm JVM, n *Node, secure bool) error {
	format := jvm.command(n.dir, true).with("kafka.tools.StorageTool", "format", "--cluster-id", kafkaClusterID, "--config", "server.properties")
	if secure {
		for _, u := range []User{admin, limited} {
			for _, mechanism := range []string{"SCRAM-SHA-256", "SCRAM-SHA-512"} {
				format = format.with("--add-scram", fmt.Sprintf("%s=[name=%s,password=%s]", mechanism, u.Name, u.Password))
			}
		}
	}
	_, err := format.run(ctx)
	return err
}

func limitKafkaUser(ctx context.Context, jvm JVM, n *Node) error {
	allow := jvm.command(n.dir, true).with("org.apache.kafka.tools.AclCommand",
		"--bootstrap-server", n.Addr(), "--add", "--allow-principal", "User:"+limited.Name, "--operation", "Read")
	// Reading implies describing.
	if _, err := allow.with("--topic", "*", "--operation", "Write").run(ctx); err != nil {
		return err
	}
	_, err := allow.with("--group", "*").run(ctx)
	return err
}

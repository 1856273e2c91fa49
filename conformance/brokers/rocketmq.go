package brokers

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"
)

// RocketMQLockTime is the setting that says for how many milliseconds RocketMQ
// keeps a queue lock that is not renewed. It is 6000 here, a tenth of RocketMQ's
// default, and the server's URL states it as lock_ttl.
const RocketMQLockTime = "-Drocketmq.broker.rebalance.lockMaxLiveTime"

//go:embed Loopback.java
var loopbackSource string

func isRocketMQ4(r release) bool { return strings.HasPrefix(r.version, "4.") }

func installRocketMQ(ctx context.Context, r release) (JVM, error) {
	// These classes listen on every interface, whatever the settings say.
	exposed := []string{"org.apache.rocketmq.store.ha.DefaultHAService$AcceptSocketService"}
	if isRocketMQ4(r) {
		exposed = []string{"org.apache.rocketmq.store.ha.HAService$AcceptSocketService", "org.apache.rocketmq.remoting.netty.NettyRemotingServer"}
	}
	return r.installJars(ctx, []string{
		"org.apache.rocketmq:rocketmq-broker:" + r.version,
		"org.apache.rocketmq:rocketmq-namesrv:" + r.version,
		"org.apache.rocketmq:rocketmq-tools:" + r.version,
		"org.javassist:javassist:3.30.2-GA",
	}, func(jvm JVM, dir string) error {
		if err := writeFiles(dir, map[string]string{"Loopback.java": loopbackSource}); err != nil {
			return err
		}
		_, err := jvm.command(dir, true).with("Loopback.java", dir).with(exposed...).run(ctx)
		return err
	})
}

func startRocketMQ(ctx context.Context, s *Server) error {
	if s.security != nil && isRocketMQ4(s.release) {
		return errors.New("a secure server needs version 5")
	}
	properties, config := rocketMQSettings(s.security).with(s.opts.Settings).splitProperties()
	lockTime, err := time.ParseDuration(properties[RocketMQLockTime] + "ms")
	if err != nil {
		return fmt.Errorf("%s is %q: want milliseconds", RocketMQLockTime, properties[RocketMQLockTime])
	}
	jvm, err := installRocketMQ(ctx, s.release)
	if err != nil {
		return err
	}
	configure := func(n *Node, mainClass string, config settings) error {
		n.tlsPort = n.port
		n.banner = "boot success"
		n.command = jvm.command(n.dir, s.opts.shortLived).with(properties.format("%s=%s")...).with(
			"--add-opens=java.base/java.nio=ALL-UNNAMED", "--add-opens=java.base/sun.nio.ch=ALL-UNNAMED",
			"--add-opens=java.base/jdk.internal.ref=ALL-UNNAMED", "--add-opens=java.base/jdk.internal.misc=ALL-UNNAMED",
			"-Drocketmq.home.dir="+n.dir, mainClass, "-c", "node.properties")
		return n.write(map[string]string{
			"node.properties": config.with(settings{"bindAddress": loopback, "listenPort": strconv.Itoa(n.port)}).file("%s=%s"),
			// Version 4 does not start without these.
			"conf/logback_namesrv.xml": "<configuration/>",
			"conf/logback_broker.xml":  "<configuration/>",
		})
	}

	for i := range s.opts.Nodes {
		n := s.newNode(fmt.Sprint("namesrv-", i+1))
		s.support = append(s.support, n)
		n.probe = func(ctx context.Context) error { return awaitRegistration(ctx, []*Node{n}, s.nodes) }
		if err := configure(n, "org.apache.rocketmq.namesrv.NamesrvStartup", settings{}); err != nil {
			return err
		}
	}
	for i := range s.opts.Nodes {
		// A broker also listens two ports below its own.
		_, replicationPort := s.ports.take(), s.ports.take()
		n := s.newNode(fmt.Sprint("broker-", i+1))
		s.nodes = append(s.nodes, n)
		n.probe = func(ctx context.Context) error { return awaitRegistration(ctx, s.support, []*Node{n}) }
		err := configure(n, "org.apache.rocketmq.broker.BrokerStartup", settings{
			"brokerName":       n.name,
			"brokerIP1":        loopback,
			"brokerIP2":        loopback,
			"namesrvAddr":      join(s.support, (*Node).Addr, ";"),
			"haListenPort":     strconv.Itoa(replicationPort),
			"storePathRootDir": n.path("store"),
		}.with(config))
		if err != nil {
			return err
		}
	}
	if err := startAll(ctx, s.support); err != nil {
		return err
	}
	if err := startAll(ctx, s.nodes); err != nil {
		return err
	}
	hosts := join(s.support, (*Node).Addr, ",") + "?lock_ttl=" + lockTime.String()
	if s.security == nil {
		s.url = "rocketmq://" + hosts
		return nil
	}
	s.url = "rocketmq://" + admin.userinfo() + "@" + hosts
	return each(s.nodes, func(n *Node) error { return addLimitedRocketMQUser(ctx, n) })
}

func rocketMQSettings(sec *Security) settings {
	config := settings{
		RocketMQLockTime:        "6000",
		"autoCreateTopicEnable": "false",
		// The defaults set aside gigabytes.
		"mappedFileSizeCommitLog":    "67108864",
		"mappedFileSizeConsumeQueue": "600000",
		"maxHashSlotNum":             "10000",
		"maxIndexNum":                "400000",
		"timerWheelEnable":           "false",
		"diskMaxUsedSpaceRatio":      "95",
	}
	if sec == nil {
		return config
	}
	return config.with(settings{
		"-Dtls.server.mode":      "permissive",
		"-Dtls.test.mode.enable": "false",
		"-Dtls.server.certPath":  sec.serverCertFile,
		"-Dtls.server.keyPath":   sec.serverKeyFile,

		"authenticationEnabled":          "true",
		"authenticationMetadataProvider": "org.apache.rocketmq.auth.authentication.provider.LocalAuthenticationMetadataProvider",
		"authorizationEnabled":           "true",
		"authorizationMetadataProvider":  "org.apache.rocketmq.auth.authorization.provider.LocalAuthorizationMetadataProvider",
		"initAuthenticationUser":         fmt.Sprintf(`{"username":%q,"password":%q}`, admin.Name, admin.Password),

		"innerClientAuthenticationCredentials": fmt.Sprintf(`{"accessKey":%q,"secretKey":%q}`, admin.Name, admin.Password),
	})
}

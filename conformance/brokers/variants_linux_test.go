package brokers

import (
	"crypto/tls"
	"fmt"
	"strings"
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/redis/go-redis/v9"
	"github.com/segmentio/kafka-go"
	"github.com/segmentio/kafka-go/sasl"
	"github.com/segmentio/kafka-go/sasl/plain"
	"github.com/segmentio/kafka-go/sasl/scram"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func extended(t *testing.T, kind Kind, opts Options) *Server {
	t.Helper()
	Extended(t)
	s := Private(t, kind, opts)
	assertLoopbackOnly(t, s)
	return s
}

func withoutCertificate(sec *Security) *tls.Config {
	config := sec.TLSConfig()
	config.Certificates = nil
	return config
}

func TestSecureRabbitMQ(t *testing.T) {
	s := extended(t, RabbitMQ, Options{Secure: true})
	sec := s.Security()
	conn, err := amqp.DialTLS(s.URL(), sec.TLSConfig())
	require.NoError(t, err)
	require.NoError(t, conn.Close())
	conn, err = amqp.DialTLS_ExternalAuth("amqps://"+s.Node(0).MutualTLSAddr()+"/"+sec.VirtualHost, sec.TLSConfig())
	require.NoError(t, err)
	require.NoError(t, conn.Close())
	_, err = amqp.DialTLS(s.URL(), withoutCertificate(sec))
	assert.Error(t, err)

	channel := amqpChannel(t, "amqp://"+sec.Limited.userinfo()+"@"+s.Node(0).Addr()+"/"+sec.VirtualHost)
	_, err = channel.QueueDeclare("forbidden", true, false, false, false, nil)
	assert.ErrorContains(t, err, "ACCESS_REFUSED")
}

func TestSecureKafka(t *testing.T) {
	s := extended(t, Kafka, Options{Secure: true})
	sec, node := s.Security(), s.Node(0)
	logins := func(u User) []sasl.Mechanism {
		all := []sasl.Mechanism{plain.Mechanism{Username: u.Name, Password: u.Password}}
		for _, algorithm := range []scram.Algorithm{scram.SHA256, scram.SHA512} {
			mechanism, err := scram.Mechanism(algorithm, u.Name, u.Password)
			require.NoError(t, err)
			all = append(all, mechanism)
		}
		return all
	}
	for u, want := range map[User]error{
		sec.Admin:   nil,
		sec.Limited: kafka.TopicAuthorizationFailed,
	} {
		for _, login := range logins(u) {
			client := kafkaClient(t, node.TLSAddr(), &kafka.Transport{TLS: withoutCertificate(sec), SASL: login})
			assert.ErrorIs(t, createKafkaTopic(t.Context(), client, u.Name+login.Name()), want, "%s with %s", u.Name, login.Name())
		}
	}
	for _, login := range logins(User{sec.Admin.Name, "wrong"}) {
		client := kafkaClient(t, node.TLSAddr(), &kafka.Transport{TLS: withoutCertificate(sec), SASL: login})
		_, err := client.Metadata(t.Context(), &kafka.MetadataRequest{})
		assert.ErrorIs(t, err, kafka.SASLAuthenticationFailed, login.Name())
	}
	assert.NoError(t, createKafkaTopic(t.Context(), kafkaClient(t, node.MutualTLSAddr(), &kafka.Transport{TLS: sec.TLSConfig()}), "mutual"))
	assert.Error(t, createKafkaTopic(t.Context(), kafkaClient(t, node.MutualTLSAddr(), &kafka.Transport{TLS: withoutCertificate(sec)}), "anonymous"))

	client := kafkaClient(t, node.TLSAddr(), &kafka.Transport{TLS: sec.TLSConfig(), SASL: logins(sec.Limited)[0]})
	assert.EventuallyWithT(t, func(c *assert.CollectT) {
		reply, err := client.Produce(t.Context(), &kafka.ProduceRequest{
			Topic: "mutual", RequiredAcks: kafka.RequireAll, Records: kafka.NewRecordReader(kafka.Record{}),
		})
		require.NoError(c, err)
		assert.NoError(c, reply.Error)
	}, patience, tick)
}

func TestSecureRocketMQ(t *testing.T) {
	s := extended(t, RocketMQ, Options{Secure: true})
	sec, broker := s.Security(), s.Node(0)
	for _, n := range []*Node{broker, s.NameServer(0)} {
		conn, err := tls.Dial("tcp", n.TLSAddr(), withoutCertificate(sec))
		require.NoError(t, err)
		require.NoError(t, conn.Close())
	}
	assert.ErrorContains(t, createRocketMQTopic(t.Context(), broker, User{sec.Admin.Name, "wrong"}), "code 16")
	assert.ErrorContains(t, createRocketMQTopic(t.Context(), broker, sec.Limited), "no permission")
	require.NoError(t, createRocketMQTopic(t.Context(), broker, sec.Admin))
	const requestMaxOffset = 30
	_, err := callRocketMQ(t.Context(), broker, sec.Limited, requestMaxOffset, settings{"topic": "witness", "queueId": "0"}, "")
	assert.NoError(t, err)
}

func TestRabbitMQCluster(t *testing.T) {
	s := extended(t, RabbitMQ, Options{Nodes: 3})
	on := func(i int) *amqp.Channel { return amqpChannel(t, "amqp://guest:guest@"+s.Node(i).Addr()) }
	_, err := on(0).QueueDeclare("witness", true, false, false, false, amqp.Table{amqp.QueueTypeArg: amqp.QueueTypeQuorum})
	require.NoError(t, err)
	require.NoError(t, s.Node(0).Kill())
	require.NoError(t, s.Node(0).Restart(t.Context()))
	require.NoError(t, s.Restart(t.Context()))
	members, err := s.Node(2).Control(t.Context(), "list_queues", "members")
	require.NoError(t, err)
	for _, n := range s.Nodes() {
		assert.Contains(t, members, n.Name())
	}
}

func TestKafkaCluster(t *testing.T) {
	s := extended(t, Kafka, Options{Nodes: 3})
	create := func(via int, topic string) error {
		return createKafkaTopic(t.Context(), kafkaClient(t, s.Node(via).Addr(), &kafka.Transport{}), topic)
	}
	require.NoError(t, create(0, "three-replicas"))
	require.NoError(t, s.Node(0).Kill())
	require.NoError(t, s.Node(0).Restart(t.Context()))
	require.NoError(t, s.Restart(t.Context()))
	assert.ErrorIs(t, create(2, "three-replicas"), kafka.TopicAlreadyExists)
}

func TestRocketMQWithTwoOfEach(t *testing.T) {
	s := extended(t, RocketMQ, Options{Nodes: 2, Settings: map[string]string{RocketMQLockTime: "2500"}})
	assert.Equal(t, fmt.Sprintf("rocketmq://%s,%s?lock_ttl=2.5s", s.NameServer(0).Addr(), s.NameServer(1).Addr()), s.URL())
	require.NoError(t, s.NameServer(0).Kill())
	require.NoError(t, s.Node(1).Restart(t.Context()))
	require.NoError(t, s.NameServer(0).Restart(t.Context()))
	for i := range 2 {
		cluster, err := callRocketMQ(t.Context(), s.NameServer(i), admin, requestClusterInfo, settings{}, "")
		require.NoError(t, err)
		assert.Contains(t, cluster, s.Node(0).Addr())
		assert.Contains(t, cluster, s.Node(1).Addr())
	}
}

func TestRedisCluster(t *testing.T) {
	s := extended(t, Redis, Options{Nodes: 3})
	client := redis.NewClusterClient(&redis.ClusterOptions{Addrs: strings.Split(strings.TrimPrefix(s.URL(), "redis://"), ",")})
	defer client.Close()
	for i := range 30 {
		require.NoError(t, client.Set(t.Context(), fmt.Sprint(i), i, 0).Err())
	}
	for _, n := range s.Nodes() {
		size, err := n.Control(t.Context(), "dbsize")
		require.NoError(t, err)
		assert.NotEqual(t, "0\n", size)
	}
}

func TestRedisSentinel(t *testing.T) {
	s := extended(t, Redis, Options{Sentinel: true})
	require.NoError(t, s.Node(0).Kill())
	client := redis.NewFailoverClient(&redis.FailoverOptions{MasterName: SentinelMaster, SentinelAddrs: []string{s.Sentinel(0).Addr()}})
	defer client.Close()
	assert.EventuallyWithT(t, func(c *assert.CollectT) {
		assert.NoError(c, client.Set(t.Context(), "witness", "here", 0).Err())
	}, patience, tick)
}

package brokers

import (
	"context"
	"database/sql"
	"net/url"
	"strings"
	"testing"
	"time"

	_ "github.com/go-sql-driver/mysql"
	_ "github.com/jackc/pgx/v5/stdlib"
	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/redis/go-redis/v9"
	"github.com/segmentio/kafka-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const (
	patience = 2 * time.Minute
	tick     = 100 * time.Millisecond
)

// A witness creates something durable on a server with a plain client, and
// later checks that it is there.
type witness struct {
	create, check func(t *testing.T, s *Server)
}

var witnesses = map[Kind]witness{
	RabbitMQ: {
		create: func(t *testing.T, s *Server) {
			_, err := amqpChannel(t, s.URL()).QueueDeclare("witness", true, false, false, false, nil)
			require.NoError(t, err)
		},
		check: func(t *testing.T, s *Server) {
			_, err := amqpChannel(t, s.URL()).QueueDeclarePassive("witness", true, false, false, false, nil)
			require.NoError(t, err)
		},
	},
	Kafka: {
		create: func(t *testing.T, s *Server) {
			require.NoError(t, createKafkaTopic(t.Context(), kafkaClient(t, s.Node(0).Addr(), &kafka.Transport{}), "witness"))
		},
		check: func(t *testing.T, s *Server) {
			client := kafkaClient(t, strings.TrimPrefix(s.URL(), "kafka://"), &kafka.Transport{})
			require.ErrorIs(t, createKafkaTopic(t.Context(), client, "witness"), kafka.TopicAlreadyExists)
		},
	},
	RocketMQ: {
		create: func(t *testing.T, s *Server) { require.NoError(t, createRocketMQTopic(t.Context(), s.Node(0), admin)) },
		check: func(t *testing.T, s *Server) {
			const requestRoute = 105
			require.EventuallyWithT(t, func(t *assert.CollectT) {
				route, err := callRocketMQ(context.Background(), s.NameServer(0), admin, requestRoute, settings{"topic": "witness"}, "")
				require.NoError(t, err)
				assert.Contains(t, route, s.Node(0).Addr())
			}, patience, tick)
		},
	},
	Redis: {
		create: func(t *testing.T, s *Server) {
			require.NoError(t, redisClient(t, s).Set(t.Context(), "witness", "here", 0).Err())
		},
		check: func(t *testing.T, s *Server) {
			assert.Equal(t, "here", redisClient(t, s).Get(t.Context(), "witness").Val())
		},
	},
	Postgres: sqlWitness,
	MySQL:    sqlWitness,
}

var sqlWitness = witness{
	create: func(t *testing.T, s *Server) { execSQL(t, s, "CREATE TABLE witness (n INT)") },
	check:  func(t *testing.T, s *Server) { execSQL(t, s, "DELETE FROM witness") },
}

func execSQL(t *testing.T, s *Server, query string) {
	t.Helper()
	u, err := url.Parse(s.URL())
	require.NoError(t, err)
	driver, dsn := "pgx", s.URL()
	if u.Scheme == "mysql" {
		driver, dsn = "mysql", u.User.String()+"@tcp("+u.Host+")"+u.Path
	}
	db, err := sql.Open(driver, dsn)
	require.NoError(t, err)
	defer db.Close()
	_, err = db.ExecContext(t.Context(), query)
	require.NoError(t, err)
}

func redisClient(t *testing.T, s *Server) *redis.Client {
	t.Helper()
	opts, err := redis.ParseURL(s.URL())
	require.NoError(t, err)
	client := redis.NewClient(opts)
	t.Cleanup(func() { _ = client.Close() })
	return client
}

func amqpChannel(t *testing.T, url string) *amqp.Channel {
	t.Helper()
	conn, err := amqp.Dial(url)
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	channel, err := conn.Channel()
	require.NoError(t, err)
	return channel
}

func kafkaClient(t *testing.T, addr string, transport *kafka.Transport) *kafka.Client {
	t.Cleanup(transport.CloseIdleConnections)
	transport.DialTimeout = patience
	return &kafka.Client{Addr: kafka.TCP(addr), Transport: transport, Timeout: patience}
}

func createKafkaTopic(ctx context.Context, client *kafka.Client, name string) error {
	reply, err := client.CreateTopics(ctx, &kafka.CreateTopicsRequest{
		Topics: []kafka.TopicConfig{{Topic: name, NumPartitions: 1, ReplicationFactor: -1}},
	})
	if err != nil {
		return err
	}
	return reply.Errors[name]
}

func createRocketMQTopic(ctx context.Context, n *Node, as User) error {
	const requestCreateTopic = 17
	_, err := callRocketMQ(ctx, n, as, requestCreateTopic, settings{
		"topic": "witness", "defaultTopic": "TBW102", "readQueueNums": "1", "writeQueueNums": "1",
		"perm": "6", "topicFilterType": "SINGLE_TAG", "order": "false",
	}, "")
	return err
}

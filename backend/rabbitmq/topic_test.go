package rabbitmq_test

import (
	"strings"
	"sync"
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/orderedmq/orderedmq/backend"
)

func TestBadURLParametersAreRefusedBeforeConnecting(t *testing.T) {
	t.Parallel()
	for _, param := range []string{"queue=stream", "heartbeat=1500ms", "heartbeat=0", "prefetch=0", "prefetch=65536", "pack=maybe", "prefech=1"} {
		_, err := tryConnect(t, "amqp://"+closedAddress(t)+"?"+param)
		require.ErrorIs(t, err, backend.ErrConfig)
		name, _, _ := strings.Cut(param, "=")
		assert.ErrorContains(t, err, name)
	}
}

func TestTheFirstPartitionCountStands(t *testing.T) {
	t.Parallel()
	d := connect(t, with(shared(t), "queue=classic"))
	name := uniqueName() + strings.Repeat("-long", 35) // The broker cuts its reply short.
	counts := make([]int, 4)
	var racers sync.WaitGroup
	for i := range counts {
		racers.Go(func() {
			var err error
			counts[i], err = d.Declare(bounded(t), backend.Topic{Name: name, Partitions: i + 2, Groups: []string{billing}})
			assert.NoError(t, err)
		})
	}
	racers.Wait()
	n := counts[0]
	assert.Equal(t, []int{n, n, n, n}, counts)

	adopted := backend.Topic{Name: name, Existing: true, Groups: []string{billing}}
	got, err := d.Declare(bounded(t), adopted)
	require.NoError(t, err)
	assert.Equal(t, n, got)

	for range 2 {
		require.NoError(t, d.Delete(bounded(t), backend.Topic{Name: name, Partitions: 8, Groups: []string{billing}}))
	}
	_, err = d.Declare(bounded(t), adopted)
	require.ErrorIs(t, err, backend.ErrConfig)
}

func TestTopicsThatCannotWork(t *testing.T) {
	t.Parallel()
	url := with(shared(t), "queue=classic")
	d, ch := connect(t, url), plain(t, url)
	theirs := uniqueName()
	require.NoError(t, ch.ExchangeDeclare(theirs, amqp.ExchangeDirect, true, false, false, false, nil))
	defer func() { assert.NoError(t, ch.ExchangeDelete(theirs, false, false)) }()
	quorum := newTopic(t, connect(t, shared(t)), 1)

	for words, topic := range map[string]backend.Topic{
		"reserves":          {Name: "amq.orders", Partitions: 1},
		"line breaks":       {Name: "a\nb", Partitions: 1},
		"200 bytes":         {Name: "a", Partitions: 1, Groups: []string{strings.Repeat("g", 200)}},
		"1024 partitions":   {Name: "a", Partitions: 1025},
		"need Existing":     {Name: "a", Partitions: 1, Queues: []string{"q"}},
		"needs RoutingKeys": {Name: "a", Existing: true, Exchange: theirs},
		"but 2 RoutingKeys": {Name: "a", Existing: true, Queues: []string{"q"}, RoutingKeys: []string{"a", "b"}},
		"repeated":          existing("q", "q"),
		"255 bytes":         existing(strings.Repeat("q", 256)),
		"no queue":          existing(uniqueName()),
		"no exchange":       {Name: uniqueName(), Existing: true},
		"another program's": {Name: theirs, Partitions: 1},
		"queue parameter":   quorum,
	} {
		_, err := d.Declare(bounded(t), topic)
		require.ErrorIs(t, err, backend.ErrConfig, words)
		assert.ErrorContains(t, err, words)
	}
}

func TestDottedNamesDoNotCollide(t *testing.T) {
	t.Parallel()
	d, name := connect(t, with(shared(t), "queue=classic")), uniqueName()
	one := backend.Topic{Name: name + ".b", Partitions: 1, Groups: []string{"c"}}
	other := backend.Topic{Name: name, Partitions: 1, Groups: []string{"b.c"}}
	declare(t, d, one)
	declare(t, d, other)
	store(t, newWriter(t, d, one), 0, numbered(0, 1))
	lags, err := d.Lag(bounded(t), other, "b.c")
	require.NoError(t, err)
	assert.Equal(t, []backend.Lag{{}}, lags)
}

func TestDeletedTopicStopsProducersAndConsumers(t *testing.T) { eachQueueType(t, testDeletion) }

func testDeletion(t *testing.T, url string) {
	d := connect(t, url)
	topic := newTopic(t, d, 2)
	w, sleeper := newWriter(t, d, topic), newWriter(t, d, topic)
	store(t, sleeper, 0, numbered(0, 1))
	m := join(t, d, topic)
	m.claim(t)

	require.NoError(t, d.Delete(bounded(t), topic))
	require.ErrorIs(t, receive(t, m.result), backend.ErrTopicRecreated)
	require.ErrorIs(t, attempt(bounded(t), w, 0, numbered(1, 2))[0], backend.ErrTopicRecreated)

	resized := topic
	resized.Partitions = 4
	declare(t, d, resized)
	err := attempt(bounded(t), sleeper, 0, numbered(1, 2))[0]
	require.ErrorIs(t, err, backend.ErrPartitionCount)
	require.ErrorIs(t, err, backend.ErrNotSent)
	require.ErrorIs(t, receive(t, join(t, d, topic).result), backend.ErrTopicRecreated)
}

func TestQuorumQueueRecreatedAtOnceStopsItsConsumer(t *testing.T) {
	t.Parallel()
	d, ch := connect(t, shared(t)), plain(t, shared(t))
	topic := newTopic(t, d, 1)
	store(t, newWriter(t, d, topic), 0, numbered(0, 3))
	m := join(t, d, topic)
	m.claim(t).fetch(t, 3)

	_, err := ch.QueueDelete(topic.Name+".billing.0", false, false, false)
	require.NoError(t, err)
	declare(t, d, topic)
	require.ErrorIs(t, receive(t, m.result), backend.ErrTopicRecreated)
}

func TestSendThatNoGroupWouldGet(t *testing.T) {
	t.Parallel()
	for _, pack := range []string{"pack=false", "pack=true"} {
		d := connect(t, with(shared(t), "queue=classic", pack))
		topic := backend.Topic{Name: uniqueName(), Partitions: 1}
		declare(t, d, topic)
		w := newWriter(t, d, topic)
		for _, n := range []int{1, 1000} {
			for _, err := range attempt(bounded(t), w, 0, numbered(0, n)) {
				require.ErrorIs(t, err, backend.ErrNotSent)
				require.ErrorIs(t, err, backend.ErrConfig)
				require.ErrorContains(t, err, "Topic.Groups")
			}
		}
		topic.Groups = []string{billing}
		declare(t, d, topic)
		store(t, w, 0, numbered(0, 1000))
	}
}

// The client's NotifyPublish reports these nacks as acks.
func TestFullQueueFailsOnlyItsOwnMessages(t *testing.T) {
	t.Parallel()
	d, ch := connect(t, shared(t)), plain(t, shared(t))
	full := plainQueue(t, ch, amqp.Table{amqp.QueueMaxLenArg: 10, amqp.QueueOverflowArg: amqp.QueueOverflowRejectPublish})
	topic := existing(plainQueue(t, ch, amqp.Table{amqp.QueueTypeArg: "quorum"}), full)
	batches := []backend.Batch{{Partition: 0, Messages: numbered(0, 300)}, {Partition: 1, Messages: numbered(0, 300)}}
	newWriter(t, d, topic).Append(bounded(t), batches)

	require.NoError(t, batches[0].Err)
	assert.Nil(t, batches[0].Errs)
	require.Len(t, batches[1].Errs, 300)
	for i, err := range batches[1].Errs {
		if i < 10 {
			require.NoError(t, err)
			continue
		}
		require.ErrorContains(t, err, "full")
		require.NotErrorIs(t, err, backend.ErrNotSent, "another group may have it")
		require.NotErrorIs(t, err, backend.ErrRefused)
	}
}

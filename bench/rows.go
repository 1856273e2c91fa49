package main

import (
	"context"
	"slices"
	"time"

	"github.com/orderedmq/orderedmq/conformance/brokers"
	"github.com/orderedmq/orderedmq/dedup/sqlstore"
	"github.com/orderedmq/orderedmq/dedup/sqlstore/pgxpipeline"
)

// A row is a workload and its contenders. Each of ours is compared with each peer.
type row struct {
	id, title     string
	broker, store brokers.Kind
	stage         stage
	metric        metric
	workload
	ours, peers []contender
	// extra rows go in the second table.
	extra bool
	// single rows cost too much to set up to have more than one round.
	single bool
}

func (r row) contenders() []contender { return slices.Concat(r.ours, r.peers) }

// A stage is the state of the topic around a run.
type stage int

const (
	backlog  stage = iota // It starts full.
	readBack              // It starts empty, and is read afterwards to check what was sent.
	live                  // It starts empty, and the contender reads what it sends.
)

type contender struct {
	name string
	run  runner
	// build makes the program that run starts, if it starts one.
	build func(context.Context) (string, error)
	// target is what our figure divided by this peer's should reach, if anything.
	target float64
	// messages replaces the workload's count, and limit sets its Limit.
	messages, limit int
	// adjust changes the rest of the workload for this contender.
	adjust          func(*workload)
	unordered, java bool
}

type metric struct {
	unit          string
	lowerIsBetter bool
	of            func(sample) float64
}

var (
	rate      = metric{"msg/s", false, func(s sample) float64 { return s.Rate }}
	latency   = metric{"ms", true, func(s sample) float64 { return s.LatencyMillis }}
	memory    = metric{"MiB", true, func(s sample) float64 { return s.PeakMB }}
	startTime = metric{"ms", true, func(s sample) float64 { return s.StartMillis }}
	stopTime  = metric{"ms", true, func(s sample) float64 { return s.StopMillis }}
	idleCPU   = metric{"% of a core", true, func(s sample) float64 { return s.IdlePercent }}
)

// inMemory is the broker that needs no server.
const inMemory brokers.Kind = "mem"

const us = "orderedmq"

func only(run runner) []contender { return []contender{{name: us, run: run}} }

// usual returns the workload that rows start from.
func usual(messages int, changes ...func(*workload)) workload {
	w := workload{traffic: traffic{Messages: messages, Keys: 10_000, Partitions: 8, BodyBytes: 256}}
	for _, change := range changes {
		change(&w)
	}
	return w
}

func handlerTakes(delay time.Duration) func(*workload) {
	return func(w *workload) { w.Delay, w.Concurrency = delay, 1024 }
}

func concurrency(n int) func(*workload) { return func(w *workload) { w.Concurrency = n } }
func senders(n int) func(*workload)     { return func(w *workload) { w.Senders = n } }
func keys(n int) func(*workload)        { return func(w *workload) { w.Keys = n } }
func zipf(w *workload)                  { w.Zipf = true }
func packed(w *workload)                { w.Pack = true }

// A field is the competition on one broker, and counts that take about a second there.
type field struct {
	broker                    brokers.Kind
	slow, noOp, produce, once int
	slowPeers, noOpPeers      []contender
	manySenders               contender
	clients                   []rawClient
	perPartition              source
	dispatchPerPartition      dispatcher
}

type rawClient struct {
	name string
	send sink
	read source
}

func fields() []field {
	pool := func(client string, read source) contender {
		return contender{name: "unordered pool on " + client, run: consuming(read, unorderedPool), unordered: true, target: 0.9}
	}
	return []field{{
		broker: brokers.Kafka, slow: 160_000, noOp: 1_200_000, produce: 300_000, once: 100_000,
		slowPeers: []contender{
			parallelConsumer("Parallel Consumer", "2g", 384, true, 2.5),
			pool("franz-go", franzPoll),
		},
		noOpPeers: []contender{
			{name: "kafka-go group Reader", run: consuming(kafkaGoReader, inline), target: 2},
			{name: "franz-go", run: consuming(franzPoll, inline)},
		},
		manySenders:  contender{name: "franz-go", run: producing(franzProduce), target: 2},
		clients:      []rawClient{{"franz-go", franzProduce, franzPoll}, {"kafka-go", kafkaGoWriter, kafkaGoReader}},
		perPartition: franzPoll, dispatchPerPartition: partitionLanes,
	}, {
		broker: brokers.RabbitMQ, slow: 70_000, noOp: 80_000, produce: 40_000, once: 50_000,
		slowPeers: []contender{
			{name: "a goroutine per queue", run: consuming(amqpConsume(256, 1), inline), limit: 1200, target: 40},
			pool("amqp091-go", amqpConsume(2048, 1)),
		},
		noOpPeers:    []contender{{name: "amqp091-go, multiple-acks", run: consuming(amqpConsume(256, 64), inline), target: 0.9}},
		manySenders:  contender{name: "amqp091-go, confirms", run: producing(amqpConfirmEach), target: 0.9},
		clients:      []rawClient{{"amqp091-go", amqpConfirmEach, amqpConsume(256, 64)}},
		perPartition: amqpConsume(256, 64), dispatchPerPartition: inline,
	}, {
		broker: brokers.RocketMQ, slow: 150_000, noOp: 250_000, produce: 150_000, once: 80_000,
		slowPeers: []contender{
			{name: "stock orderly listener", run: consuming(rocketOrderly, inline), limit: 1500, target: 40},
			pool("raw pulls", rocketPulls),
		},
		noOpPeers:    []contender{{name: "raw pulls", run: consuming(rocketPulls, inline), target: 0.9}},
		manySenders:  contender{name: "SendSync", run: producing(rocketSendSync), messages: 20_000, target: 8},
		clients:      []rawClient{{"rocketmq-client-go", rocketSendSync, rocketPulls}},
		perPartition: rocketPulls, dispatchPerPartition: inline,
	}}
}

// rows returns the comparisons that every broker has.
func (f field) rows() []row {
	var oneSender, paced []contender
	for _, c := range f.clients {
		oneSender = append(oneSender, contender{name: c.name, run: producing(c.send), target: 1 / 1.2})
		paced = append(paced, contender{name: c.name, run: endToEnd(c.send, consuming(c.read, inline)), target: 1.2})
	}
	return []row{{
		id: "5ms", title: "5 ms handler", workload: usual(f.slow, handlerTakes(5*time.Millisecond)),
		ours: only(ourConsumer), peers: f.slowPeers,
	}, {
		id: "noop", title: "No-op handler", workload: usual(f.noOp), ours: only(ourConsumer), peers: f.noOpPeers,
	}, {
		id: "produce-256", title: "Produce, 256 waiting senders", stage: readBack, workload: usual(f.produce, senders(256)),
		ours: only(producing(ourSend)), peers: []contender{f.manySenders},
	}, {
		id: "produce-1", title: "Produce, 1 sender", stage: readBack, workload: usual(3000),
		ours: only(producing(ourSend)), peers: oneSender,
	}, {
		id: "latency", title: "Median latency at 1,000 msg/s", stage: live, metric: latency,
		workload: usual(800, senders(8), func(w *workload) { w.Pace = time.Millisecond }),
		ours:     only(endToEnd(ourSend, ourConsumer)), peers: paced,
	}, {
		id: "once-redis", title: "Once on Redis", store: brokers.Redis, workload: usual(f.once, concurrency(1024)),
		ours: only(onRedis(ourOnceOnRedis)),
		peers: []contender{{
			name: "check-run-mark per partition", limit: 15_000, target: 4,
			run: onRedis(perPartition(f.perPartition, f.dispatchPerPartition, bank.checkRunMark)),
		}},
	}, {
		id: "once-postgres", title: "Once on PostgreSQL", store: brokers.Postgres, workload: usual(25_000, concurrency(1024)),
		ours: []contender{
			{name: us, run: onPostgres(sqlstore.Config{}, ourOnceOnPostgres), messages: 5000},
			{name: us + ", GroupCommit", run: onPostgres(sqlstore.Config{GroupCommit: true}, ourOnceOnPostgres)},
			{name: us + ", GroupCommit, Pipeline", run: onPostgres(sqlstore.Config{GroupCommit: true, Pipeline: pgxpipeline.Send}, ourOnceOnPostgres)},
		},
		peers: []contender{{
			name: "a transaction each, per partition", limit: 5000, target: 4,
			run: onPostgres(sqlstore.Config{}, perPartition(f.perPartition, f.dispatchPerPartition, bank.transactionEach)),
		}},
	}}
}

func kafkaRows() []row {
	const hottest = "the hottest key's limit"
	first := usual(100_000, handlerTakes(5*time.Millisecond))
	return []row{{
		id: "stragglers", title: "1% take 200 ms, the rest 1 ms",
		workload: usual(100_000, handlerTakes(time.Millisecond), func(w *workload) { w.Slow = 200 * time.Millisecond }),
		ours:     only(ourConsumer),
		peers: []contender{
			parallelConsumer("Parallel Consumer", "2g", 512, true, 2.5),
			{name: "1,024 hash lanes", run: consuming(franzPoll, hashLanes), target: 1.8},
		},
	}, {
		id: "zipf", title: "Zipf keys, 1 ms a call", workload: usual(6000, handlerTakes(time.Millisecond), zipf),
		ours: only(ourConsumer), peers: []contender{{name: hottest, run: hottestKeyAlone, target: 0.9}},
	}, {
		id: "zipf-batch", title: "Zipf keys, 1 ms a call, batches of 100", workload: usual(300_000, handlerTakes(time.Millisecond), zipf),
		ours: only(ourBatchConsumer), peers: []contender{{name: hottest, run: hottestKeyAlone, limit: 6000, target: 10}},
	}, {
		id: "memory", title: "Peak memory, 5 ms handler", metric: memory, workload: first, ours: only(ourConsumer),
		peers: []contender{parallelConsumer("Parallel Consumer, 256 MB heap", "256m", 384, false, 0.2)},
	}, {
		id: "memory-flat", title: "Peak memory, ten times the backlog", metric: memory, workload: first, single: true,
		ours:  []contender{{name: us, run: ourConsumer, messages: 10 * first.Messages}},
		peers: []contender{{name: us + ", the plain backlog", run: ourConsumer, target: 1.2}},
	}}
}

func rabbitMQRows() []row {
	run := endToEnd(ourSendAsync, ourConsumer)
	ours := []contender{{name: us + ", pack=true", run: run, adjust: packed}}
	return []row{{
		id: "packing", title: "Packing, end to end", stage: live, workload: usual(200_000), ours: ours,
		peers: []contender{{
			name: "amqp091-go, pipelined", run: endToEnd(amqpPipeline, consuming(amqpConsume(256, 64), inline)), messages: 40_000, target: 3,
		}},
	}, {
		id: "packing-hot-key", title: "Packing, one key, end to end", stage: live, workload: usual(200_000, keys(1)), ours: ours,
		peers: []contender{{name: us + ", unpacked", run: run, messages: 2000, target: 20}},
	}}
}

func allRows() (all []row) {
	add := func(broker brokers.Kind, extra bool, rows []row) {
		for _, r := range rows {
			r.broker, r.extra, r.id = broker, extra, string(broker)+"/"+r.id
			if extra {
				r.id = "extra/" + r.id
			}
			if r.metric.of == nil {
				r.metric = rate
			}
			all = append(all, r)
		}
	}
	particular := map[brokers.Kind][]row{brokers.Kafka: kafkaRows(), brokers.RabbitMQ: rabbitMQRows()}
	for _, f := range fields() {
		add(f.broker, false, append(f.rows(), particular[f.broker]...))
	}
	add(inMemory, true, []row{pipeline("pipeline", "End to end", usual(1_000_000))})
	add(brokers.Kafka, true, append(shapeRows(500_000, 500_000), featureRows()...))
	add(brokers.RabbitMQ, true, shapeRows(30_000, 2000))
	add(brokers.RocketMQ, true, shapeRows(100_000, 100_000))
	return all
}

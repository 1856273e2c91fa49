package scenario

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"regexp"
	"sync"
	"sync/atomic"

	"github.com/orderedmq/orderedmq/conformance/internal/history"
	"github.com/orderedmq/orderedmq/conformance/internal/node"
	"github.com/orderedmq/orderedmq/dedup/outbox"
	"github.com/orderedmq/orderedmq/ordered"
)

func move(r *run) {
	r.plan(history.Move, history.Rollback)
	r.spec.Sequenced, r.spec.Behaviour.Delay = true, 0
	r.openStore()
	if r.store.DB == nil {
		r.skipIf("an outbox needs a SQL store")
	}
	r.useProcesses(realCrashes)
	stops := r.planMoves()
	box := r.openOutbox()
	r.join(2)

	transactions := 0
	r.flow(func(dice *rand.Rand) {
		r.addToOutbox(box, r.batch(dice, burst/2, someKeys[:24]), true)
		if transactions++; transactions%4 == 1 {
			r.addToOutbox(box, []ordered.Message{{Key: someKeys[0], ID: fmt.Sprint("rolled back ", transactions)}}, false)
			r.inject(history.Rollback, "outbox")
		}
	})

	// In a rolling deploy, old and new relays take turns for a while.
	stopRelay := r.relay(box, func() {}, stops[0])
	for i, next := range stops[1:] {
		r.inject(history.Move, next.name)
		stopRelay = r.relay(box, stopRelay, stops[i], next)
		r.crashes()
		stopRelay = r.relay(box, stopRelay, next)
	}
}

// planMoves creates a topic on each broker, the last with twice the partitions,
// has the consumers read them all, and returns a producer for each.
func (r *run) planMoves() []*producer {
	urls := append([]string{r.URL}, r.MoveTo...)
	if len(r.MoveTo) == 0 {
		urls = append(urls, r.URL)
	}
	var producers []*producer
	r.spec.Feeds = nil
	for i, url := range urls {
		f := node.Feed{URL: url, Name: fmt.Sprintf("%s_%d", r.name, i+1), Partitions: 8, Group: r.name, Scope: r.name}
		if i == len(urls)-1 {
			f.Partitions = 16
		}
		client := r.open(ordered.Config{URL: url})
		r.spec.Feeds, producers = append(r.spec.Feeds, f), append(producers, r.producerOn(client, r.declare(client, f.Topic())))
	}
	return producers
}

var createTable = regexp.MustCompile(`CREATE TABLE (?:IF NOT EXISTS )?(\w+)`)

// openOutbox returns an outbox in tables of the run's own.
func (r *run) openOutbox() *outbox.Outbox {
	config := outbox.Config{TablePrefix: r.name + "_", Logger: r.logger()}
	ddl, err := outbox.DDL("postgres", config) // The names are the same everywhere.
	r.must("open an outbox", err)
	r.cleanup("drop the outbox", func(ctx context.Context) error {
		var errs []error
		for _, table := range createTable.FindAllStringSubmatch(ddl, -1) {
			_, err := r.store.DB.ExecContext(ctx, "DROP TABLE IF EXISTS "+table[1])
			errs = append(errs, err)
		}
		return errors.Join(errs...)
	})
	box, err := outbox.New(r.ctx, r.store.DB, r.name, config)
	r.must("open an outbox", err)
	return box
}

// addToOutbox adds messages in one transaction. The history has them with the
// numbers that the outbox ought to give them.
func (r *run) addToOutbox(box *outbox.Outbox, msgs []ordered.Message, commit bool) {
	r.announce("outbox", msgs)
	for i := range msgs {
		msgs[i].Seq = 0
	}
	tx, err := r.store.DB.BeginTx(r.ctx, nil)
	r.must("begin a transaction", err)
	defer tx.Rollback() //nolint:errcheck // It fails after a commit, and is implied by any other failure.
	r.must("add to the outbox", outbox.Add(r.ctx, tx, box, msgs...))
	if !commit {
		r.conclude("outbox", msgs, ordered.ErrNotSent)
		return
	}
	r.must("commit", tx.Commit())
	r.conclude("outbox", msgs, nil)
}

// relay starts a relay, stops its predecessor, and waits until it has sent
// through each of its producers.
func (r *run) relay(box *outbox.Outbox, stopPredecessor func(), producers ...*producer) (stop func()) {
	ctx, cancel := context.WithCancel(r.ctx)
	turns := &inTurns{producers: producers}
	var wg sync.WaitGroup
	wg.Go(func() { r.must("relay", box.Relay(ctx, turns)) })
	stop = func() { cancel(); wg.Wait() }
	r.cleanups = append(r.cleanups, func(context.Context) error { stop(); return nil })
	stopPredecessor()
	r.await("a relay to send", func() bool { return turns.sends.Load() > int64(2*len(producers)) })
	return stop
}

// inTurns gives each send to the next of its producers.
type inTurns struct {
	producers []*producer
	sends     atomic.Int64
}

func (t *inTurns) Send(ctx context.Context, msgs ...ordered.Message) error {
	return t.producers[t.sends.Add(1)%int64(len(t.producers))].Send(ctx, msgs...)
}

func (*inTurns) Close(context.Context) error { return nil }

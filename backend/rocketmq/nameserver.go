package rocketmq

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/orderedmq/orderedmq/backend"
	"github.com/orderedmq/orderedmq/backend/rocketmq/internal/remoting"
)

const (
	surveyTimeout = 5 * time.Second
	// stragglerWait is how long the other name servers get once one has answered in full.
	stragglerWait = 500 * time.Millisecond
)

// view is what the name servers know about the brokers and one topic.
type view struct {
	// masters has the address of each registered broker, or "" if only its
	// replicas are up. Replicas are never used: they grant locks of their own.
	masters  map[string]string
	clusters map[string]string // by broker
	// running lists the registered brokers that have the topic. It is all that
	// a route shows, so it shrinks when one goes down.
	running layout
	// recorded is the topic's order configuration, which does not.
	recorded layout
	// published is set if routes include it, so that other producers follow its order.
	published bool
	// records has the order configuration of each name server that answered.
	records map[string]string
}

// layout returns the topic's layout, including the brokers that are down.
func (v *view) layout() layout {
	l := v.recorded.with(v.running.sorted())
	if v.published {
		return l
	}
	return l.sorted()
}

// survey asks all name servers and merges their answers: they do not
// replicate, and one that has just started knows nothing. With no topic, it
// lists only the brokers.
func (c *conn) survey(ctx context.Context, topic string) (*view, error) {
	asking, cancel := context.WithCancel(ctx)
	defer cancel()
	deadline := time.AfterFunc(surveyTimeout+stragglerWait, cancel)
	defer deadline.Stop()

	views, errs := make([]*view, len(c.nameServers)), make([]error, len(c.nameServers))
	var wg sync.WaitGroup
	for i, address := range c.nameServers {
		wg.Go(func() {
			views[i], errs[i] = c.consult(asking, address, topic)
			if errs[i] == nil && (topic == "" || len(views[i].running) > 0) {
				deadline.Reset(stragglerWait)
			}
		})
	}
	wg.Wait()

	err := errors.Join(errs...)
	views = slices.DeleteFunc(views, func(v *view) bool { return v == nil })
	switch {
	case backend.Fatal(err) && (len(views) == 0 || !errors.Is(err, backend.ErrAuth)):
		return nil, err
	case len(views) == 0 && errors.Is(err, backend.ErrUnreachable):
		return nil, fmt.Errorf("name server: %w", err)
	case len(views) == 0:
		return nil, fmt.Errorf("%w: no name server answered; check that the URL names one, and its tls parameter: %w",
			backend.ErrUnreachable, errors.Join(err, ctx.Err()))
	}
	for _, other := range views[1:] {
		views[0].merge(other)
	}
	return views[0], nil
}

func (v *view) merge(other *view) {
	for broker, address := range other.masters {
		if v.masters[broker] == "" {
			v.masters[broker] = address
		}
	}
	maps.Copy(v.clusters, other.clusters)
	maps.Copy(v.records, other.records)
	v.running = other.running.with(v.running)
	if len(v.recorded) == 0 {
		v.recorded, v.published = other.recorded, other.published
	}
}

// consult asks one name server.
func (c *conn) consult(ctx context.Context, address, topic string) (*view, error) {
	server := c.within(address, surveyTimeout)
	cluster, err := result[struct {
		BrokerAddrTable map[string]struct {
			Cluster     string
			BrokerAddrs map[string]string
		}
	}](ask(ctx, server, remoting.GetCluster, nil))
	if err != nil {
		return nil, err
	}
	v := &view{masters: map[string]string{}, clusters: map[string]string{}, records: map[string]string{address: ""}}
	for name, broker := range cluster.BrokerAddrTable {
		v.masters[name], v.clusters[name] = broker.BrokerAddrs["0"], broker.Cluster
	}
	if topic == "" {
		return v, nil
	}
	if err := v.readRoute(ctx, server, topic); err != nil {
		return nil, err
	}

	reply, err := ask(ctx, server, remoting.GetConfig, recordFields(topic))
	if hasCode(err, remoting.NotFound) {
		return v, nil
	}
	if err != nil {
		return nil, err
	}
	if v.recorded, err = parseLayout(reply.Fields["value"]); err != nil {
		return nil, fmt.Errorf("%w: order configuration of topic %s: %w; correct it with mqadmin updateOrderConf",
			backend.ErrConfig, topic, err)
	}
	v.records[address] = v.recorded.String()
	return v, nil
}

func (v *view) readRoute(ctx context.Context, server peer, topic string) error {
	route, err := result[struct {
		OrderTopicConf string
		QueueDatas     []struct {
			BrokerName                    string
			ReadQueueNums, WriteQueueNums uint16
		}
	}](ask(ctx, server, remoting.GetRoute, remoting.Fields{"topic": topic}))
	if hasCode(err, remoting.NoTopic) {
		return nil
	}
	v.published = route.OrderTopicConf != ""
	for _, q := range route.QueueDatas {
		if q.ReadQueueNums != q.WriteQueueNums {
			return fmt.Errorf("%w: topic %s has %d read queues but %d write queues on broker %s; make them equal",
				backend.ErrPartitionCount, topic, q.ReadQueueNums, q.WriteQueueNums, q.BrokerName)
		}
		if q.ReadQueueNums > 0 {
			v.running = append(v.running, shard{q.BrokerName, int(q.ReadQueueNums)})
		}
	}
	return err
}

// recordFields names a topic's order configuration in a name server's store.
func recordFields(topic string) remoting.Fields {
	return remoting.Fields{"namespace": "ORDER_TOPIC_CONFIG", "key": topic}
}

// record stores l on the name servers that answered and lack it.
func (c *conn) record(ctx context.Context, v *view, topic string, l layout) error {
	fields := recordFields(topic)
	fields["value"] = l.String()
	for address, stored := range v.records {
		if stored == fields["value"] {
			continue
		}
		if _, err := ask(ctx, c.at(address), remoting.PutConfig, fields); err != nil {
			return fmt.Errorf("record the layout of topic %s: %w", topic, err)
		}
	}
	return nil
}

// candidates returns the cluster of each master that may get new topics.
func (c *conn) candidates(v *view) map[string]string {
	candidates := maps.Clone(v.clusters)
	maps.DeleteFunc(candidates, func(broker, cluster string) bool {
		return v.masters[broker] == "" || c.cluster != "" && cluster != c.cluster
	})
	return candidates
}

package sqlstore

import (
	"context"
	"database/sql"
	"maps"
	"slices"

	"github.com/orderedmq/orderedmq/dedup/internal/rules"
	"github.com/orderedmq/orderedmq/internal/sqldb"
	"github.com/orderedmq/orderedmq/ordered/ledger"
)

// job is consecutive messages of one key, to be settled together.
type job struct {
	scope     int64
	partition int
	key       sqldb.ID
	refs      []ledger.Ref
	markers   []sqldb.ID // of refs
	sequenced bool
	note      []byte // if set, the messages are to be marked dead

	// What the latest claim found.
	row  keyRow
	plan rules.Plan
}

func newJob(scope ledger.Scope, refs []ledger.Ref) *job {
	j := &job{
		scope: scopeID(scope), partition: scope.Partition, key: keyID(scope, refs[0].Key),
		refs:    slices.Clone(refs), // A group may go on after its member has left.
		markers: make([]sqldb.ID, len(refs)),
	}
	for i, r := range refs {
		j.markers[i] = sqldb.ID(rules.Marker(scope, r))
		j.sequenced = j.sequenced || r.Seq != 0
	}
	return j
}

func (j *job) decide(found map[sqldb.ID]ledger.Outcome) {
	j.plan = rules.Decide(j.refs, j.row.counter, func(i int) (ledger.Outcome, bool) {
		outcome, ok := found[j.markers[i]]
		return outcome, ok
	})
}

func (j *job) outcomes() []ledger.Outcome { return j.plan.Report(j.refs, j.row.messages > 0) }

// keyRow is a key's row, read under its lock.
type keyRow struct {
	id                 sqldb.ID
	counter            uint64
	messages, arrivals int64
}

var lockKeys = sqldb.NewUpsert("{_}keys", "id, scope", "(?, ?)", "scope = excluded.scope", "id, counter, messages, arrivals, {guard}")

const setCounters = "INSERT INTO {_}keys (id, scope, counter) VALUES [(?, ?, ?)] {or update} counter = excluded.counter"

func (k *keyRow) scan(rows *sql.Rows) error {
	var counter int64
	err := rows.Scan(&k.id, &counter, &k.messages, &k.arrivals, new(sql.RawBytes))
	k.counter = uint64(counter)
	return err
}

// claim writes the markers and counters that settle the jobs, each of another
// key, and leaves in each job's plan which of its messages are fresh. All claims
// lock keys and then markers, each in order of id, so they cannot deadlock.
func (s *Store) claim(ctx context.Context, q sqldb.Session, jobs []*job) error {
	if err := lockSequenced(ctx, q, jobs); err != nil {
		return err
	}
	var wanted []marker
	var passed []sqldb.ID // below their key's counter, and perhaps dead
	for _, j := range jobs {
		j.decide(nil)
		for i, r := range j.refs {
			switch state := j.plan.Outcomes[i].State; {
			case state == ledger.Applied && (r.Seq == 0 || j.note != nil):
				wanted = append(wanted, marker{j.markers[i], j})
			case state == ledger.Duplicate && r.Seq != 0:
				passed = append(passed, j.markers[i])
			}
		}
	}
	slices.SortFunc(wanted, func(a, b marker) int { return a.id.Compare(b.id) })

	found := map[sqldb.ID]ledger.Outcome{}
	insert := insertReturning
	if s.db.Dialect == sqldb.MySQL {
		insert = insertPlain
	}
	if err := insert(ctx, q, wanted, found); err != nil {
		return err
	}
	if err := readMarkers(ctx, q, passed, found); err != nil {
		return err
	}

	var counters []any
	for _, j := range jobs {
		if len(found) > 0 {
			j.decide(found)
		}
		if j.plan.Counter != j.row.counter {
			counters = append(counters, j.key[:], j.scope, int64(j.plan.Counter))
		}
	}
	_, err := q.Exec(ctx, setCounters, counters...)
	return err
}

func lockSequenced(ctx context.Context, q sqldb.Session, jobs []*job) error {
	sequenced := map[sqldb.ID]*job{}
	for _, j := range jobs {
		if j.sequenced {
			sequenced[j.key] = j
		}
	}
	var args []any
	for _, id := range slices.SortedFunc(maps.Keys(sequenced), sqldb.ID.Compare) {
		args = append(args, id[:], sequenced[id].scope)
	}
	return q.Upsert(ctx, func(rows *sql.Rows) error {
		var k keyRow
		if err := k.scan(rows); err != nil {
			return err
		}
		sequenced[k.id].row = k
		return nil
	}, lockKeys, args...)
}

// marker is a row to insert.
type marker struct {
	id  sqldb.ID
	job *job
}

const (
	insertMarkers = "INSERT INTO {_}markers (id, scope, part, note) VALUES [(?, ?, ?, ?)]"
	markerColumns = 4
)

func markerArgs(ms []marker) []any {
	args := make([]any, 0, markerColumns*len(ms))
	for i, m := range ms {
		var note any // Some drivers take a nil slice for an empty one.
		if m.job.note != nil {
			note = m.job.note
		}
		args = append(args, ms[i].id[:], m.job.scope, m.job.partition, note)
	}
	return args
}

// insertReturning inserts the markers that do not exist, and adds the others to found.
func insertReturning(ctx context.Context, q sqldb.Session, ms []marker, found map[sqldb.ID]ledger.Outcome) error {
	var id sqldb.ID
	var guard sql.RawBytes
	inserted := make(map[sqldb.ID]bool, len(ms))
	err := q.Query(ctx, func(rows *sql.Rows) error {
		err := rows.Scan(&id, &guard)
		inserted[id] = true
		return err
	}, insertMarkers+" {or skip} RETURNING id, {guard}", markerArgs(ms)...)
	if err != nil || len(inserted) == len(ms) {
		return err
	}
	var taken []sqldb.ID
	for _, m := range ms {
		if !inserted[m.id] {
			taken = append(taken, m.id)
		}
	}
	if err = readMarkers(ctx, q, taken, found); err == nil && len(found) < len(taken) {
		return sqldb.ErrConflict // One has just expired.
	}
	return err
}

// insertPlain is insertReturning for MySQL. That has no RETURNING, and what its
// upsert counts depends on a setting of the connection, so only the failure of a
// plain INSERT tells that a marker exists.
func insertPlain(ctx context.Context, q sqldb.Session, ms []marker, found map[sqldb.ID]ledger.Outcome) error {
	inserted, err := q.Exec(ctx, insertMarkers, markerArgs(ms)...)
	if !sqldb.IsDuplicate(err) {
		return err
	}
	ms = ms[inserted:] // A long list takes several statements, and one has failed.
	ids := make([]sqldb.ID, len(ms))
	for i, m := range ms {
		ids[i] = m.id
	}
	if err := readMarkers(ctx, q, ids, found); err != nil {
		return err
	}
	ms = slices.DeleteFunc(ms, func(m marker) bool { _, ok := found[m.id]; return ok })
	if _, err = q.Exec(ctx, insertMarkers, markerArgs(ms)...); sqldb.IsDuplicate(err) {
		return sqldb.ErrConflict // It is newer than this transaction's snapshot.
	}
	return err
}

// readMarkers adds what the markers say to found, for those that exist.
func readMarkers(ctx context.Context, q sqldb.Session, ids []sqldb.ID, found map[sqldb.ID]ledger.Outcome) error {
	return q.Query(ctx, func(rows *sql.Rows) error {
		var id sqldb.ID
		var note []byte
		err := rows.Scan(&id, &note)
		found[id] = ledger.Outcome{State: ledger.Duplicate}
		if len(note) > 0 {
			found[id] = ledger.Outcome{State: ledger.Dead, Note: string(note)}
		}
		return err
	}, "SELECT id, note FROM {_}markers WHERE id IN ([?])", idArgs(ids)...)
}

func idArgs(ids []sqldb.ID) []any {
	args := make([]any, len(ids))
	for i := range ids {
		args[i] = ids[i][:]
	}
	return args
}

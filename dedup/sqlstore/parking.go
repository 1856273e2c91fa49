package sqlstore

import (
	"context"
	"database/sql"
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"strconv"
	"time"

	"github.com/orderedmq/orderedmq/dedup/internal/rules"
	"github.com/orderedmq/orderedmq/internal/sqldb"
	"github.com/orderedmq/orderedmq/ordered/ledger"
)

// usageRows spreads a topic's count of parked bytes, so that its keys seldom
// wait for each other's commits.
const usageRows = 16

// withKey calls f in a transaction that has locked the key's row.
func (s *Store) withKey(ctx context.Context, operation string, scope ledger.Scope, key string, f func(sqldb.Session, keyRow) error) error {
	id := keyID(scope, key)
	return failure(operation, s.writes.Transact(ctx, func(q sqldb.Session) error {
		var k keyRow
		if err := q.Upsert(ctx, k.scan, lockKeys, id[:], scopeID(scope)); err != nil {
			return err
		}
		return f(q, k)
	}))
}

func parkedID(s ledger.Scope, key, id string) sqldb.ID { return sqldb.IDOf(s.Group, s.Topic, key, id) }

// placeOf returns bytes that sort by number, and then by arrival.
func placeOf(seq uint64, arrival int64) []byte {
	return binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint64(nil, seq), uint64(arrival))
}

func seqOf(place sqldb.ID) uint64 { return binary.BigEndian.Uint64(place[:]) }

// Park implements [ledger.Parking].
func (s *Store) Park(ctx context.Context, scope ledger.Scope, key string, ms []ledger.Parked) error {
	ids, markers := make([]sqldb.ID, len(ms)), make([]sqldb.ID, len(ms))
	refs := make([]ledger.Ref, len(ms))
	for i, m := range ms {
		refs[i] = ledger.Ref{Key: key, ID: m.ID, Seq: m.Seq}
		ids[i], markers[i] = parkedID(scope, key, m.ID), sqldb.ID(rules.Marker(scope, refs[i]))
	}
	topic := scopeID(scope)
	return s.withKey(ctx, "park", scope, key, func(q sqldb.Session, k keyRow) error {
		var used int64
		err := q.Query(ctx, sqldb.Into(&used), "SELECT COALESCE(sum(bytes), 0) FROM {_}usage WHERE grp = ?", groupID(scope))
		if err != nil {
			return err
		}
		if used >= s.config.ParkedBytes {
			return ledger.ErrFull
		}
		queued, err := queuedSizes(ctx, q, ids)
		if err != nil {
			return err
		}
		found := map[sqldb.ID]ledger.Outcome{}
		if err := readMarkers(ctx, q, markers, found); err != nil {
			return err
		}

		var rows []any
		var added, bytes int64
		for i, m := range ms {
			plan := rules.Decide(refs[i:i+1], k.counter, func(int) (ledger.Outcome, bool) {
				outcome, ok := found[markers[i]]
				return outcome, ok
			})
			if _, ok := queued[ids[i]]; ok || plan.Outcomes[0].State == ledger.Duplicate {
				continue
			}
			size := int64(len(m.Data))
			queued[ids[i]], added, bytes = size, added+1, bytes+size
			rows = append(rows, ids[i][:], topic, size, k.id[:], placeOf(m.Seq, k.arrivals+added), markers[i][:], []byte(m.ID), m.Data)
		}
		if k.messages+added == 0 {
			return emptyKey(ctx, q, k)
		}
		_, err = q.Exec(ctx, "INSERT INTO {_}parked (id, scope, size, key_id, place, marker, message_id, data) "+
			"VALUES [(?, ?, ?, ?, ?, ?, ?, ?)]", rows...)
		if err != nil {
			return err
		}
		_, err = q.Exec(ctx, "UPDATE {_}keys SET parked = 1, part = ?, name = ?, since = COALESCE(since, {now}), "+
			"messages = ?, arrivals = ?, bytes = bytes + ? WHERE id = ?",
			scope.Partition, []byte(key), k.messages+added, k.arrivals+added, bytes, k.id[:])
		if err != nil {
			return err
		}
		return addUsage(ctx, q, scope, k, bytes)
	})
}

// Unpark implements [ledger.Parking].
func (s *Store) Unpark(ctx context.Context, scope ledger.Scope, key string, messageIDs []string) error {
	ids := make([]sqldb.ID, len(messageIDs))
	for i, id := range messageIDs {
		ids[i] = parkedID(scope, key, id)
	}
	return s.withKey(ctx, "unpark", scope, key, func(q sqldb.Session, k keyRow) error {
		queued, err := queuedSizes(ctx, q, ids)
		if err != nil {
			return err
		}
		var bytes int64
		for _, size := range queued {
			bytes += size
		}
		deleted, err := q.Delete(ctx, "{_}parked", "id IN ([?])", idArgs(ids)...)
		if err != nil {
			return err
		}
		if deleted < int64(len(queued)) {
			// Counting a locked row as gone would take the key out of the index too soon.
			return sqldb.ErrConflict
		}
		if left := k.messages - int64(len(queued)); left > 0 {
			_, err = q.Exec(ctx, "UPDATE {_}keys SET messages = ?, bytes = bytes - ? WHERE id = ?", left, bytes, k.id[:])
		} else {
			err = emptyKey(ctx, q, k)
		}
		if err != nil {
			return err
		}
		return addUsage(ctx, q, scope, k, -bytes)
	})
}

// queuedSizes returns the size of each of the messages that is parked.
func queuedSizes(ctx context.Context, q sqldb.Session, ids []sqldb.ID) (map[sqldb.ID]int64, error) {
	sizes := map[sqldb.ID]int64{}
	return sizes, q.Query(ctx, func(rows *sql.Rows) error {
		var id sqldb.ID
		var size int64
		err := rows.Scan(&id, &size)
		sizes[id] = size
		return err
	}, "SELECT id, size FROM {_}parked WHERE id IN ([?])", idArgs(ids)...)
}

// emptyKey takes a key without parked messages out of the index.
func emptyKey(ctx context.Context, q sqldb.Session, k keyRow) error {
	statement := "DELETE FROM {_}keys WHERE id = ?"
	if k.counter != 0 {
		statement = "UPDATE {_}keys SET parked = 0, messages = 0, bytes = 0, since = NULL, name = NULL, note = NULL WHERE id = ?"
	}
	_, err := q.Exec(ctx, statement, k.id[:])
	return err
}

func groupID(s ledger.Scope) int64 { return sqldb.IDOf(s.Group).Short() }

func addUsage(ctx context.Context, q sqldb.Session, scope ledger.Scope, k keyRow, bytes int64) error {
	if bytes == 0 {
		return nil
	}
	id := sqldb.IDOf(scope.Group, scope.Topic, strconv.Itoa(int(k.id[0]%usageRows)))
	_, err := q.Exec(ctx, "INSERT INTO {_}usage (id, scope, grp, bytes) VALUES (?, ?, ?, ?) "+
		"{or update} bytes = {_}usage.bytes + excluded.bytes", id[:], scopeID(scope), groupID(scope), bytes)
	return err
}

// Annotate implements [ledger.Parking].
func (s *Store) Annotate(ctx context.Context, scope ledger.Scope, key string, note []byte) error {
	id := keyID(scope, key)
	return failure("annotate", s.writes.Do(ctx, func(q sqldb.Session) error {
		_, err := q.Exec(ctx, "UPDATE {_}keys SET note = ? WHERE id = ? AND parked = 1", note, id[:])
		return err
	}))
}

// Peek implements [ledger.Parking].
func (s *Store) Peek(ctx context.Context, scope ledger.Scope, key string, n, bytes int) ([]ledger.Parked, error) {
	id := keyID(scope, key)
	var head []ledger.Parked
	read := func(q sqldb.Session, n int, contents string) error {
		var counter int64
		var sizes []int
		head = nil
		err := q.Query(ctx, func(rows *sql.Rows) error {
			var place sqldb.ID
			var messageID, data []byte
			var size int
			err := rows.Scan(&counter, &place, &size, &messageID, &data)
			head, sizes = append(head, ledger.Parked{ID: string(messageID), Seq: seqOf(place), Data: data}), append(sizes, size)
			return err
		}, "SELECT (SELECT counter FROM {_}keys WHERE id = ?), place, size, "+contents+
			" FROM {_}parked WHERE scope = ? AND key_id = ? ORDER BY place {limit}", id[:], scopeID(scope), id[:], max(n, 0))
		head = head[:rules.Head(len(head), bytes, uint64(counter), func(i int) (uint64, int) { return head[i].Seq, sizes[i] })]
		return err
	}
	err := s.reads.Do(ctx, func(q sqldb.Session) error {
		// Sizes first, so as not to fetch more data than was asked for.
		if err := read(q, n, "NULL, NULL"); err != nil || len(head) == 0 {
			return err
		}
		return read(q, len(head), "message_id, data")
	})
	if err != nil {
		return nil, failure("peek", err)
	}
	return head, nil
}

// Keys implements [ledger.Parking].
func (s *Store) Keys(ctx context.Context, scope ledger.Scope, cursor string, n int) (keys []ledger.Key, next string, err error) {
	var from sqldb.ID
	decoded, err := hex.DecodeString(cursor)
	if err != nil {
		return nil, "", fmt.Errorf("sqlstore: the cursor is not from Keys: %w", err)
	}
	copy(from[:], decoded)
	n = min(max(n, 1), 1<<30)
	err = s.reads.Do(ctx, func(q sqldb.Session) error {
		keys, next = nil, ""
		return q.Query(ctx, func(rows *sql.Rows) error {
			var k ledger.Key
			var id, first sqldb.ID
			var name []byte
			var since, counter int64
			err := rows.Scan(&id, &name, &k.Partition, &k.Messages, &k.Bytes, &since, &counter, &k.Note, &first)
			k.Key, k.Since, k.Counter, k.First = string(name), time.UnixMilli(since), uint64(counter), seqOf(first)
			if len(keys) < n {
				keys = append(keys, k)
			} else {
				next = hex.EncodeToString(id[:])
			}
			return err
		}, "SELECT id, name, part, messages, bytes, since, counter, note, "+
			"COALESCE((SELECT place FROM {_}parked p WHERE p.scope = k.scope AND p.key_id = k.id ORDER BY place LIMIT 1), ?) "+
			"FROM {_}keys k WHERE scope = ? AND parked = 1 AND id >= ? ORDER BY id {limit}",
			placeOf(0, 0), scopeID(scope), from[:], n+1)
	})
	return keys, next, failure("list keys", err)
}

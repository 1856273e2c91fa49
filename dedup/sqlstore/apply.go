package sqlstore

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"slices"

	"github.com/orderedmq/orderedmq/internal/sqldb"
	"github.com/orderedmq/orderedmq/ordered/ledger"
)

type effectFunc = func(ctx context.Context, tx Tx, fresh []int) error

// Apply implements [dedup.Store]. It calls effect again after a deadlock or a
// failure to serialize. No effect is ever Partial here.
func (s *Store) Apply(ctx context.Context, scope ledger.Scope, refs []ledger.Ref,
	effect func(ctx context.Context, tx Tx, fresh []int) error,
) ([]ledger.Outcome, error) {
	if len(refs) == 0 {
		return nil, nil
	}
	j := newJob(scope, refs)
	err := errAlone
	if s.groups != nil {
		err = s.groups.apply(ctx, j, effect)
	}
	if err == errAlone { //nolint:errorlint // It is never wrapped.
		err = s.applyAlone(ctx, j, effect)
	}
	if err != nil {
		return nil, err
	}
	return j.outcomes(), nil
}

func (s *Store) applyAlone(ctx context.Context, j *job, effect effectFunc) error {
	var called bool
	err := sqldb.Retry(func() error {
		called = false
		return s.settle(ctx, []*job{j}, false, func(tx *transaction, _ int) error {
			called = true
			return effect(ctx, tx, slices.Clone(j.plan.Fresh))
		})
	})
	return blame(ctx, err, called)
}

// blame decides whether the failure of a transaction counts against its message.
// Called says whether it got as far as the effect.
func blame(ctx context.Context, err error, called bool) error {
	// Drivers close the connection to interrupt a statement, which must not make
	// a handler that is too slow look like an outage.
	overran := ctx.Err() != nil || errors.Is(err, context.DeadlineExceeded) || errors.Is(err, context.Canceled)
	if err == nil || called && (overran || !sqldb.IsUnavailable(err)) {
		return err
	}
	return failure("apply", err)
}

// settle is one transaction: it claims the jobs, calls effect with the index of
// each that has fresh messages, and commits if all succeed.
func (s *Store) settle(ctx context.Context, jobs []*job, pipelined bool, effect func(tx *transaction, i int) error) error {
	return s.effects.WithConn(ctx, func(c *sql.Conn) error {
		raw, err := c.BeginTx(ctx, &sql.TxOptions{Isolation: s.config.Isolation})
		if err != nil {
			return err
		}
		defer raw.Rollback() //nolint:errcheck // WithConn checks the connection.
		if err := s.claim(ctx, s.db.On(raw), jobs); err != nil {
			return err
		}
		if !slices.ContainsFunc(jobs, func(j *job) bool { return len(j.plan.Fresh) > 0 }) {
			return nil
		}

		var q *queue
		if pipelined {
			q = &queue{send: func(all []Statement) ([]int64, error) { return s.config.Pipeline.run(ctx, c, all) }}
		}
		tx, err := s.lend(ctx, raw, q)
		if err != nil {
			return err
		}
		defer tx.reclaim()
		for i, j := range jobs {
			if len(j.plan.Fresh) == 0 {
				continue
			}
			if err := tx.after(effect(tx, i)); err != nil {
				return err
			}
		}
		if err := tx.commit(ctx); err != nil {
			return cmp.Or(ctx.Err(), err)
		}
		return nil
	})
}

// Bury implements [ledger.Markers].
func (s *Store) Bury(ctx context.Context, scope ledger.Scope, r ledger.Ref, note string, _ bool) (ledger.Outcome, error) {
	j := newJob(scope, []ledger.Ref{r})
	if note != "" {
		j.note = []byte(note)
	}
	err := s.writes.Transact(ctx, func(q sqldb.Session) error { return s.claim(ctx, q, []*job{j}) })
	if err != nil {
		return ledger.Outcome{}, failure("bury", err)
	}
	outcome := j.outcomes()[0]
	if outcome.State == ledger.Applied && note != "" {
		outcome.State, outcome.Note = ledger.Dead, note
	}
	return outcome, nil
}

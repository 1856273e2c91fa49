// Package pgxpipeline lets package sqlstore send many statements to PostgreSQL in
// one round trip, for which database/sql has no method.
//
//	sqlstore.Config{GroupCommit: true, Pipeline: pgxpipeline.Send}
package pgxpipeline

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"

	"github.com/orderedmq/orderedmq/dedup/sqlstore"
)

// Send is a [sqlstore.Pipeline] for a database opened with pgx's package stdlib.
func Send(ctx context.Context, driverConn any, statements []sqlstore.Statement) ([]int64, error) {
	conn, ok := driverConn.(interface{ Conn() *pgx.Conn })
	if !ok {
		return nil, fmt.Errorf("pgxpipeline: the connection is a %T, not pgx's own", driverConn)
	}
	var batch pgx.Batch
	for _, s := range statements {
		batch.Queue(s.Query, s.Args...)
	}
	results := conn.Conn().SendBatch(ctx, &batch)
	defer results.Close()
	affected := make([]int64, len(statements))
	for i := range affected {
		tag, err := results.Exec()
		if err != nil {
			return nil, err
		}
		affected[i] = tag.RowsAffected()
	}
	return affected, results.Close()
}

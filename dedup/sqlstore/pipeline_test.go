package sqlstore_test

import (
	"context"
	"errors"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/orderedmq/orderedmq/dedup/sqlstore"
	"github.com/orderedmq/orderedmq/internal/sqldb"
	"github.com/orderedmq/orderedmq/internal/sqltest"
	"github.com/orderedmq/orderedmq/ordered"
)

func TestPipelineSendsAGroupAtOnce(t *testing.T) {
	t.Parallel()
	var sizes []int
	config := pipelined
	config.Pipeline = func(ctx context.Context, conn any, statements []sqlstore.Statement) ([]int64, error) {
		sizes = append(sizes, len(statements))
		return pipelined.Pipeline(ctx, conn, statements)
	}
	f := open(t, sqltest.URL(t, sqldb.Postgres), config)
	sqlstore.UseOneLane(f.SQL)
	f.inOneGroup(20, func(i int) {
		_, err := f.apply("k"+strconv.Itoa(i), "1", nil)
		assert.NoError(t, err)
	})
	assert.Contains(t, sizes, 20)
}

func TestPipelineKeepsAHandlersOrderAndValues(t *testing.T) {
	t.Parallel()
	f := open(t, sqltest.URL(t, sqldb.Postgres), pipelined)
	const insert = "INSERT INTO effects (log, line) VALUES ('k', $1)"
	long := strings.Repeat("x", 20_000)
	_, err := f.apply("k", "1", func(ctx context.Context, tx sqlstore.Tx) error {
		exec := func(arg any) {
			_, err := tx.ExecContext(ctx, insert, arg)
			assert.NoError(t, err)
		}
		buffer, text := []byte("bytes"), "pointer"
		exec(buffer)
		exec(&text)
		copy(buffer, "wrong")
		text = "wrong"
		exec(buffer[:1])
		buffer[0] = '?'
		exec(long)
		exec(long)

		result, err := tx.ExecContext(ctx, "UPDATE effects SET line = 'long' WHERE line = $1", long)
		require.NoError(t, err)
		affected, err := result.RowsAffected()
		require.NoError(t, err)
		assert.EqualValues(t, 2, affected)

		exec("seen")
		var n int
		require.NoError(t, tx.QueryRowContext(ctx, "SELECT count(*) FROM effects").Scan(&n))
		assert.Equal(t, 7, n)

		stmt, err := tx.PrepareContext(ctx, insert)
		require.NoError(t, err)
		exec("before")
		_, err = stmt.ExecContext(ctx, "prepared")
		return err
	})
	require.NoError(t, err)
	assert.Equal(t, []string{"1", "bytes", "pointer", "w", "long", "long", "seen", "before", "prepared"}, f.lines("k"))
}

func TestEachHandlerSeesItsOwnStatementsError(t *testing.T) {
	eachWithOneLane(t, func(t *testing.T, f fixture) {
		f.exec("CREATE TABLE seats (n INTEGER CHECK (n <> 1))")
		errTaken := errors.New("the seat is taken")
		for _, misled := range []error{nil, ordered.Discard(assert.AnError)} {
			f.inOneGroup(4, func(i int) {
				_, err := f.apply(strconv.Itoa(i), strconv.FormatBool(misled == nil), func(ctx context.Context, tx sqlstore.Tx) error {
					if _, err := tx.ExecContext(ctx, "INSERT INTO seats VALUES ($1)", i); err != nil {
						return errTaken
					}
					if i == 1 {
						return misled
					}
					return nil
				})
				assert.Equal(t, map[int]error{1: errTaken}[i], err)
			})
		}
		assert.Equal(t, 6, f.count("seats"))
	}, sqldb.Postgres)
}

package sqlstore_test

import (
	"context"
	"database/sql"
	"fmt"
	"log"
	"strings"

	_ "modernc.org/sqlite"

	"github.com/orderedmq/orderedmq/dedup"
	"github.com/orderedmq/orderedmq/dedup/sqlstore"
	"github.com/orderedmq/orderedmq/ordered"
)

func Example() {
	ctx := context.Background()
	db, err := sql.Open("sqlite", ":memory:") // or "pgx" or "mysql"
	if err != nil {
		log.Fatal(err)
	}
	db.SetMaxOpenConns(1) // only because the database is in memory
	if _, err := db.ExecContext(ctx, "CREATE TABLE sales (account TEXT, item TEXT)"); err != nil {
		log.Fatal(err)
	}

	store, err := sqlstore.New(ctx, db, sqlstore.Config{})
	if err != nil {
		log.Fatal(err)
	}
	handler := dedup.Once(store, func(ctx context.Context, tx sqlstore.Tx, d *ordered.Delivery) error {
		_, err := tx.ExecContext(ctx, "INSERT INTO sales VALUES (?, ?)", d.Key, string(d.Body))
		return err
	})

	// A program passes the handler to Consume. Here one message arrives three times.
	for range 3 {
		d := &ordered.Delivery{Message: ordered.Message{Key: "account-7", ID: "sale-1", Body: []byte("lamp")}}
		if err := handler.Handle(ctx, d); err != nil {
			log.Fatal(err)
		}
	}
	var sales int
	err = db.QueryRowContext(ctx, "SELECT count(*) FROM sales").Scan(&sales)
	fmt.Println(sales, err, db.Close())
	// Output: 1 <nil> <nil>
}

func ExampleDDL() {
	script, err := sqlstore.DDL("postgres", sqlstore.Config{TablePrefix: "billing_"})
	if err != nil {
		log.Fatal(err)
	}
	for line := range strings.Lines(script) {
		if table, ok := strings.CutPrefix(line, "CREATE TABLE IF NOT EXISTS "); ok {
			fmt.Println(strings.Fields(table)[0])
		}
	}
	// Output:
	// billing_schema
	// billing_parked
	// billing_keys
	// billing_usage
	// billing_markers
	// billing_leases
}

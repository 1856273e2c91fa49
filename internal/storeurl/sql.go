package storeurl

import (
	"database/sql"
	"errors"
	"fmt"
	"net/url"
	"slices"
	"strings"

	"github.com/go-sql-driver/mysql"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/stdlib"
	_ "modernc.org/sqlite" // registers "sqlite"

	"github.com/orderedmq/orderedmq/backend"
)

func (l *location) postgres() (*sql.DB, error) {
	// Unlike net/url, pgx ends a password at its first "@", and would quote the rest
	// as a host. Nor does it read "+" as a space, so parameters go as they came.
	base := strings.Replace(l.base, "@", "%40", strings.Count(l.base, "@")-1)
	params := slices.DeleteFunc(strings.Split(l.rawQuery, "&"), func(p string) bool { return p == "" || strings.HasPrefix(p, "prefix=") })
	config, err := pgx.ParseConfig(base + "?" + strings.Join(params, "&"))
	if quoting, ok := errors.AsType[*pgconn.ParseConfigError](err); ok {
		// It hides the password only as best it can.
		err, quoting.ConnString = quoting, "postgres://..."
	}
	if err != nil {
		return nil, fmt.Errorf("%w: %w", backend.ErrConfig, err)
	}
	if l.Dialer != nil {
		config.DialFunc = l.Dialer
	}
	return stdlib.OpenDB(*config), nil
}

func (l *location) mysql() (*sql.DB, error) {
	addresses, err := l.Addresses("3306")
	if err != nil {
		return nil, err
	}
	if len(addresses) > 1 || l.Path == "" {
		return nil, fmt.Errorf("%w: MySQL takes one host and a database, as in mysql://user:password@host/database", backend.ErrConfig)
	}
	query := l.driverQuery()
	if !query.Has("interpolateParams") {
		query.Set("interpolateParams", "true") // one round trip for a statement, not two
	}
	config, err := mysql.ParseDSN("/?" + query.Encode())
	if err != nil {
		return nil, fmt.Errorf("%w: %w", backend.ErrConfig, err)
	}
	config.Addr, config.User, config.Passwd, config.DBName = addresses[0], l.Username, l.Password, l.Path
	config.TLS, config.DialFunc = l.TLS, l.Dialer
	config.Logger = new(mysql.NopLogger) // It would repeat errors on stderr.
	connector, err := mysql.NewConnector(config)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", backend.ErrConfig, err)
	}
	return sql.OpenDB(connector), nil
}

func (l *location) sqlite() (*sql.DB, error) {
	if l.Path == "" {
		return nil, fmt.Errorf("%w: SQLite takes a file, as in sqlite:orders.db", backend.ErrConfig)
	}
	query := l.query
	// A transaction that reads before it writes fails at once unless it is immediate.
	for name, value := range map[string]string{"_busy_timeout": "10000", "_journal_mode": "WAL", "_txlock": "immediate"} {
		if !query.Has(name) {
			query.Set(name, value)
		}
	}
	db, err := sql.Open("sqlite", "file:"+url.PathEscape(l.Path)+"?"+query.Encode())
	if err == nil && l.Path == ":memory:" {
		db.SetMaxOpenConns(1)
	}
	return db, err
}

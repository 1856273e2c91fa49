package sqldb

import (
	"context"
	"fmt"
	"strings"
	"time"
)

// Schema is a set of tables whose version is recorded in the database.
type Schema struct {
	Name    string
	Version int
	Tables  []Table
}

// Table is the definition of a table. Its fields may use macros.
type Table struct {
	Name    string
	Columns []string
	// Indexes has the columns of each secondary index.
	Indexes []string
	// Compact says that rows are small and found by their primary key.
	Compact bool
}

var versions = Table{Name: "{_}schema", Columns: []string{"name VARCHAR(32) PRIMARY KEY", "version INTEGER NOT NULL"}}

// statements returns what creates the schema. Each is safe to repeat, since
// MySQL cannot put them in a transaction, and the last records the version.
func (s Schema) statements(dialect Dialect) []string {
	var all []string
	for _, t := range append([]Table{versions}, s.Tables...) {
		columns, suffix := strings.Join(t.Columns, ",\n  "), ""
		if t.Compact {
			suffix = "{compact}"
		}
		if dialect == MySQL {
			suffix = " ENGINE = InnoDB"
		}
		var indexes []string
		for i, index := range t.Indexes {
			if name := fmt.Sprintf("%s_index%d", t.Name, i+1); dialect == MySQL {
				columns += fmt.Sprintf(",\n  INDEX %s (%s)", name, index)
			} else {
				indexes = append(indexes, fmt.Sprintf("CREATE INDEX IF NOT EXISTS %s ON %s (%s)", name, t.Name, index))
			}
		}
		all = append(all, fmt.Sprintf("CREATE TABLE IF NOT EXISTS %s (\n  %s\n)%s", t.Name, columns, suffix))
		all = append(all, indexes...)
	}
	return append(all, fmt.Sprintf("{insert} INTO {_}schema (name, version) VALUES ('%s', %d) {or skip}", s.Name, s.Version))
}

// DDL returns the script that creates the schema.
func (s Schema) DDL(dialect Dialect, prefix string) (string, error) {
	m, err := macros(dialect, prefix, 0)
	if err != nil {
		return "", err
	}
	var script strings.Builder
	for _, statement := range s.statements(dialect) {
		script.WriteString(strings.TrimSpace(m.Replace(statement)) + ";\n")
	}
	return script.String(), nil
}

// Ensure checks that the database has the schema, in this version. If it has
// none and create is set, Ensure creates it. Processes may do so at once.
func (p *Pool) Ensure(ctx context.Context, schema Schema, create bool) (err error) {
	version := 0
	// PostgreSQL fails the loser of two CREATE ... IF NOT EXISTS. Whoever fails
	// has been overtaken, so a few tries get to the end.
	for try := range 8 {
		err = p.Do(ctx, func(s Session) error {
			read := func() error {
				return s.Query(ctx, Into(&version), "SELECT version FROM {_}schema WHERE name = ?", schema.Name)
			}
			if err := read(); version != 0 || !create || err != nil && !isMissingTable(err) {
				return err
			}
			for _, statement := range schema.statements(p.db.Dialect) {
				if _, err := s.Exec(ctx, statement); err != nil {
					return err
				}
			}
			return read()
		})
		if err == nil || !create || ctx.Err() != nil {
			break
		}
		time.Sleep(time.Duration(try) * 5 * time.Millisecond)
	}
	switch {
	case err != nil && !isMissingTable(err):
		return fmt.Errorf("set up the tables: %w", err)
	case version == 0:
		return fmt.Errorf("the tables do not exist: run the script from %s.DDL, or unset ExistingTables", schema.Name)
	case version != schema.Version:
		return fmt.Errorf("the tables have format %d, and this release uses format %d", version, schema.Version)
	}
	return nil
}

func isMissingTable(err error) bool {
	c := code(err)
	return c == "42P01" || c == "1146" || strings.Contains(err.Error(), "no such table")
}

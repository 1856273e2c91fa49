package sqldb

import (
	"errors"
	"regexp"
	"slices"
	"strings"
)

var (
	// ErrNoConnection means that a connection could not be had, or was lost.
	ErrNoConnection = errors.New("no connection to the database")
	// ErrConflict means that a transaction lost a race, and may be run again.
	ErrConflict = errors.New("the transaction lost a race with another")
)

// MySQL's driver has no method for an error's number, only this text.
var mysqlError = regexp.MustCompile(`\bError (\d{4}) \(\w{5}\): `)

// code returns PostgreSQL's SQLSTATE or MySQL's number for err, if it has one.
func code(err error) string {
	var postgres interface{ SQLState() string }
	if errors.As(err, &postgres) {
		return postgres.SQLState()
	}
	if match := mysqlError.FindStringSubmatch(err.Error()); match != nil {
		return match[1]
	}
	return ""
}

// IsDuplicate reports whether err is MySQL's error for a key that exists.
func IsDuplicate(err error) bool { return err != nil && code(err) == "1062" }

// IsConflict reports whether err is a deadlock or a failure to serialize.
func IsConflict(err error) bool {
	return err != nil && (errors.Is(err, ErrConflict) || slices.Contains([]string{"40001", "40P01", "1213"}, code(err)))
}

// IsUnavailable reports whether err is about the database's condition, and not
// about the statement.
func IsUnavailable(err error) bool {
	if errors.Is(err, ErrNoConnection) || IsConflict(err) {
		return true
	}
	switch code(err) {
	case "25006", "25P03", "53100", "53300", "57P01", "57P02", "57P03", "58030", // read-only, idle, full, stopping, I/O
		"1021", "1053", "1114", "1205", "1290", "1836", "4031": // full, stopping, lock wait, read-only, idle
		return true
	}
	// SQLite's own words, which every driver passes on.
	text := err.Error()
	return strings.Contains(text, "database is locked") || strings.Contains(text, "database or disk is full") ||
		strings.Contains(text, "disk I/O error")
}

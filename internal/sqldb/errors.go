package sqldb

import (
	"errors"
	"reflect"
	"regexp"
	"slices"
)

var (
	// ErrNoConnection means that a connection could not be had, or was lost.
	ErrNoConnection = errors.New("no connection to the database")
	// ErrConflict means that a transaction lost a race, and may be run again.
	ErrConflict = errors.New("the transaction lost a race with another")
)

// The drivers of MySQL and SQLite share no method for an error's number, so that
// is known only from the start of its text.
var (
	driverType   = regexp.MustCompile(`^\*?(mysql|sqlite3?)\.`)
	mysqlNumber  = regexp.MustCompile(`^Error (\d{4})\b`)
	sqliteOutage = regexp.MustCompile(`^(sqlite3: )?(database is locked|database or disk is full|disk I/O error)`)
)

// driverText returns the text of the error from such a driver that err wraps, if
// any. The whole text will not do, since a handler's error may quote its message.
func driverText(err error) string {
	if err != nil && driverType.MatchString(reflect.TypeOf(err).String()) {
		return err.Error()
	}
	switch wrapper := err.(type) { //nolint:errorlint // This is the unwrapping.
	case interface{ Unwrap() error }:
		return driverText(wrapper.Unwrap())
	case interface{ Unwrap() []error }:
		for _, cause := range wrapper.Unwrap() {
			if text := driverText(cause); text != "" {
				return text
			}
		}
	}
	return ""
}

// code returns PostgreSQL's SQLSTATE or MySQL's number for err, if it has one.
func code(err error) string {
	var postgres interface{ SQLState() string }
	if errors.As(err, &postgres) {
		return postgres.SQLState()
	}
	if match := mysqlNumber.FindStringSubmatch(driverText(err)); match != nil {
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
	return sqliteOutage.MatchString(driverText(err))
}

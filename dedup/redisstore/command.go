package redisstore

import (
	"encoding"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"
)

// command is what the server says about one of its commands.
type command struct {
	*redis.CommandInfo
	reads, writes bool
	// fixedKeys says that the keys are where CommandInfo says. Otherwise they
	// depend on the arguments, and only the server can find them.
	fixedKeys bool
	// shareable says that it can join other handlers' commands in a pipeline,
	// without holding them up or spanning slots.
	shareable bool
}

// commandTable has each command under its name in lower and in upper case.
func commandTable(infos map[string]*redis.CommandInfo) map[string]command {
	table := map[string]command{}
	for name, info := range infos {
		if info == nil {
			continue
		}
		has := func(flag string) bool { return slices.Contains(info.Flags, flag) }
		name = strings.ToLower(name)
		// The names are of commands without flags, such as those with subcommands.
		c := command{
			CommandInfo: info,
			reads:       has("readonly") || slices.Contains([]string{"time", "xinfo", "object"}, name),
			writes:      !has("noscript") && (has("write") || slices.Contains([]string{"publish", "spublish", "xgroup"}, name)),
			fixedKeys:   !has("movablekeys") && name != "xgroup",
		}
		c.shareable = c.fixedKeys && !has("blocking") && info.FirstKeyPos == 1 && info.LastKeyPos == 1
		table[name], table[strings.ToUpper(name)] = c, c
	}
	return table
}

// lookUp finds the command of words, and checks their number.
func (s *Store) lookUp(words []any) (command, error) {
	if len(words) == 0 {
		return command{}, errors.New("there is no command")
	}
	name, _ := words[0].(string)
	c, ok := s.commands[name]
	if !ok {
		c, ok = s.commands[strings.ToLower(name)]
	}
	if !ok {
		return c, fmt.Errorf("the server has no command %.40q; pass the name and each argument separately", fmt.Sprint(words[0]))
	}
	if arity := int(c.Arity); len(words) < -arity || (arity > 0 && len(words) != arity) {
		return c, fmt.Errorf("wrong number of arguments for %s", c.Name)
	}
	return c, nil
}

// appendKeys appends the keys among words, if the command has fixedKeys.
func (c command) appendKeys(keys []string, words []any) []string {
	last := int(c.LastKeyPos)
	if last < 0 {
		last += len(words)
	}
	for i := int(c.FirstKeyPos); i > 0 && i <= min(last, len(words)-1); i += max(int(c.StepCount), 1) {
		key, ok := words[i].(string)
		if !ok {
			key = fmt.Sprint(words[i])
		}
		keys = append(keys, key)
	}
	return keys
}

// word returns an argument in a form that go-redis is sure to encode, and that
// does not change when the caller reuses a buffer.
func word(arg any) (any, error) {
	switch v := arg.(type) {
	case nil, string, bool, int, int8, int16, int32, int64, uint, uint8, uint16, uint32, uint64, float32, float64, time.Time:
		return arg, nil
	case []byte:
		return string(v), nil
	case time.Duration:
		return nil, errors.New("a time.Duration would be sent as nanoseconds; pass a number of seconds or milliseconds")
	case encoding.BinaryMarshaler:
		data, err := v.MarshalBinary()
		return string(data), err
	default:
		return nil, fmt.Errorf("cannot send a %T; pass a string, []byte, number or encoding.BinaryMarshaler", arg)
	}
}

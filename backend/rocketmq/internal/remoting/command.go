// Package remoting speaks RocketMQ's request protocol on one connection.
//
// rocketmq-client-go has its own implementation, but keeps it internal, and
// that one neither verifies certificates nor reports a lost connection.
package remoting

import (
	"crypto/hmac"
	"crypto/sha1" //nolint:gosec // The protocol prescribes HMAC-SHA1.
	"encoding/base64"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strconv"
)

// MaxFrame is the size above which a broker drops the connection. Larger
// replies are refused here too.
const MaxFrame = 16 << 20

const (
	jsonHeader   = 0
	binaryHeader = 1
	replyFlag    = 1
	languageGo   = 9
	version      = 317 // what rocketmq-client-go announces
	maxHeader    = 1 << 20
)

var errMalformed = errors.New("the peer does not speak RocketMQ's remoting protocol; check the port and the tls parameter")

// Fields are the named arguments or results of a command.
type Fields map[string]string

// Command is a request or a reply.
type Command struct {
	Code   Code
	Remark string
	Fields Fields
	Body   []byte

	id    int32
	flags int
}

// Int returns a numeric field.
func (c *Command) Int(name string) (int64, error) {
	n, err := strconv.ParseInt(c.Fields[name], 10, 64)
	if err != nil {
		return 0, fmt.Errorf("field %s of the reply: %w", name, err)
	}
	return n, nil
}

// Keys are access keys. The zero value signs nothing.
type Keys struct{ Access, Secret string }

// sign returns the fields of c with the access key and the signature.
func (k Keys) sign(c *Command) Fields {
	if k.Access == "" {
		return c.Fields
	}
	fields := Fields{"AccessKey": k.Access}
	maps.Copy(fields, c.Fields)
	mac := hmac.New(sha1.New, []byte(k.Secret))
	for _, name := range slices.Sorted(maps.Keys(fields)) {
		mac.Write([]byte(fields[name]))
	}
	mac.Write(c.Body)
	fields["Signature"] = base64.StdEncoding.EncodeToString(mac.Sum(nil))
	return fields
}

// head returns the part of c's frame that precedes the body. It uses the
// binary header, which costs a broker less than JSON.
func (c *Command) head() []byte {
	be := binary.BigEndian
	b := make([]byte, 8, 384)
	b = append(be.AppendUint16(b, uint16(c.Code)), languageGo)
	b = be.AppendUint16(b, version)
	b = be.AppendUint32(b, uint32(c.id))
	b = be.AppendUint32(b, uint32(c.flags))
	b = append(be.AppendUint32(b, uint32(len(c.Remark))), c.Remark...)
	b = be.AppendUint32(b, 0)
	fields := len(b)
	for name, value := range c.Fields {
		b = append(be.AppendUint16(b, uint16(len(name))), name...)
		b = append(be.AppendUint32(b, uint32(len(value))), value...)
	}
	be.PutUint32(b[fields-4:], uint32(len(b)-fields))
	be.PutUint32(b, uint32(len(b)-4+len(c.Body)))
	be.PutUint32(b[4:], binaryHeader<<24|uint32(len(b)-8))
	return b
}

// readCommand reads one frame.
func readCommand(r io.Reader) (*Command, error) {
	var prefix [8]byte
	if _, err := io.ReadFull(r, prefix[:]); err != nil {
		return nil, err
	}
	size := int64(binary.BigEndian.Uint32(prefix[:])) - 4
	kind, headerSize := prefix[4], int64(binary.BigEndian.Uint32(prefix[4:])&(1<<24-1))
	if size > MaxFrame || headerSize > min(size, maxHeader) || kind > binaryHeader {
		return nil, errMalformed
	}
	frame := make([]byte, size)
	if _, err := io.ReadFull(r, frame); err != nil {
		return nil, err
	}
	c := &Command{Body: frame[headerSize:]}
	if kind == jsonHeader { // Brokers mostly use JSON, whatever the request did.
		return c, c.parseJSON(frame[:headerSize])
	}
	return c, c.parseBinary(frame[:headerSize])
}

func (c *Command) parseJSON(header []byte) error {
	var h struct {
		Code      Code
		Opaque    int32
		Flag      int
		Remark    string
		ExtFields Fields
	}
	if json.Unmarshal(header, &h) != nil {
		return errMalformed
	}
	c.Code, c.id, c.flags, c.Remark, c.Fields = h.Code, h.Opaque, h.Flag, h.Remark, h.ExtFields
	return nil
}

func (c *Command) parseBinary(header []byte) error {
	r := Reader{Rest: header}
	c.Code = Code(r.Int16())
	r.Bytes(3) // language and version
	c.id, c.flags = int32(r.Int32()), r.Int32()
	c.Remark = string(r.Bytes(r.Int32()))
	fields := Reader{Rest: r.Bytes(r.Int32())}
	text := string(fields.Rest) // one allocation for all names and values
	take := func(n int) string {
		start := len(text) - len(fields.Rest)
		return text[start:][:len(fields.Bytes(n))]
	}
	c.Fields = Fields{}
	for len(fields.Rest) > 0 {
		name := take(fields.Int16())
		c.Fields[name] = take(fields.Int32())
	}
	if r.Short || fields.Short {
		return errMalformed
	}
	return nil
}

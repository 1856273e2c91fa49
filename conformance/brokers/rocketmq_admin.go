package brokers

import (
	"context"
	"crypto/hmac"
	"crypto/sha1" //nolint:gosec // RocketMQ's signature is HMAC-SHA1.
	"encoding/base64"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"time"
)

// The requests that setting RocketMQ up takes. Its own tool would start a
// JVM for each, and this package stays independent of the drivers that it tests.
const (
	requestUpdateConfig = 25
	requestClusterInfo  = 106
	requestCreateUser   = 3001
	requestCreateACL    = 3006
)

// awaitRegistration waits until the name servers list the brokers, which can be
// seconds after either reports success. It does not wait for nodes that are down.
func awaitRegistration(ctx context.Context, nameServers, brokers []*Node) error {
	for _, ns := range nameServers {
		for _, broker := range brokers {
			err := poll(ctx, func() (bool, error) {
				if !accepts(ctx, ns.port) || !accepts(ctx, broker.port) {
					return true, ctx.Err()
				}
				if cluster, _ := callRocketMQ(ctx, ns, admin, requestClusterInfo, settings{}, ""); strings.Contains(cluster, broker.Addr()) {
					return true, nil
				}
				// Setting the permission, here to its default, makes a broker
				// register now instead of in 10 s. A failure is tried again.
				_, _ = callRocketMQ(ctx, broker, admin, requestUpdateConfig, settings{}, "brokerPermission=6")
				return false, nil
			})
			if err != nil {
				return fmt.Errorf("%s is not registered with %s: %w", broker.name, ns.name, err)
			}
		}
	}
	return nil
}

func addLimitedRocketMQUser(ctx context.Context, n *Node) error {
	user := fmt.Sprintf(`{"username":%q,"password":%q,"userType":"Normal"}`, limited.Name, limited.Password)
	if _, err := callRocketMQ(ctx, n, admin, requestCreateUser, settings{"username": limited.Name}, user); err != nil {
		return err
	}
	subject := "User:" + limited.Name
	acl := fmt.Sprintf(`{"subject":%q,"policies":[{"policyType":"Custom","entries":[
		{"resource":"Topic:*","actions":["Pub","Sub","Get"],"decision":"Allow"},
		{"resource":"Group:*","actions":["Sub","Get"],"decision":"Allow"}]}]}`, subject)
	_, err := callRocketMQ(ctx, n, admin, requestCreateACL, settings{"subject": subject}, acl)
	return err
}

type remotingHeader struct {
	Code   int      `json:"code"`
	Remark string   `json:"remark,omitempty"`
	Fields settings `json:"extFields"`
}

// callRocketMQ sends one request, signed as the given user, and returns the
// body of the reply. A frame is its length, its header's length, the header
// and the body.
func callRocketMQ(ctx context.Context, n *Node, as User, code int, fields settings, body string) (string, error) {
	fields = fields.with(settings{"AccessKey": as.Name})
	signature := hmac.New(sha1.New, []byte(as.Password))
	signature.Write([]byte(strings.Join(fields.format("%[2]s"), "") + body))
	fields["Signature"] = base64.StdEncoding.EncodeToString(signature.Sum(nil))
	header, err := json.Marshal(remotingHeader{Code: code, Fields: fields})
	if err != nil {
		return "", err
	}
	frame := binary.BigEndian.AppendUint32(nil, uint32(4+len(header)+len(body)))
	frame = binary.BigEndian.AppendUint32(frame, uint32(len(header)))
	frame = append(append(frame, header...), body...)

	ctx, cancel := context.WithTimeout(ctx, 30*time.Second)
	defer cancel()
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", n.Addr())
	if err != nil {
		return "", err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	if _, err := conn.Write(frame); err != nil {
		return "", err
	}
	reply, replyBody, err := readRemotingFrame(conn)
	if err == nil && reply.Code != 0 {
		err = fmt.Errorf("%s refused request %d with code %d: %s", n.name, code, reply.Code, reply.Remark)
	}
	return replyBody, err
}

func readRemotingFrame(r io.Reader) (header remotingHeader, body string, err error) {
	var size struct{ Frame, Header uint32 }
	if err := binary.Read(r, binary.BigEndian, &size); err != nil {
		return header, "", err
	}
	rest, err := io.ReadAll(io.LimitReader(r, int64(size.Frame)-4))
	if err != nil {
		return header, "", err
	}
	if int64(len(rest)) < int64(size.Header) {
		return header, "", errors.New("truncated reply")
	}
	err = json.Unmarshal(rest[:size.Header], &header)
	return header, string(rest[size.Header:]), err
}

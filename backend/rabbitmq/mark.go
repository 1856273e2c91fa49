package rabbitmq

import (
	"context"
	"crypto/rand"

	amqp "github.com/rabbitmq/amqp091-go"
)

// mark is a name that one member holds at a time: an exchange that remembers
// its holder's token. It outlives a holder that dies, so its users need another
// way to tell that, and erase it.
//
// An exclusive queue would go with its connection, but not with its node: in a
// 4.2 cluster it stays locked until that node is back.
//
// The methods block until the broker answers or the link ends. A cancelled one
// could leave a mark that nobody knows of.
type mark struct {
	conn        *conn
	link        *link
	name, token string
	mine        bool // as far as is known
}

// mark returns the mark of that name. A member that rejoins gets the token of
// its last stay, and so need not wait for itself.
func (m *member) mark(name string) *mark {
	m.conn.mu.Lock()
	defer m.conn.mu.Unlock()
	token, mine := m.conn.abandoned[name]
	delete(m.conn.abandoned, name)
	if !mine {
		token = rand.Text()
	}
	return &mark{conn: m.conn, link: m.link, name: name, token: token, mine: mine}
}

// take sets the mark unless it is another's, and reports whether it is this member's.
func (k *mark) take() (bool, error) {
	err := pin(context.Background(), k.link, k.name, k.name+"."+k.token)
	if k.mine = !replied(err, amqp.PreconditionFailed, ""); !k.mine {
		return false, nil
	}
	return err == nil, err
}

// exists reports whether anybody holds the mark.
func (k *mark) exists() (bool, error) {
	err := findExchange(context.Background(), k.link, k.name)
	if missing(err) {
		return false, nil
	}
	return err == nil, err
}

// release gives the mark up, if it is still this member's.
func (k *mark) release() {
	if !k.mine {
		return
	}
	mine, err := k.take()
	if mine {
		err = erase(k.link, k.name)
	}
	k.mine = false
	if err != nil {
		k.conn.mu.Lock()
		defer k.conn.mu.Unlock()
		k.conn.abandoned[k.name] = k.token
	}
}

// erase removes a mark, whoever holds it.
func erase(l *link, name string) error {
	return l.tell(context.Background(), func(ch *amqp.Channel) error { return ch.ExchangeDelete(name, false, false) })
}

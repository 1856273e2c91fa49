package netfault

import (
	"io"
	"net"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// connect returns both ends of a connection through n.
func connect(t *testing.T, n *Network) (client, server net.Conn) {
	t.Helper()
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	client, err = n.Dial(t.Context(), "tcp", listener.Addr().String())
	require.NoError(t, err)
	server, err = listener.Accept()
	require.NoError(t, err)
	t.Cleanup(func() { _, _ = client.Close(), server.Close() })
	return client, server
}

func write(t *testing.T, c net.Conn, text string) {
	t.Helper()
	_, err := io.WriteString(c, text)
	require.NoError(t, err)
}

func assertReceived(t *testing.T, server net.Conn, want string) {
	t.Helper()
	got, err := io.ReadAll(server)
	require.NoError(t, err)
	assert.Equal(t, want, string(got))
}

func TestDropReply(t *testing.T) {
	var n Network
	client, server := connect(t, &n)
	fired := false
	n.DropReply(Containing("commit"), func() { fired = true })
	write(t, client, "begin;")
	write(t, client, "COMMIT;")
	write(t, server, "ok")
	_, err := client.Read(make([]byte, 8))
	require.ErrorIs(t, err, errInjected)
	assert.True(t, fired)
	assertReceived(t, server, "begin;COMMIT;")
}

func TestWithhold(t *testing.T) {
	var n Network
	client, server := connect(t, &n)
	n.Withhold(Containing("send"), func() {})
	write(t, client, "send 1")
	_, err := client.Read(make([]byte, 8))
	require.ErrorIs(t, err, errInjected)

	require.NoError(t, server.SetReadDeadline(time.Now().Add(10*time.Millisecond)))
	_, err = server.Read(make([]byte, 8))
	require.ErrorIs(t, err, os.ErrDeadlineExceeded, "the server has neither the request nor a closed connection")
	require.NoError(t, server.SetReadDeadline(time.Time{}))
	n.Heal()
	assertReceived(t, server, "send 1")
}

func TestSilence(t *testing.T) {
	var n Network
	client, server := connect(t, &n)
	n.Silence()
	write(t, client, "hello")
	write(t, server, "hello")
	require.NoError(t, client.SetReadDeadline(time.Now().Add(100*time.Millisecond)))
	_, err := client.Read(make([]byte, 8))
	require.ErrorIs(t, err, os.ErrDeadlineExceeded)
	n.Heal()
	got, _ := io.ReadAll(server)
	assert.Empty(t, got)
}

func TestDown(t *testing.T) {
	var n Network
	assert.False(t, n.Dialed())
	client, server := connect(t, &n)
	assert.Equal(t, 1, n.Down())
	assertReceived(t, server, "")
	_, err := n.Dial(t.Context(), "tcp", client.RemoteAddr().String())
	require.ErrorIs(t, err, errInjected)
	n.Heal()
	connect(t, &n)
}

func TestContainingMatchesTheEndOfAWord(t *testing.T) {
	assert.True(t, Containing("commit")([]byte("Q\x00COMMIT\x00")))
	assert.False(t, Containing("commit")([]byte("BEGIN ISOLATION LEVEL READ COMMITTED")))
	assert.True(t, Containing("")([]byte("anything")))
}

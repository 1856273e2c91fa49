package rocketmq_test

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"io"
	"net"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/orderedmq/orderedmq/backend"
	"github.com/orderedmq/orderedmq/conformance/brokers"
	"github.com/orderedmq/orderedmq/ordered"
)

// relay returns an address that forwards to another, and shows inspect the first
// bytes of each connection.
func relay(t *testing.T, to string, inspect func(first []byte)) string {
	front, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	var running sync.WaitGroup
	forward := func(client net.Conn) {
		defer client.Close()
		first := make([]byte, 4096)
		n, _ := client.Read(first)
		inspect(first[:n])
		server, err := net.Dial("tcp", to)
		if !assert.NoError(t, err) {
			return
		}
		defer server.Close()
		running.Go(func() { _, _ = io.Copy(client, server) })
		_, _ = io.Copy(server, io.MultiReader(bytes.NewReader(first[:n]), client))
	}
	running.Go(func() {
		for client, err := front.Accept(); err == nil; client, err = front.Accept() {
			defer client.Close() // They all end with the listener.
			running.Go(func() { forward(client) })
		}
	})
	t.Cleanup(func() {
		assert.NoError(t, front.Close())
		running.Wait()
	})
	return front.Addr().String()
}

func TestSecurity(t *testing.T) {
	t.Parallel()
	server := brokers.Private(t, brokers.RocketMQ, brokers.Options{
		Secure: true, Settings: map[string]string{"autoCreateSubscriptionGroup": "false"},
	})
	sec := server.Security()
	secure := server.URL() + "&tls_ca=" + sec.CAFile

	for name, url := range map[string]string{"keys": server.URL(), "keys and TLS": secure} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t, url, 1)
			checkFaithful(f, f.open(""), f.open(""))
		})
	}

	// The servers take plaintext too, and a Dialer would by itself keep
	// rocketmq-client-go out. But that client finds brokers only through a name
	// server, and only the driver's own handshake has the name to verify in it.
	t.Run("TLS leaves no connection to the client", func(t *testing.T) {
		nameServer := server.NameServer(0).Addr()
		front := relay(t, nameServer, func(first []byte) {
			assert.True(t, bytes.HasPrefix(first, []byte{0x16, 0x03}) && bytes.Contains(first, []byte("localhost")),
				"a connection began with %.20q", first)
		})
		f := newFixture(t, strings.Replace(secure, nameServer, front, 1)+"&tls_server_name=localhost", 1)
		require.Contains(t, f.url, front)
		client := f.open("")
		f.tally().send(f.producer(client), 3, 0)
		f.collect(client, 3)
		f.awaitDrained(client)
	})

	t.Run("refusals", func(t *testing.T) {
		f := newFixture(t, secure, 1)
		for name, cfg := range map[string]ordered.Config{
			"wrong secret":      {URL: secure, Password: "hunter2"},
			"unknown key":       {URL: server.URL(), Username: "stranger"},
			"no keys":           {URL: "rocketmq://" + server.NameServer(0).Addr()},
			"unknown authority": {URL: server.URL(), TLS: &tls.Config{RootCAs: x509.NewCertPool()}},
			"system roots":      {URL: server.URL() + "&tls=true"},
			"another name":      {URL: secure + "&tls_server_name=example.invalid"},
		} {
			_, err := f.tryOpen(cfg)
			require.ErrorIs(t, err, backend.ErrAuth, name)
			for _, credential := range []string{"hunter2", "stranger", sec.Admin.Password} {
				assert.NotContains(t, err.Error(), credential)
			}
		}
	})

	t.Run("no right to create", func(t *testing.T) {
		f := newFixture(t, secure, 2)
		limited := f.mustOpen(ordered.Config{URL: secure, Username: sec.Limited.Name, Password: sec.Limited.Password})
		_, err := limited.Declare(f.ctx, f.topic)
		require.ErrorIs(t, err, backend.ErrAuth)
		assert.ErrorContains(t, err, "lacks a right on \"Topic:"+f.topic.Name)

		y, admin := f.tally(), f.open("")
		y.send(f.producer(admin), 1, 0)
		existing := f.on(ordered.Topic{Name: f.topic.Name, Existing: true})
		err = existing.consume(limited, y.handler("a")).result()
		assert.ErrorIs(t, err, backend.ErrConfig)
		assert.ErrorContains(t, err, "updateSubGroup")

		f.collect(admin, 1) // creates the group
		y.send(existing.producer(limited), 3, 1)
		assert.Len(t, existing.collect(limited, 3), 3)
		existing.awaitDrained(limited)
	})
}

func TestClientCertificates(t *testing.T) {
	brokers.Extended(t)
	server := brokers.Private(t, brokers.RocketMQ, brokers.Options{
		Secure: true, Settings: map[string]string{"-Dtls.server.need.client.auth": "require"},
	})
	sec := server.Security()
	f := newFixture(t, server.URL()+"&tls_ca="+sec.CAFile, 1)
	_, err := f.tryOpen(ordered.Config{URL: f.url})
	assert.ErrorIs(t, err, backend.ErrAuth)
	client := f.open("&tls_cert=" + sec.CertFile + "&tls_key=" + sec.KeyFile)
	checkFaithful(f, client, client)
}

func TestListenerWithAccessKeys(t *testing.T) {
	brokers.Extended(t)
	f := newFixture(t, brokers.Private(t, brokers.RocketMQ, brokers.Options{Secure: true}).URL(), 1)
	checkFaithful(f, f.open(""), f.open(listener))
}

package brokers

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"net"
	"net/url"
	"path/filepath"
	"time"
)

// A User is a login. On RocketMQ it is an access key and its secret.
type User struct{ Name, Password string }

func (u User) userinfo() string { return url.UserPassword(u.Name, u.Password).String() }

//nolint:gosec // The passwords are public: the servers hold test data, on loopback.
var (
	admin   = User{Name: "ordmq", Password: "ordmq-admin-secret"}
	limited = User{Name: "limited", Password: "ordmq-limited-secret"}
)

// Security holds what clients need to reach a broker that was started with
// [Options.Secure]. Its URL logs in as Admin at [Node.TLSAddr]; the caller adds
// the driver's TLS and SASL parameters.
//
//   - RabbitMQ demands the client certificate on TLS, and offers PLAIN and
//     EXTERNAL. [Node.Addr] takes the same users without TLS.
//   - Kafka offers PLAIN, SCRAM-SHA-256 and SCRAM-SHA-512 at [Node.TLSAddr], and
//     demands the client certificate at [Node.MutualTLSAddr]. At [Node.Addr]
//     anybody may do anything.
//   - RocketMQ 5 checks access keys, and takes connections with and without TLS
//     on the same ports, as do its name servers.
type Security struct {
	// CAFile holds the authority that signed the server's certificate, which
	// is for 127.0.0.1 and localhost, and the client's. All files are PEM.
	CAFile string
	// CertFile and KeyFile hold a client certificate that identifies Admin.
	CertFile, KeyFile string
	// Admin may do anything. Limited may send to and consume from what
	// exists, but create nothing.
	Admin, Limited User
	// VirtualHost is the only one that the users may enter on RabbitMQ.
	VirtualHost string

	// serverFile holds the server's key and certificate, as Kafka wants them.
	serverFile, serverCertFile, serverKeyFile string
	authority, client                         tls.Certificate
}

// TLSConfig returns a new client configuration that trusts the server and
// presents the client certificate.
func (s *Security) TLSConfig() *tls.Config {
	roots := x509.NewCertPool()
	roots.AddCert(s.authority.Leaf)
	return &tls.Config{RootCAs: roots, Certificates: []tls.Certificate{s.client}, MinVersion: tls.VersionTLS12}
}

func newSecurity(dir string) (*Security, error) {
	authority, err := issue(nil, &x509.Certificate{
		Subject: pkix.Name{CommonName: "orderedmq test authority"},
		IsCA:    true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign,
	})
	if err != nil {
		return nil, err
	}
	server, err := issue(authority, &x509.Certificate{
		Subject:  pkix.Name{CommonName: "localhost"},
		DNSNames: []string{"localhost"}, IPAddresses: []net.IP{net.ParseIP(loopback)},
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
	})
	if err != nil {
		return nil, err
	}
	client, err := issue(authority, &x509.Certificate{
		Subject:  pkix.Name{CommonName: admin.Name},
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth},
	})
	if err != nil {
		return nil, err
	}
	files := map[string]string{}
	file := func(name, text string) string {
		files[name] = text
		return filepath.Join(dir, name)
	}
	s := &Security{
		CAFile:         file("ca.crt", authority.certPEM),
		CertFile:       file("client.crt", client.certPEM),
		KeyFile:        file("client.key", client.keyPEM),
		Admin:          admin,
		Limited:        limited,
		VirtualHost:    "orders",
		serverFile:     file("server.pem", server.keyPEM+server.certPEM),
		serverCertFile: file("server.crt", server.certPEM),
		serverKeyFile:  file("server.key", server.keyPEM),
		authority:      authority.Certificate,
		client:         client.Certificate,
	}
	return s, writeFiles(dir, files)
}

type certificate struct {
	tls.Certificate
	certPEM, keyPEM string
}

// issue makes a key and a certificate for it. Without a signer it signs itself.
func issue(signer *certificate, template *x509.Certificate) (*certificate, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	if signer == nil {
		signer = &certificate{Certificate: tls.Certificate{Leaf: template, PrivateKey: key}}
	}
	template.NotBefore, template.NotAfter = time.Now().Add(-time.Hour), time.Now().AddDate(1, 0, 0)
	certDER, err := x509.CreateCertificate(rand.Reader, template, signer.Leaf, key.Public(), signer.PrivateKey)
	if err != nil {
		return nil, err
	}
	keyDER, err := x509.MarshalPKCS8PrivateKey(key)
	if err != nil {
		return nil, err
	}
	certPEM := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certDER})
	keyPEM := pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: keyDER})
	pair, err := tls.X509KeyPair(certPEM, keyPEM)
	return &certificate{Certificate: pair, certPEM: string(certPEM), keyPEM: string(keyPEM)}, err
}

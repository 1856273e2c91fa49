package config_test

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/orderedmq/orderedmq/backend"
	"github.com/orderedmq/orderedmq/config"
)

func TestBrokerURLHoldsCredentialsAndTLS(t *testing.T) {
	path := filepath.Join(t.TempDir(), "ordmq.yaml")
	require.NoError(t, os.WriteFile(path, []byte(`
broker:
  url: amqp://app:old@a:1,b:2/%2F?queue=classic&tls=false&tls_insecure=true
  password: "p@ss/?#%: word"
  tls: {server_name: broker.example}
`), 0o600))
	file, err := config.LoadWithURL(path, "")
	require.NoError(t, err)
	url, err := file.BrokerURL()
	require.NoError(t, err)

	got, err := backend.ParseURL(url)
	require.NoError(t, err)
	assert.Equal(t, []string{"amqp", "app", "p@ss/?#%: word", "/", "classic"},
		[]string{got.Scheme, got.Username, got.Password, got.Path, got.Params.String("queue", "")})
	assert.Equal(t, []string{"a:1", "b:2"}, got.Hosts)
	require.NotNil(t, got.TLS)
	assert.Equal(t, "broker.example", got.TLS.ServerName)
	assert.False(t, got.TLS.InsecureSkipVerify)
}

package rocketmq

import "github.com/apache/rocketmq-client-go/v2/primitive"

// clientNameServers returns the name servers for rocketmq-client-go. It refuses
// host names unless they start with http://, which it strips before dialling.
func (c *conn) clientNameServers() primitive.NamesrvAddr {
	addresses := make(primitive.NamesrvAddr, len(c.nameServers))
	for i, address := range c.nameServers {
		addresses[i] = "http://" + address
	}
	return addresses
}

func (c *conn) clientCredentials() primitive.Credentials {
	return primitive.Credentials{AccessKey: c.target.Username, SecretKey: c.target.Password}
}

// silence replaces the client's logger, which writes every routine event to
// standard error. What matters reaches the driver as an error.
type silence struct{}

func (silence) Debug(string, map[string]any)   {}
func (silence) Info(string, map[string]any)    {}
func (silence) Warning(string, map[string]any) {}
func (silence) Error(string, map[string]any)   {}
func (silence) Fatal(string, map[string]any)   {}
func (silence) Level(string)                   {}
func (silence) OutputPath(string) error        { return nil }

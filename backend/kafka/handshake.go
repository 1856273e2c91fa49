package kafka

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/segmentio/kafka-go/protocol"
	"github.com/segmentio/kafka-go/protocol/apiversions"
	"github.com/segmentio/kafka-go/protocol/saslauthenticate"
	"github.com/segmentio/kafka-go/protocol/saslhandshake"
	"github.com/segmentio/kafka-go/sasl"
	"github.com/segmentio/kafka-go/sasl/plain"
	"github.com/segmentio/kafka-go/sasl/scram"

	"github.com/orderedmq/orderedmq/backend"
)

// The values of the sasl parameter.
const (
	saslAuto     = "auto"
	saslPlain    = "plain"
	saslScram256 = "scram-sha-256"
	saslScram512 = "scram-sha-512"
)

// negotiate settles how the pool authenticates. A broker hangs up on a client
// that skips SASL, without a word, so it is asked what it offers first.
func (p *pool) negotiate(ctx context.Context, address, wanted string) error {
	var offered []string
	l, err := p.connect(ctx, address, func(_ context.Context, l *link) error {
		if err := checkVersions(l); err != nil {
			return err
		}
		if wanted != saslAuto && p.target.Username != "" {
			offered = []string{wanted} // The broker logs a probe as a failed login.
			return nil
		}
		res, err := roundTrip[*saslhandshake.Response](l, &saslhandshake.Request{Mechanism: "SCRAM-SHA-512"})
		if err != nil {
			return err
		}
		for _, name := range res.Mechanisms {
			offered = append(offered, strings.ToLower(name))
		}
		return nil
	})
	if err != nil {
		return err
	}
	l.close()
	p.mechanism, err = chooseMechanism(p.target, wanted, offered)
	return err
}

func chooseMechanism(t backend.Target, wanted string, offered []string) (sasl.Mechanism, error) {
	switch {
	case t.Username == "" && len(offered) > 0:
		return nil, fmt.Errorf("%w: the broker requires SASL (%s); give a user name and password",
			backend.ErrAuth, strings.Join(offered, ", "))
	case t.Username == "" && (wanted != saslAuto || t.Password != ""):
		return nil, fmt.Errorf("%w: SASL needs a user name", backend.ErrConfig)
	case t.Username == "":
		return nil, nil // No mechanism means no SASL.
	case slices.Contains(offered, saslScram512):
		return scramMechanism(scram.SHA512, t)
	case slices.Contains(offered, saslScram256):
		return scramMechanism(scram.SHA256, t)
	case slices.Contains(offered, saslPlain) && (t.TLS != nil || wanted == saslPlain):
		return plain.Mechanism{Username: t.Username, Password: t.Password}, nil
	case slices.Contains(offered, saslPlain):
		return nil, fmt.Errorf("%w: the broker wants SASL PLAIN, which shows the password to the network; "+
			"use TLS, or accept that with sasl=plain", backend.ErrConfig)
	default:
		return nil, errNoMechanism(offered)
	}
}

func errNoMechanism(offered []string) error {
	if len(offered) == 0 {
		return fmt.Errorf("%w: this listener has no SASL; leave out the user name or use another port", backend.ErrConfig)
	}
	return fmt.Errorf("%w: the broker offers only the SASL mechanisms %s; check the sasl parameter",
		backend.ErrConfig, strings.Join(offered, ", "))
}

func scramMechanism(algorithm scram.Algorithm, t backend.Target) (sasl.Mechanism, error) {
	mechanism, err := scram.Mechanism(algorithm, t.Username, t.Password)
	if err != nil { // It quotes the password.
		return nil, fmt.Errorf("%w: the user name or password has characters that SCRAM forbids", backend.ErrConfig)
	}
	return mechanism, nil
}

// checkVersions also proves that the other end is a broker that answers.
func checkVersions(l *link) error {
	res, err := roundTrip[*apiversions.Response](l, &apiversions.Request{})
	if err != nil {
		return err
	}
	for _, api := range res.ApiKeys {
		key := protocol.ApiKey(api.ApiKey)
		if v, used := versions[key]; used && (v < api.MinVersion || v > api.MaxVersion) {
			return fmt.Errorf("%w: the broker lacks version %d of %v; Kafka 3.1 or later is needed", backend.ErrConfig, v, key)
		}
	}
	return brokerError(res.ErrorCode, "")
}

// authenticate readies a new connection.
func (p *pool) authenticate(ctx context.Context, l *link) error {
	if err := checkVersions(l); err != nil || p.mechanism == nil {
		return err
	}
	handshake, err := roundTrip[*saslhandshake.Response](l, &saslhandshake.Request{Mechanism: p.mechanism.Name()})
	if err != nil {
		return err
	}
	if handshake.ErrorCode != 0 {
		return errNoMechanism(handshake.Mechanisms)
	}
	conversation, answer, err := p.mechanism.Start(ctx)
	for done := false; err == nil && !done; {
		res, sendErr := roundTrip[*saslauthenticate.Response](l, &saslauthenticate.Request{AuthBytes: answer})
		if sendErr != nil {
			return sendErr
		}
		if res.ErrorCode != 0 {
			return fmt.Errorf("%s: %w", p.mechanism.Name(), brokerError(res.ErrorCode, ""))
		}
		if res.SessionLifetimeMs > 0 { // A request after that would find the connection cut.
			l.expires = l.used.Add(time.Duration(res.SessionLifetimeMs) * time.Millisecond * 8 / 10)
		}
		done, answer, err = conversation.Next(ctx, res.AuthBytes)
	}
	if err != nil {
		return fmt.Errorf("%w: %s: %w", backend.ErrAuth, p.mechanism.Name(), err)
	}
	return nil
}

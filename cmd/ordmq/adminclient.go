package main

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"math"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/orderedmq/orderedmq/ordered"
	"github.com/orderedmq/orderedmq/ordered/admin"
)

const (
	adminTimeout  = 30 * time.Second
	maxStateBytes = 256 << 20
)

// adminClient reaches one group's keys through a process's admin handler.
type adminClient struct {
	base  *url.URL
	topic string
	group string // if empty, Keys sets it to the topic's only group
}

func newAdminClient(rawURL, topic, group string) (*adminClient, error) {
	base, err := url.Parse(rawURL)
	if err != nil || base.Host == "" || base.Scheme != "http" && base.Scheme != "https" {
		return nil, usageErrorf("--admin wants the address of the admin page, such as http://localhost:8081/ordmq/")
	}
	return &adminClient{base, topic, group}, nil
}

func (c *adminClient) Keys(ctx context.Context) ([]ordered.StuckKey, error) {
	address := c.base.JoinPath("state")
	address.RawQuery = "stuck=" + decimal(math.MaxInt32)
	body, err := call(ctx, http.MethodGet, address, nil)
	if err != nil {
		return nil, err
	}
	var state admin.State
	if err := json.Unmarshal(body, &state); err != nil {
		return nil, fmt.Errorf("%s is no admin handler: %w", c.base.Redacted(), err)
	}
	var (
		keys           []ordered.StuckKey
		groups, others []string
	)
	for _, consumer := range state.Consumers {
		if consumer.Topic != c.topic || c.group != "" && consumer.Group != c.group {
			others = append(others, consumer.Topic+" / "+consumer.Group)
			continue
		}
		groups = append(groups, consumer.Group)
		for _, k := range consumer.Stuck {
			keys = append(keys, k.Exact())
		}
	}
	slices.Sort(groups)
	switch groups = slices.Compact(groups); {
	case len(groups) == 0:
		return nil, fmt.Errorf("that process has no consumer of this topic and group, only %q", others)
	case len(groups) > 1:
		return nil, usageErrorf("give --group; that process has %q", groups)
	}
	c.group = groups[0]
	slices.SortStableFunc(keys, func(a, b ordered.StuckKey) int { return a.Since.Compare(b.Since) })
	return keys, nil
}

func (c *adminClient) Retry(ctx context.Context, key string) error {
	return c.act(ctx, "retry", key, "")
}

func (c *adminClient) Skip(ctx context.Context, key, id string) error {
	return c.act(ctx, "skip", key, id)
}

func (c *adminClient) act(ctx context.Context, verb, key, id string) error {
	action := admin.Action{Topic: c.topic, Group: c.group}
	action.Key, action.KeyBase64 = textOrBytes(key)
	action.ID, action.IDBase64 = textOrBytes(id)
	body, err := json.Marshal(action)
	if err == nil {
		_, err = call(ctx, http.MethodPost, c.base.JoinPath(verb), body)
	}
	return err
}

func call(ctx context.Context, method string, address *url.URL, body []byte) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, adminTimeout)
	defer cancel()
	req, err := http.NewRequestWithContext(ctx, method, address.String(), bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	req.Header.Set("Content-Type", "application/json")
	// A redirect, as to a login page, would turn an action into a GET that succeeds.
	client := http.Client{CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }}
	resp, err := client.Do(req)
	if err != nil {
		return nil, err
	}
	defer resp.Body.Close()
	answer, err := io.ReadAll(io.LimitReader(resp.Body, maxStateBytes))
	if resp.StatusCode >= http.StatusMultipleChoices {
		return nil, fmt.Errorf("%s: %s: %.300s", address.Redacted(), resp.Status, strings.TrimSpace(string(answer)))
	}
	return answer, err
}

package config

import (
	"cmp"
	"errors"
	"maps"
	"net/url"
	"path/filepath"
	"reflect"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/orderedmq/orderedmq/backend"
	"github.com/orderedmq/orderedmq/ordered"
)

// document is a [File] as it is written.
type document struct {
	File
	Broker brokerSection `yaml:"broker"`
}

type brokerSection struct {
	ordered.Config
	TLS struct {
		Enabled    bool   `yaml:"enabled"`
		CA         string `yaml:"ca"`
		Cert       string `yaml:"cert"`
		Key        string `yaml:"key"`
		ServerName string `yaml:"server_name"`
		Insecure   bool   `yaml:"insecure"`
	} `yaml:"tls"`
}

func build(path string, root *yaml.Node, overridingURL string) (*File, error) {
	var doc document
	d := &decoder{file: path, lines: map[string]int{}}
	d.decode("", root, reflect.ValueOf(&doc).Elem())
	if overridingURL != "" {
		d.override(&doc.Broker, overridingURL)
	} else if len(d.errs) == 0 && doc.Broker.URL != "" {
		_, err := backend.ParseURL(doc.Broker.URL)
		d.reject("broker.url", err)
	}
	if len(d.errs) == 0 { // Otherwise these would report the same faults again.
		d.broker(&doc.File, doc.Broker)
		d.complete(&doc.File)
	}
	if len(d.errs) == 0 {
		return &doc.File, nil
	}
	slices.SortStableFunc(d.errs, func(a, b fieldError) int { return cmp.Compare(a.line, b.line) })
	errs := make([]error, min(len(d.errs), maxFaults))
	for i := range errs {
		errs[i] = d.errs[i]
	}
	return nil, errors.Join(errs...)
}

// maxFaults keeps a file that is something else altogether from filling the screen.
const maxFaults = 20

// override replaces the URL, and drops what was meant for another kind of broker.
func (d *decoder) override(b *brokerSection, rawURL string) {
	unused := "broker.url"
	if b.URL != "" && scheme(b.URL) != scheme(rawURL) {
		*b, unused = brokerSection{}, "broker."
	}
	if target, err := backend.ParseURL(rawURL); err == nil {
		b.Username, b.Password = cmp.Or(target.Username, b.Username), cmp.Or(target.Password, b.Password)
	}
	b.URL = rawURL
	d.errs = slices.DeleteFunc(d.errs, func(e fieldError) bool {
		return strings.HasPrefix(e.path, unused) && errors.Is(e.problem, errNotSet)
	})
}

func scheme(rawURL string) string {
	name, _, _ := strings.Cut(strings.TrimSpace(rawURL), ":")
	return strings.ToLower(name)
}

// broker loads the TLS settings as the URL parameters that they stand for.
func (d *decoder) broker(f *File, b brokerSection) {
	params := url.Values{"tls_server_name": {b.TLS.ServerName}, "tls_insecure": {strconv.FormatBool(b.TLS.Insecure)}}
	for name, file := range map[string]string{"tls_ca": b.TLS.CA, "tls_cert": b.TLS.Cert, "tls_key": b.TLS.Key} {
		if file != "" && !filepath.IsAbs(file) {
			file = filepath.Join(filepath.Dir(d.file), file)
		}
		params.Set(name, file)
	}
	if d.lines["broker.tls.enabled"] != 0 {
		params.Set("tls", strconv.FormatBool(b.TLS.Enabled))
	}
	target, err := backend.ParseURL("tls://?" + params.Encode())
	d.reject("broker.tls", err)
	f.Broker = b.Config
	if f.Broker.TLS = target.TLS; target.TLS != nil {
		params.Set("tls", "true")
		f.tlsParams = params
	}
}

// complete fills in the names that the file implies, and checks the result.
func (d *decoder) complete(f *File) {
	validate(d, "producer", f.Producer)
	for name, t := range f.Topics {
		t.Name = cmp.Or(t.Name, name)
		validate(d, join("topics", name), t)
		f.Topics[name] = t
	}
	for _, name := range slices.Sorted(maps.Keys(f.Consumers)) {
		c, path := f.Consumers[name], join("consumers", name)
		c.Group = cmp.Or(c.Group, name)
		f.Consumers[name] = c
		validate(d, path, c.ConsumerConfig)
		dead := c.DeadLetter
		dead.Name = cmp.Or(dead.Name, c.Topic+"-dead")
		validate(d, path+".dead_letter", dead)

		// On RabbitMQ, a producer that starts first must create the group's queues.
		t, err := f.Topic(c.Topic)
		d.reject(path+".topic", err)
		if err == nil && !t.Existing && !slices.Contains(t.Groups, c.Group) {
			t.Groups = append(t.Groups, c.Group)
			f.Topics[c.Topic] = t
		}
	}
}

// namedField matches how the errors of package ordered name a field.
var namedField = regexp.MustCompile(`\b(?:Topic|ProducerConfig|ConsumerConfig)\.(\w+) `)

// validate reports v's fault at the field that the error names.
func validate[T interface{ Validate() error }](d *decoder, path string, v T) {
	err := v.Validate()
	if err == nil {
		return
	}
	if match := namedField.FindStringSubmatch(err.Error()); match != nil {
		if field, found := reflect.TypeFor[T]().FieldByName(match[1]); found {
			_, problem, _ := strings.Cut(err.Error(), match[0])
			d.failf(join(path, yamlName(field)), "%s", problem)
			return
		}
	}
	d.reject(path, err)
}

// reject reports err, if there is one, without its general preamble.
func (d *decoder) reject(path string, err error) {
	if err != nil {
		_, problem, _ := strings.Cut(err.Error(), ordered.ErrConfig.Error()+": ")
		d.failf(path, "%s", cmp.Or(problem, err.Error()))
	}
}

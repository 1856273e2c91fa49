package report

import (
	"encoding/xml"
	"fmt"
	"io"
	"strings"

	"github.com/orderedmq/orderedmq/conformance/internal/history"
)

type junitSuites struct {
	XMLName xml.Name     `xml:"testsuites"`
	Name    string       `xml:"name,attr"`
	Suites  []junitSuite `xml:"testsuite"`
}

type junitSuite struct {
	Name     string      `xml:"name,attr"`
	Tests    int         `xml:"tests,attr"`
	Failures int         `xml:"failures,attr"`
	Errors   int         `xml:"errors,attr"`
	Skipped  int         `xml:"skipped,attr"`
	Time     string      `xml:"time,attr"`
	Cases    []junitCase `xml:"testcase"`
}

type junitCase struct {
	Name    string     `xml:"name,attr"`
	Class   string     `xml:"classname,attr"`
	Failure *junitNote `xml:"failure"`
	Error   *junitNote `xml:"error"`
	Skipped *junitNote `xml:"skipped"`
}

type junitNote struct {
	Message string `xml:"message,attr"`
	Text    string `xml:",chardata"`
}

// WriteJUnit writes a test suite for each scenario, with a test case for each
// of its guarantees and a skipped one for each thing that was not tested.
func (r *Report) WriteJUnit(w io.Writer) error {
	suites := junitSuites{Name: r.Subject()}
	for _, s := range r.Scenarios {
		suites.Suites = append(suites.Suites, s.junit())
	}
	text, err := xml.MarshalIndent(suites, "", "  ")
	if err != nil {
		return err
	}
	_, err = fmt.Fprintf(w, "%s%s\n", xml.Header, text)
	return err
}

func (r *Result) junit() junitSuite {
	suite := junitSuite{Name: r.Name, Time: fmt.Sprintf("%.3f", r.Duration.Seconds())}
	for _, g := range history.Guarantees {
		c := junitCase{Name: string(g), Class: r.Name}
		switch r.Status(g) {
		case Held, Partly:
		case Violated:
			c.Failure = r.junitFailure(g)
			suite.Failures++
		case Errored:
			c.Error = &junitNote{r.Errors[0], strings.Join(r.Errors, "\n") + "\n" + r.howToRepeat()}
			suite.Errors++
		case NotTested, Unrelated:
			continue
		}
		suite.Cases = append(suite.Cases, c)
	}
	for _, what := range r.NotTested {
		suite.Cases = append(suite.Cases, junitCase{Name: "not tested: " + what, Class: r.Name, Skipped: &junitNote{Message: what}})
		suite.Skipped++
	}
	suite.Tests = len(suite.Cases)
	return suite
}

func (r *Result) junitFailure(g history.Guarantee) *junitNote {
	note := &junitNote{Message: string(g) + " is violated"}
	for i := range r.Findings {
		if f := &r.Findings[i]; f.Guarantee == g {
			note.Text += r.describe(f)
		}
	}
	note.Text += r.howToRepeat()
	return note
}

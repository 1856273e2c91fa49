package brokers

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
)

// A JVM is a Java runtime together with the classes of Kafka or RocketMQ,
// which include their clients and command-line tools.
type JVM struct {
	// Program is the path of java. It can run a single source file.
	Program string
	// ClassPath is the value for its -cp option.
	ClassPath string
}

// Java installs Kafka or RocketMQ if need be, and says how to run Java programs
// against it. An empty version is the default one.
func Java(ctx context.Context, kind Kind, version string) (JVM, error) {
	r, err := newRelease(kind, version, nil)
	if err != nil {
		return JVM{}, err
	}
	var jvm JVM
	switch r.kind {
	case Kafka:
		jvm, err = installKafka(ctx, r)
	case RocketMQ:
		jvm, err = installRocketMQ(ctx, r)
	default:
		err = errors.New("it is not written in Java")
	}
	if err != nil {
		return JVM{}, fmt.Errorf("brokers: class path of %s: %w", kind, err)
	}
	return jvm, nil
}

var recentJava = regexp.MustCompile(`version "(1[7-9]|[2-9]\d)\b`)

func findJava(ctx context.Context) (string, error) {
	name := "java"
	if home := os.Getenv("JAVA_HOME"); home != "" {
		name = filepath.Join(home, "bin", "java")
	}
	const advice = "install a JDK, version 17 or later (Debian: default-jdk-headless)"
	java, err := exec.LookPath(name)
	if err != nil {
		return "", fmt.Errorf("%s: %w", advice, err)
	}
	version, err := command{args: []string{java, "-version"}}.run(ctx)
	if err != nil {
		return "", fmt.Errorf("%s: %w", advice, err)
	}
	if !recentJava.MatchString(version) {
		return "", fmt.Errorf("%s: %s says %s", advice, java, version)
	}
	return java, nil
}

// installJars fetches Maven artifacts, each "group:name:version", with their
// dependencies. Then patch writes classes and resources that take precedence
// over theirs into the folder that it is given.
func (r release) installJars(ctx context.Context, artifacts []string, patch func(jvm JVM, dir string) error) (JVM, error) {
	java, err := findJava(ctx)
	if err != nil {
		return JVM{}, err
	}
	jvmIn := func(dir string) JVM {
		return JVM{Program: java, ClassPath: filepath.Join(dir, "classes") + string(os.PathListSeparator) + filepath.Join(dir, "lib", "*")}
	}
	dir, err := r.install(ctx, "Maven", func(dir string) error {
		maven, err := exec.LookPath("mvn")
		if err != nil {
			return fmt.Errorf("install Maven (Debian: maven), which fetches it: %w", err)
		}
		if err := writeFiles(dir, map[string]string{"pom.xml": pom(artifacts)}); err != nil {
			return err
		}
		_, err = command{dir: dir, args: []string{
			maven, "--batch-mode", "--quiet", "dependency:copy-dependencies", "-DincludeScope=runtime", "-DoutputDirectory=lib",
		}}.run(ctx)
		if err != nil {
			return err
		}
		return patch(jvmIn(dir), filepath.Join(dir, "classes"))
	})
	return jvmIn(dir), err
}

func pom(artifacts []string) string {
	var b strings.Builder
	b.WriteString("<project><modelVersion>4.0.0</modelVersion>\n")
	b.WriteString("<groupId>orderedmq</groupId><artifactId>server</artifactId><version>1</version><dependencies>\n")
	for _, artifact := range artifacts {
		part := strings.Split(artifact, ":")
		fmt.Fprintf(&b, "<dependency><groupId>%s</groupId><artifactId>%s</artifactId><version>%s</version></dependency>\n", part[0], part[1], part[2])
	}
	b.WriteString("</dependencies></project>\n")
	return b.String()
}

// command runs Java in dir. The caller adds options, the main class and its
// arguments.
func (j JVM) command(dir string, shortLived bool) command {
	c := isolated(dir, j.Program, "-cp", j.ClassPath, "-Xms128m", "-Xmx1g", "-XX:+UseSerialGC", "-XX:-UsePerfData",
		"-Djava.net.preferIPv4Stack=true", "-Djava.io.tmpdir="+dir, "-Duser.home="+dir)
	if shortLived {
		// The optimising compiler costs more than a short run gets back.
		return c.with("-XX:TieredStopAtLevel=1")
	}
	return c
}

// splitProperties separates Java's system properties from the server's own
// settings.
func (s settings) splitProperties() (properties, rest settings) {
	properties, rest = settings{}, settings{}
	for name, value := range s {
		if strings.HasPrefix(name, "-D") {
			properties[name] = value
		} else {
			rest[name] = value
		}
	}
	return properties, rest
}

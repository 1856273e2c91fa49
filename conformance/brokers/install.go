package brokers

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"time"

	"github.com/gofrs/flock"
)

// installedMarker is written last, so an interrupted install is done again.
// Its name carries the version of the folder's layout.
const installedMarker = ".installed-v1"

// CacheDir returns the folder that servers are installed in: ORDMQ_CACHE_DIR,
// or else "orderedmq" in the user's cache folder.
func CacheDir() (string, error) {
	if dir := os.Getenv("ORDMQ_CACHE_DIR"); dir != "" {
		return filepath.Abs(dir)
	}
	dir, err := os.UserCacheDir()
	if err != nil {
		return "", fmt.Errorf("set ORDMQ_CACHE_DIR to a folder for the servers: %w", err)
	}
	return filepath.Join(dir, "orderedmq"), nil
}

// home returns the folder of the release, and whether it is installed there.
func (r release) home() (dir string, installed bool, err error) {
	cache, err := CacheDir()
	if err != nil {
		return "", false, err
	}
	dir = filepath.Join(r.reachable(cache, "/var/cache/orderedmq"), r.String())
	_, err = os.Stat(filepath.Join(dir, installedMarker))
	return dir, err == nil, nil
}

// install returns the release's folder, after having fetch create it if need
// be. Installs from one source take turns, as they share its download cache.
func (r release) install(ctx context.Context, source string, fetch func(dir string) error) (string, error) {
	dir, installed, err := r.home()
	if installed || err != nil {
		return dir, err
	}
	if err := os.MkdirAll(filepath.Dir(dir), 0o755); err != nil { //nolint:gosec // PostgreSQL may run under another account.
		return "", fmt.Errorf("set ORDMQ_CACHE_DIR to a writable folder: %w", err)
	}
	r.reportf("installing %s from %s into %s (only once)", r.version, source, dir)
	lock := flock.New(filepath.Join(filepath.Dir(dir), source+".lock"))
	if _, err := lock.TryLockContext(ctx, 100*time.Millisecond); err != nil {
		return "", err
	}
	defer lock.Close()
	if _, installed, _ := r.home(); installed {
		return dir, nil
	}
	if err := os.RemoveAll(dir); err != nil {
		return "", err
	}
	if err := fetch(dir); err != nil {
		return "", errors.Join(fmt.Errorf("install %s: %w", r.version, err), os.RemoveAll(dir))
	}
	return dir, os.WriteFile(filepath.Join(dir, installedMarker), nil, 0o600)
}

// A nativePackage is a server that comes from the system or from conda-forge.
type nativePackage struct {
	conda string
	// versionCommand names a program of the package, and arguments that make
	// it print something that suitable matches if the version will do.
	versionCommand []string
	suitable       *regexp.Regexp
	// offPath matches the folder where Debian keeps the programs.
	offPath string
	// wanted tells the user what to put on PATH.
	wanted string
}

// binDir returns the folder of the package's programs: from the cache, else
// from the system, else newly installed.
func (p nativePackage) binDir(ctx context.Context, r release) (string, error) {
	if _, installed, _ := r.home(); !installed && !r.exact {
		if dir, ok := p.findOnSystem(ctx, r); ok {
			return dir, nil
		}
	}
	dir, err := r.install(ctx, "conda-forge", func(dir string) error {
		for _, name := range []string{"micromamba", "mamba", "conda"} {
			if conda, err := exec.LookPath(name); err == nil {
				_, err := command{args: []string{
					conda, "create", "--yes", "--quiet", "--prefix", dir,
					"--override-channels", "--channel", "conda-forge", p.conda + "=" + r.version,
				}}.run(ctx)
				return err
			}
		}
		if r.exact {
			return errors.New("install micromamba, mamba or conda, which fetches it")
		}
		return fmt.Errorf("put %s on PATH, or install micromamba, mamba or conda, which fetches it", p.wanted)
	})
	return filepath.Join(dir, "bin"), err
}

func (p nativePackage) findOnSystem(ctx context.Context, r release) (dir string, ok bool) {
	// Debian's own folder goes first: what it puts on PATH are wrappers that
	// switch to the system's user and data.
	dirs, _ := filepath.Glob(p.offPath)
	slices.Reverse(dirs)
	if program, err := exec.LookPath(p.versionCommand[0]); err == nil {
		dirs = append(dirs, filepath.Dir(program))
	}
	for _, dir := range dirs {
		if r.reachable(dir, "") == "" {
			continue
		}
		version, err := command{args: []string{filepath.Join(dir, p.versionCommand[0])}}.with(p.versionCommand[1:]...).run(ctx)
		if err == nil && p.suitable.MatchString(version) {
			r.reportf("using the programs in %s", dir)
			return dir, true
		}
	}
	return "", false
}

// nobody is the conventional account without rights.
var nobody = account{uid: 65534, gid: 65534}

// account returns who runs the server, or nil for this process's user.
// PostgreSQL alone refuses to run as root.
func (r release) account() *account {
	if r.kind == Postgres && os.Geteuid() == 0 {
		return &nobody
	}
	return nil
}

// reachable returns dir, or fallback if the server runs under an account that
// cannot enter dir, as is usual below root's home.
func (r release) reachable(dir, fallback string) string {
	if r.account() == nil {
		return dir
	}
	for path := dir; path != filepath.Dir(path); path = filepath.Dir(path) {
		if info, err := os.Stat(path); err == nil && info.Mode()&0o001 == 0 {
			return fallback
		}
	}
	return dir
}

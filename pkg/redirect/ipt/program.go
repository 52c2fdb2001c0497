// Package ipt is the iptables back end, in both flavours. It keeps a rule set in chains with Istio's
// names, and writes each family with one iptables-restore.
package ipt

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os/exec"
	"strings"
	"sync"
	"time"

	"istio-cni/pkg/rules"
)

const timeout = 15 * time.Second

// Find returns the path of iptables or, with a suffix, of its -save or -restore. Where a system has
// one flavour, it may have it under the plain name: legacy before version 1.8, and nft on RHEL 8.
func Find(ctx context.Context, flavour rules.Backend, f rules.Family, suffix string) (string, error) {
	base := "iptables"
	if f == rules.IPv6 {
		base = "ip6tables"
	}
	path, err := exec.LookPath(base + strings.TrimPrefix(string(flavour), "iptables") + suffix)
	if err == nil {
		return path, nil
	}
	plain, plainErr := exec.LookPath(base + suffix)
	if plainErr == nil && plainFlavour(ctx) == flavour {
		return plain, nil
	}
	return "", fmt.Errorf("%w; install iptables, or set NATIVE_NFTABLES=true, which needs no program", err)
}

// plainFlavours holds the flavour of each plain iptables that has been asked, by path.
var plainFlavours sync.Map

// plainFlavour asks the program that is called just iptables. It is empty if that gives no answer.
func plainFlavour(ctx context.Context) rules.Backend {
	path, err := exec.LookPath("iptables")
	if err != nil {
		return ""
	}
	if known, found := plainFlavours.Load(path); found {
		return known.(rules.Backend)
	}
	var version bytes.Buffer
	if start(ctx, command{path: path, args: []string{"--version"}, stdout: &version})() != nil {
		return ""
	}
	flavour := rules.IptablesLegacy
	if strings.Contains(version.String(), "nf_tables") {
		flavour = rules.IptablesNft
	}
	plainFlavours.Store(path, flavour)
	return flavour
}

// refused reports whether a program ran, and failed of its own accord.
func refused(err error) bool {
	var exit *exec.ExitError
	return errors.As(err, &exit) && exit.Exited()
}

type command struct {
	path   string
	args   []string
	stdin  string
	stdout io.Writer
	// lockFile is what legacy iptables locks. If it is empty, that is the namespace itself, so that
	// pods wait neither for each other nor for the node.
	lockFile string
}

// start starts a program in the calling thread's namespace. The caller must call wait.
func start(ctx context.Context, c command) (wait func() error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	var stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, c.path, c.args...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = strings.NewReader(c.stdin), c.stdout, &stderr
	cmd.WaitDelay = time.Second
	cmd.Env = append(cmd.Environ(), "XTABLES_LOCKFILE="+cmp.Or(c.lockFile, "/proc/self/ns/net"))
	err := cmd.Start()
	return func() error {
		defer cancel()
		if err == nil {
			err = cmd.Wait()
		}
		if err == nil {
			return nil
		}
		said := strings.Join(strings.Fields(stderr.String()), " ")
		return fmt.Errorf("%s: %w: %.500s", c.path, errors.Join(err, ctx.Err()), said)
	}
}

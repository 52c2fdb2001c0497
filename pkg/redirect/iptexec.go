package redirect

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"os/exec"
	"strings"
	"time"
)

const iptablesTimeout = 15 * time.Second

// An xtables is one of the four places where iptables keeps rules.
type xtables struct {
	flavour Backend
	family  family
}

// program finds iptables, or with a suffix its -save or -restore. Before version 1.8 there was only
// the legacy flavour, under the plain name.
func (x xtables) program(suffix string) (string, error) {
	base := pick(x.family, "iptables", "ip6tables")
	path, err := exec.LookPath(base + strings.TrimPrefix(string(x.flavour), "iptables") + suffix)
	if err != nil && x.flavour == IptablesLegacy {
		if _, noNft := exec.LookPath(base + "-nft"); noNft != nil {
			if plain, noPlain := exec.LookPath(base + suffix); noPlain == nil {
				return plain, nil
			}
		}
	}
	if err != nil {
		return "", fmt.Errorf("%w; install iptables, or set NATIVE_NFTABLES=true, which needs no program", err)
	}
	return path, nil
}

// start starts a program in the calling thread's namespace. The caller must call wait.
func (k *kernel) start(ctx context.Context, x xtables, suffix, input string, args ...string) (wait func() (string, error)) {
	path, err := x.program(suffix)
	if err != nil {
		return func() (string, error) { return "", err }
	}
	ctx, cancel := context.WithTimeout(ctx, iptablesTimeout)
	var stdout, stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, path, args...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr, cmd.WaitDelay = strings.NewReader(input), &stdout, &stderr, time.Second
	cmd.Env = append(cmd.Environ(), "XTABLES_LOCKFILE="+cmp.Or(k.lockFile, "/proc/self/ns/net"))
	err = cmd.Start()
	return func() (string, error) {
		defer cancel()
		if err == nil {
			err = cmd.Wait()
		}
		if err != nil {
			return "", fmt.Errorf("%s: %w: %s", path, errors.Join(err, ctx.Err()), strings.Join(strings.Fields(stderr.String()), " "))
		}
		return stdout.String(), nil
	}
}

// list reads the rules. On the host it reads just two chains, since kube-proxy's can be vast.
func (k *kernel) list(ctx context.Context, x xtables) (listing, error) {
	if !k.host {
		text, err := k.start(ctx, x, "-save", "")()
		return parseListing(text), err
	}
	text := "*nat\n"
	for _, chain := range []string{natPost.builtin(), natPost.iptablesChain()} {
		rules, err := k.start(ctx, x, "", "", "--wait", "-t", "nat", "-S", chain)()
		if err != nil {
			return nil, err
		}
		text += rules
	}
	return parseListing(text), nil
}

// restore runs the scripts side by side, since each spends most of its time waiting for the kernel.
func (k *kernel) restore(ctx context.Context, scripts map[xtables]string) (err error) {
	var waits []func() (string, error)
	for x, script := range scripts {
		waits = append(waits, k.start(ctx, x, "-restore", script, "--wait", "--noflush"))
	}
	for _, wait := range waits {
		_, failure := wait()
		err = errors.Join(err, failure)
	}
	return err
}

package hostprobe

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"

	"istio-cni/pkg/redirect/netfilter"
	"istio-cni/pkg/rules"
)

// Dump says how the kernel's rule compares with the wanted one, and what its sets hold, for a bug
// report. It shows none of the node's other rules, and waits for no Apply.
func (h *Host) Dump(ctx context.Context) (string, error) {
	h.mu.Lock()
	backend, families := h.inUse, h.families
	h.mu.Unlock()
	if backend == "" {
		return "the probe rule has not been written\n", nil
	}

	var result netfilter.Result
	checkErr := h.NS.Do(func() (err error) {
		var reader netfilter.Syncer
		reader.Configure(netfilter.Config{NS: h.NS, Scope: rules.OnHost, Backend: backend})
		defer reader.Close()
		result, err = reader.Sync(ctx, h.target(h.wantedStack()), netfilter.Check)
		return err
	})
	var text strings.Builder
	if checkErr == nil {
		fmt.Fprintf(&text, "the probe rule on %s is %s\n", backend, cmp.Or(result.Drift, "as wanted"))
	}
	fmt.Fprintf(&text, "families %v, sources %v, users %v\n", families, h.Probe, h.users())
	members, err := Members(ctx, h.NS)
	for _, addr := range members {
		fmt.Fprintln(&text, "member", addr)
	}
	return text.String(), errors.Join(checkErr, err)
}

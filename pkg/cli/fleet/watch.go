package fleet

import (
	"context"
	"errors"
	"reflect"
	"time"

	"github.com/spf13/cobra"

	"istio-cni/pkg/cli"
	"istio-cni/pkg/cli/cluster"
)

// pollInterval is the pause between two rounds of questions. Agents have no watch.
const pollInterval = 2 * time.Second

// A poller repeats status for --wait and --watch.
type poller struct {
	cmd   *cobra.Command
	read  func(context.Context) (cluster.Status, error)
	print func(cluster.Status) error
	// wait ends the polling at the first healthy status, and watch prints each status that differs from the last.
	wait, watch bool
	// timeout is nil for a watch that only the user ends.
	timeout *time.Duration
}

// run returns what printing the last status returns. The first round is not cut short, so that there is one.
func (p poller) run() error {
	ctx := p.cmd.Context()
	if p.timeout != nil {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, *p.timeout)
		defer cancel()
	}
	status, err := p.read(p.cmd.Context())
	if err != nil && !errors.Is(err, errNoPods) {
		return err
	}
	var last *cluster.Status
	// outcome is that of the latest round that was not cut short.
	var outcome error
	for {
		switch {
		case err != nil:
			if outcome == nil || outcome.Error() != err.Error() {
				p.cmd.PrintErrf("%s: %s; trying again\n", program, cli.EscapeLine(err.Error()))
			}
			outcome = err
		case p.watch && (last == nil || !reflect.DeepEqual(*last, status)):
			if err := p.print(status); err != nil && !errors.Is(err, cli.ErrUnhealthy) {
				return err
			}
			last, outcome = new(status), nil
		default:
			if !p.watch && !status.Healthy && (last == nil || summary(*last) != summary(status)) {
				p.cmd.PrintErrf("Waiting. %s\n", cli.EscapeLine(summary(status)))
			}
			last, outcome = new(status), nil
		}
		if p.wait && err == nil && status.Healthy || !pause(ctx) {
			break
		}
		if status, err = p.read(ctx); ctx.Err() != nil {
			break
		}
	}
	switch {
	case last == nil || outcome != nil && last.Healthy:
		return outcome
	case !p.watch:
		return p.print(*last)
	case !last.Healthy:
		return cli.ErrUnhealthy
	}
	return nil
}

// pause reports whether another round is due.
func pause(ctx context.Context) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(pollInterval):
		return true
	}
}

// awaitRollout keeps a status from being healthy while any of its nodes has yet to get its new agent.
func (s *session) awaitRollout(status *cluster.Status) {
	var nodes []string
	for _, node := range status.Nodes {
		if s.snapshot.AwaitsNewAgent(node.Name) {
			nodes = append(nodes, node.Name)
		}
	}
	if len(nodes) > 0 {
		status.Healthy, status.Problem = false, "the DaemonSet's new agent does not yet answer on "+cli.FirstFew(nodes)
	}
}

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

	// last is the latest status that was read, or nil. lastErr is the error of the latest round that was not cut short.
	last    *cluster.Status
	lastErr error
}

// run returns what printing the last status returns. The first round is not cut short, so that there is one.
func (p *poller) run() error {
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
	for {
		if err != nil {
			p.noteFailure(err)
		} else if printErr := p.noteStatus(status); printErr != nil {
			return printErr
		}
		if p.wait && err == nil && status.Healthy || !pause(ctx) {
			return p.result()
		}
		if status, err = p.read(ctx); ctx.Err() != nil {
			return p.result()
		}
	}
}

// noteFailure prints why a round failed, unless the round before it failed in the same way.
func (p *poller) noteFailure(err error) {
	if p.lastErr == nil || p.lastErr.Error() != err.Error() {
		p.cmd.PrintErrf("%s: %s; trying again\n", program, cli.EscapeLine(err.Error()))
	}
	p.lastErr = err
}

// noteStatus prints what has changed: the whole status for --watch, and otherwise what --wait still waits for.
func (p *poller) noteStatus(status cluster.Status) error {
	before := p.last
	p.last, p.lastErr = &status, nil
	switch {
	case p.watch && (before == nil || !reflect.DeepEqual(*before, status)):
		if err := p.print(status); !errors.Is(err, cli.ErrUnhealthy) {
			return err
		}
	case !p.watch && !status.Healthy && (before == nil || summary(*before) != summary(status)):
		p.cmd.PrintErrf("Waiting. %s\n", cli.EscapeLine(summary(status)))
	}
	return nil
}

// result ends the polling. A healthy status does not count if a round has failed since.
func (p *poller) result() error {
	switch {
	case p.last == nil || p.lastErr != nil && p.last.Healthy:
		return p.lastErr
	case !p.watch:
		return p.print(*p.last)
	case !p.last.Healthy:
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

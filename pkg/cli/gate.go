package cli

import (
	"errors"
	"fmt"
	"slices"

	"github.com/spf13/pflag"

	"istio-cni/pkg/cli/cluster"
	"istio-cni/pkg/cli/explain"
	"istio-cni/pkg/mesh"
)

// A gate is what a build demands of its manifests, beyond that their pods can start and be captured.
type gate struct {
	expect expectedMode
	strict bool
}

func (g *gate) bind(flags *pflag.FlagSet) {
	flags.Var(&g.expect, "expect", "with -f, fail unless each pod gets this mode: ambient or sidecar")
	flags.BoolVar(&g.strict, "strict", false, "with -f, also fail on exempt traffic and on warnings")
}

// objection says why a pod does not pass, or returns "".
func (g *gate) objection(end explain.End) string {
	switch {
	case g.expect != "" && end.Mode != mesh.Mode(g.expect):
		return fmt.Sprintf("its mode is %s, and not %s as --expect demands: %s", end.Mode, g.expect, end.Reason)
	case slices.ContainsFunc(end.Mistakes, cluster.Mistake.IsError):
		return "a label does not do what it was meant to"
	case g.strict && len(end.Exemptions) > 0:
		return "some of its traffic is exempt, which --strict forbids"
	case g.strict && len(end.Warnings) > 0:
		return "it has a warning, which --strict forbids"
	}
	return ""
}

// expectedMode is the value of --expect.
type expectedMode mesh.Mode

func (m *expectedMode) String() string { return string(*m) }

// Type is the flag's type, for its help.
func (m *expectedMode) Type() string { return "string" }

// Set refuses what is no mode of the mesh.
func (m *expectedMode) Set(text string) error {
	if mode := mesh.Mode(text); mode != mesh.Ambient && mode != mesh.Sidecar {
		return errors.New("it is neither ambient nor sidecar")
	}
	*m = expectedMode(text)
	return nil
}

package fleet

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"github.com/spf13/cobra"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/cli"
	"istio-cni/pkg/cli/cluster"
)

// versions is the answer of the version command.
type versions struct {
	Client string         `json:"client"`
	Agents []agentVersion `json:"agents,omitempty"`
}

// agentVersion has either the version of a node's agent, or the reason why that is unknown.
type agentVersion struct {
	Node    string `json:"node"`
	Version string `json:"version,omitempty"`
	Problem string `json:"problem,omitempty"`
}

func versionCommand(g *globals) *cobra.Command {
	cmd := &cobra.Command{
		Use:     "version",
		Short:   "Show the versions of this kubectl plugin and of the agents",
		Example: "  " + program + " version\n  " + program + " version --client",
	}
	g.bindNode(cmd)
	clientOnly := cmd.Flags().Bool("client", false, "show only this plugin's version, which needs no cluster")
	return cli.Printing(cmd, "text", func() (cli.Result, error) {
		v := versions{Client: agentapi.Version}
		if !*clientOnly {
			var err error
			if v.Agents, err = g.agentVersions(cmd); err != nil {
				return cli.Result{}, fmt.Errorf("the client is %s, but the agents could not be asked: %w", v.Client, err)
			}
		}
		known := !slices.ContainsFunc(v.Agents, func(agent agentVersion) bool { return agent.Problem != "" })
		return cli.Result{Value: v, Write: v.write, Healthy: known}, nil
	})
}

func (g *globals) agentVersions(cmd *cobra.Command) (agents []agentVersion, err error) {
	s, err := g.connectToNodes(cmd)
	if err != nil {
		return nil, err
	}
	s.selected = map[string]bool{}
	answers, err := s.askAll(questionsFor(s.snapshot.Nodes, agentapi.Status))
	if err != nil {
		return nil, err
	}
	for _, node := range cluster.NewStatus(&s.snapshot, answers, "").Nodes {
		agent := agentVersion{Node: node.Name, Version: node.Version}
		if node.Health == cluster.Unknown {
			agent.Problem = node.Problem
		}
		agents = append(agents, agent)
	}
	return agents, nil
}

func (v versions) write(p *cli.Page) {
	p.Field("Client", v.Client)
	nodes := map[string][]string{}
	for _, agent := range v.Agents {
		version := cmp.Or(agent.Version, "unknown ("+agent.Problem+")")
		nodes[version] = append(nodes[version], agent.Node)
	}
	for _, version := range slices.Sorted(maps.Keys(nodes)) {
		p.Field("Agent", version+" on "+p.List(nodes[version]))
	}
}

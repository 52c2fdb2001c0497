package fleet

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/cli"
	"istio-cni/pkg/cli/cluster"
)

// bundleIndex is the command's answer, and the archive's index.json.
type bundleIndex struct {
	File string `json:"file,omitempty"`
	// Complete says that each node gave its files.
	Complete   bool          `json:"complete"`
	Made       time.Time     `json:"made"`
	Client     string        `json:"client"`
	Kubernetes string        `json:"kubernetes"`
	Nodes      []bundledNode `json:"nodes"`
}

// bundledNode has either the directory with a node's files, or the reason why it gave none.
type bundledNode struct {
	Name      string `json:"name"`
	Directory string `json:"directory,omitempty"`
	Problem   string `json:"problem,omitempty"`
}

func bundleCommand(g *globals) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "bundle",
		Short: "Write an archive for a bug report",
		Long: "Write one archive with the status, the findings, the history, and each node's configs, rules and\n" +
			"recent log. Whatever looks like a token, a key or a password is left out. Names and addresses stay.",
		Example: "  " + program + " bundle\n  " + program + " bundle --node worker-1 --file worker-1.tar.gz",
	}
	g.bindNode(cmd)
	file := cmd.Flags().String("file", "", "new file to write; unset, istio-cni-TIME.tar.gz")
	return cli.Printing(cmd, "text", func() (cli.Result, error) {
		if *g.kubectl.Namespace != "" {
			return cli.Result{}, errors.New(
				"a node's log and configs speak of every namespace, so bundle takes no -n; give --node")
		}
		now := time.Now().UTC().Truncate(time.Second)
		path := cmp.Or(*file, "istio-cni-"+now.Format("20060102-150405")+".tar.gz")
		out, err := createArchive(path, now)
		if err != nil {
			return cli.Result{}, err
		}
		s, err := g.connectToNodes(cmd)
		if err != nil {
			return cli.Result{}, err
		}
		index, err := s.bundle(out, now)
		if err != nil {
			return cli.Result{}, err
		}
		if err := out.commit(); err != nil {
			return cli.Result{}, err
		}
		index.File = path
		write := func(p *cli.Page) { writeBundle(p, index) }
		return cli.Result{Value: index, Write: write, Healthy: index.Complete}, nil
	})
}

func (s *session) bundle(out *archive, now time.Time) (bundleIndex, error) {
	index := bundleIndex{Made: now, Client: agentapi.Version}
	status, err := s.status()
	if err != nil {
		return index, err
	}
	findings, err := s.findings(status)
	if err != nil {
		return index, err
	}
	report, err := s.report(cluster.Last(0, time.Now()))
	if err != nil {
		return index, err
	}
	index.Kubernetes, err = s.api.version(s.ctx)
	if err != nil {
		return index, err
	}
	index.Nodes, err = s.bundleNodes(out)
	if err != nil {
		return index, err
	}
	index.Complete = !slices.ContainsFunc(index.Nodes, func(node bundledNode) bool { return node.Problem != "" })
	return index, errors.Join(
		out.addJSON("index.json", index), out.addJSON("status.json", status), out.addJSON("findings.json", findings),
		out.addJSON("report.json", report), out.addText("settings.txt", settingsText(&s.snapshot.Install)),
	)
}

// bundleNodes compresses each node's files as they come, so that only a few are in memory at full size.
func (s *session) bundleNodes(out *archive) ([]bundledNode, error) {
	names := slices.DeleteFunc(slices.Clone(s.snapshot.Nodes), func(name string) bool {
		return s.snapshot.Agentless[name] && s.snapshot.Agents[name] == nil
	})
	nodes := make([]bundledNode, len(names))
	err := s.askEach(questionsFor(names, agentapi.Bundle), func(i int, answer cluster.Answer) error {
		node := &nodes[i]
		node.Name = answer.Node
		files, err := answer.Files()
		if err != nil {
			node.Problem = err.Error()
			return nil
		}
		// No name that came from the cluster is part of a path.
		node.Directory = fmt.Sprintf("nodes/%04d", i+1)
		texts := gather(files)
		for _, name := range slices.Sorted(maps.Keys(texts)) {
			heading := "Node: " + cli.EscapeLine(node.Name) + "\n"
			if err := out.addText(node.Directory+"/"+name, heading+texts[name].String()); err != nil {
				return err
			}
		}
		return nil
	})
	return nodes, err
}

// gather sorts an agent's files into a few of our own naming, each under a heading with the agent's name for it.
func gather(files map[string]string) map[string]*strings.Builder {
	texts := map[string]*strings.Builder{}
	for _, name := range slices.Sorted(maps.Keys(files)) {
		ours := fileFor(name)
		if texts[ours] == nil {
			texts[ours] = &strings.Builder{}
		}
		fmt.Fprintf(texts[ours], "\n==> %s <==\n%s\n", cli.EscapeLine(name), strings.TrimSuffix(files[name], "\n"))
	}
	return texts
}

func fileFor(name string) string {
	switch {
	case strings.HasPrefix(name, agentapi.RulesFiles):
		return "rules.txt"
	case strings.HasPrefix(name, agentapi.ConfigFiles):
		return "configs.txt"
	case name == agentapi.LogFile:
		return "log.txt"
	}
	return "other.txt"
}

// settingsText leaves out the values of variables that are not ours, since they could be anything.
func settingsText(install *cluster.Install) string {
	var p cli.Page
	p.Line("# Namespace: %s", install.Namespace)
	if install.DaemonSet != nil {
		p.Line("# Image: %s", install.DaemonSet.Container().Image)
	}
	for _, source := range install.Unread {
		p.Line("# Not read: %s", source)
	}
	for _, name := range slices.Sorted(maps.Keys(install.Variables)) {
		if slices.Contains(install.Unused, name) {
			p.Line("# Set, but no setting of the agent: %s", name)
		} else {
			p.Line("%s=%s", name, install.Variables[name])
		}
	}
	return string(p.Bytes())
}

func writeBundle(p *cli.Page, index bundleIndex) {
	included := 0
	for _, node := range index.Nodes {
		if node.Problem == "" {
			included++
		} else {
			p.Line("The node %s gave no files: %s.", node.Name, node.Problem)
		}
	}
	p.Line("Wrote %s, with the files of %d of %s. It has names and addresses, so read it before you share it.",
		index.File, included, cluster.Count(len(index.Nodes), "node"))
}

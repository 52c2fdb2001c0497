package cluster

import (
	"cmp"
	"fmt"
	"slices"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/mesh"
)

// PrecheckResult says what would change if our agent replaced Istio's.
type PrecheckResult struct {
	// Ready says that nothing stands against switching.
	Ready bool `json:"ready"`
	// Image is the DaemonSet's. During a trial, a node may run another.
	Image    string `json:"image,omitempty"`
	MeshPods int    `json:"meshPods"`
	// Switched says whether our agent is there already, and SwitchedNodes says where it runs.
	Switched      Progress `json:"switched"`
	SwitchedNodes []string `json:"switchedNodes,omitempty"`
	// Backend is what Command gives. Where nftables is not asked for by name, a kernel without it gets iptables.
	Backend string `json:"backend,omitempty"`
	// Blockers would stop a pod or the agent, or change what is captured.
	Blockers    []Folded `json:"blockers"`
	Differences []Folded `json:"differences"`
	// Command is the next step of the switch.
	Command string `json:"command,omitempty"`
	// Trial says that Command changes no node until its agent's pod is deleted.
	Trial bool `json:"trial"`
	// InTrial says that the DaemonSet has our agent, and still the update strategy of a trial.
	InTrial bool `json:"-"`
}

// SwitchTarget is what to switch to.
type SwitchTarget struct{ Image, Chart string }

type prechecker struct {
	*Snapshot
	installer             installer
	blockers, differences agentapi.Findings
}

func (c *prechecker) blockersOf(pod *Pod) subject { return podSubject(pod, &c.blockers) }

func (c *prechecker) differencesOf(pod *Pod) subject { return podSubject(pod, &c.differences) }

// Precheck compares the two agents, on a cluster whose API server has this version. The answers are to a request for
// each agent's status, and may be missing.
func Precheck(snapshot *Snapshot, answers []Answer, kubernetes string, target SwitchTarget) PrecheckResult {
	c := prechecker{Snapshot: snapshot}
	result := PrecheckResult{Switched: NotSwitched}
	c.checkKubernetes(kubernetes)
	if snapshot.Install.DaemonSet == nil {
		c.blockers.Add("install",
			fmt.Sprintf("The namespace %s has no DaemonSet %s, so there is nothing to switch from.",
				snapshot.Install.Namespace, agentapi.DaemonSetName),
			"Give --istio-namespace, or install afresh as docs/install.md says.")
	} else {
		result = c.checkInstall(answers, target)
	}
	result.Blockers = Fold(locate(c.blockers, ""))
	result.Differences = Fold(locate(c.differences, ""))
	slices.SortStableFunc(result.Differences, func(a, b Folded) int { return cmp.Compare(rank(a), rank(b)) })
	result.Ready = len(result.Blockers) == 0
	return result
}

func (c *prechecker) checkInstall(answers []Answer, target SwitchTarget) PrecheckResult {
	daemonSet := c.Install.DaemonSet
	c.installer = installerOf(daemonSet, c.Pods)
	rollout := c.readRollout(answers, target)
	result := PrecheckResult{
		Image: daemonSet.Container().Image, Backend: c.backend(),
		Switched: rollout.progress, SwitchedNodes: rollout.ourNodes,
	}
	result.Command, result.Trial = c.nextCommand(target, rollout.progress)
	result.InTrial = rollout.progress != NotSwitched && daemonSet.Spec.UpdateStrategy.Type == "OnDelete"
	for _, pod := range c.Pods {
		if plan, _ := c.Plan(pod); plan.Mode != mesh.None && !pod.Terminating {
			result.MeshPods++
		}
	}
	c.checkRepository(rollout.istioImages, target.Image)
	c.checkPodSecurity()
	c.checkSettings()
	if rollout.progress == Switched {
		// No agent of Istio's is left to differ from.
		c.differences = nil
		if slices.ContainsFunc(answers, Answer.predatesGuards) {
			c.checkGuardedPods()
		}
		return result
	}
	c.checkChartDefaults()
	c.checkReconcile()
	c.checkPods()
	return result
}

// NeedsNoFix reports whether a difference is only for the reader to know.
func (f Folded) NeedsNoFix() bool { return f.Fix == nothingToDo }

// rank puts first the differences that change traffic everywhere, then those of single pods, and last those that
// need no fix.
func rank(f Folded) int {
	switch {
	case f.NeedsNoFix():
		return 3
	case slices.Contains([]string{"agent-network", "back-end", "dns-capture", "multus", "reconcile"}, f.Check):
		return 0
	case len(f.Pods) > 0:
		return 1
	}
	return 2
}

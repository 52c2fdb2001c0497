package cluster

import (
	"fmt"
	"slices"

	"k8s.io/apimachinery/pkg/util/validation"

	"istio-cni/pkg/agentapi"
)

// PrecheckResult says what would change if our agent replaced Istio's.
type PrecheckResult struct {
	// Ready says that nothing stands against switching.
	Ready bool `json:"ready"`
	// Image is the one that the DaemonSet runs now.
	Image    string `json:"image,omitempty"`
	MeshPods int    `json:"meshPods"`
	// Blockers would stop a pod or the agent, or change what is captured.
	Blockers    []Folded `json:"blockers"`
	Differences []Folded `json:"differences"`
	// Command switches the cluster.
	Command string `json:"command,omitempty"`
}

// SwitchTarget is what to switch to.
type SwitchTarget struct{ Image, Chart string }

type prechecker struct {
	*Snapshot
	blockers, differences agentapi.Findings
}

func (c *prechecker) blockersOf(pod *Pod) subject { return podSubject(pod, &c.blockers) }

func (c *prechecker) differencesOf(pod *Pod) subject { return podSubject(pod, &c.differences) }

// Precheck compares the two agents, on a cluster whose API server has this version.
func Precheck(snapshot *Snapshot, kubernetes string, target SwitchTarget) PrecheckResult {
	c := prechecker{Snapshot: snapshot}
	var result PrecheckResult
	c.checkKubernetes(kubernetes)
	if daemonSet := snapshot.Install.DaemonSet; daemonSet == nil {
		c.blockers.Add("install",
			fmt.Sprintf("The namespace %s has no DaemonSet %s, so there is nothing to switch from.",
				snapshot.Install.Namespace, agentapi.DaemonSetName),
			"Give --istio-namespace, or install afresh as docs/install.md says.")
	} else {
		c.checkSettings()
		result.MeshPods = c.checkPods()
		result.Image = daemonSet.Container().Image
		c.checkRepository(result.Image, target.Image)
		result.Command = switchCommand(daemonSet, snapshot.Pods, target)
	}
	result.Blockers = Fold(locate(c.blockers, "", ""))
	result.Differences = Fold(locate(c.differences, "", ""))
	result.Ready = len(result.Blockers) == 0
	return result
}

// checkRepository warns that an agent knows a rollback only by a change of the image's repository.
func (c *prechecker) checkRepository(current, next string) {
	if agentapi.ImageRepository(current) == agentapi.ImageRepository(next) {
		c.differences.Add("rollback", "Both images are in the repository "+agentapi.ImageRepository(next)+
			". The agent would take a rollback for an upgrade, and would not hand its nodes back to Istio.",
			"Push the image to a repository that holds no image of Istio's.")
	}
}

// switchCommand uses the tool that made the DaemonSet, since any other's change would be undone.
func switchCommand(daemonSet *DaemonSet, pods []*Pod, target SwitchTarget) string {
	// The line is for a shell, and anyone who can edit the DaemonSet can write this annotation.
	release := daemonSet.Annotations["meta.helm.sh/release-name"]
	releaseNamespace := daemonSet.Annotations["meta.helm.sh/release-namespace"]
	isRelease := len(validation.IsDNS1123Subdomain(release))+len(validation.IsDNS1123Label(releaseNamespace)) == 0
	// The chart itself writes the owner "unknown", whoever renders it.
	owner := daemonSet.Labels["install.operator.istio.io/owning-resource"]
	byIstioctl := owner != "" && owner != "unknown" || daemonSet.Labels["operator.istio.io/managed"] != ""
	sharesRelease := func(pod *Pod) bool {
		return pod.Labels["app.kubernetes.io/instance"] == release && pod.Labels["k8s-app"] != agentapi.DaemonSetName
	}
	_, byFlux := daemonSet.Labels["helm.toolkit.fluxcd.io/name"]
	_, byArgo := daemonSet.Annotations["argocd.argoproj.io/tracking-id"]
	switch {
	case byFlux || byArgo:
		return "# In Git, where Flux or Argo CD reads it, set the chart's value cni.image=" + target.Image
	case isRelease && slices.ContainsFunc(pods, sharesRelease):
		return "# The release " + release + " has other pods too, which our chart would delete. " +
			"Keep its chart, and set its CNI subchart's image=" + target.Image
	case isRelease:
		return fmt.Sprintf("helm upgrade %s %s -n %s --reset-then-reuse-values --set cni.image=%s",
			release, target.Chart, releaseNamespace, target.Image)
	case byIstioctl:
		return "istioctl install -f YOUR-SETTINGS.yaml --set values.cni.image=" + target.Image
	}
	return fmt.Sprintf("kubectl set image -n %s daemonset/%s %s=%s",
		daemonSet.Namespace, agentapi.DaemonSetName, daemonSet.Container().Name, target.Image)
}

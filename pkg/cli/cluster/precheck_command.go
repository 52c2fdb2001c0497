package cluster

import (
	"fmt"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"

	"istio-cni/pkg/agentapi"
)

// An installer is the tool that made the DaemonSet. A change by any other tool would be undone.
type installer int

const (
	byKubectl installer = iota
	bySail
	byIstioctl
	byHelm
	byGitOps
	// bySubchart is a Helm release that holds more than the CNI.
	bySubchart
)

// takesOurChart reports whether the switch replaces the chart, and not only the image.
func (i installer) takesOurChart() bool { return i == byHelm || i == byGitOps }

// helmRelease returns the DaemonSet's release. The names go into a line for a shell, and anyone who can edit the
// DaemonSet can write them, so only valid names count.
func (d *DaemonSet) helmRelease() (name, namespace string, ok bool) {
	name, namespace = d.Annotations["meta.helm.sh/release-name"], d.Annotations["meta.helm.sh/release-namespace"]
	return name, namespace, len(validation.IsDNS1123Subdomain(name))+len(validation.IsDNS1123Label(namespace)) == 0
}

// sailOwner returns the name of the Sail operator's IstioCNI that owns the DaemonSet, or "".
func (d *DaemonSet) sailOwner() string {
	for _, owner := range d.Owners {
		if owner.Kind == "IstioCNI" && len(validation.IsDNS1123Subdomain(owner.Name)) == 0 {
			return owner.Name
		}
	}
	return ""
}

func installerOf(daemonSet *DaemonSet, pods []*Pod) installer {
	release, _, isRelease := daemonSet.helmRelease()
	sharesRelease := func(pod *Pod) bool {
		app := pod.Labels[AgentLabel]
		return pod.Labels["app.kubernetes.io/instance"] == release && app != agentapi.DaemonSetName && app != prunerApp
	}
	// The chart itself writes the owner "unknown", whoever renders it.
	owner := daemonSet.Labels["install.operator.istio.io/owning-resource"]
	_, byFlux := daemonSet.Labels["helm.toolkit.fluxcd.io/name"]
	_, byArgo := daemonSet.Annotations["argocd.argoproj.io/tracking-id"]
	switch {
	case daemonSet.sailOwner() != "":
		// The operator installs a Helm release, and installs it again whenever the DaemonSet changes.
		return bySail
	case isRelease && slices.ContainsFunc(pods, sharesRelease):
		return bySubchart
	case byFlux || byArgo:
		return byGitOps
	case isRelease:
		return byHelm
	case owner != "" && owner != "unknown" || daemonSet.Labels["operator.istio.io/managed"] != "":
		return byIstioctl
	}
	return byKubectl
}

// prunerApp is the AgentLabel of the pods of our chart's CronJob.
const prunerApp = "istio-cni-pruner"

// nextCommand returns the next step of docs/migration.md, and whether that starts a trial, in which no node changes
// until its agent's pod is deleted.
func (c *prechecker) nextCommand(target SwitchTarget, progress Progress) (command string, trial bool) {
	daemonSet := c.Install.DaemonSet
	// istioctl and the Sail operator are not known to take an update strategy.
	trial = progress == NotSwitched && c.installer != byIstioctl && c.installer != bySail
	strategy := "RollingUpdate"
	if trial {
		strategy = "OnDelete"
	}
	values := []string{"cni.updateStrategy.type=" + strategy, "cni.image=" + target.Image}
	if native := c.Install.Settings.Backend.Native; native != nil {
		// The variable may come from a default of Istio's chart, which ours lacks, so the command settles it.
		values = slices.Insert(values, 0, fmt.Sprint("cni.global.nativeNftables=", *native))
	}
	release, releaseNamespace, _ := daemonSet.helmRelease()
	switch c.installer {
	case bySail:
		command = fmt.Sprintf(`kubectl patch istiocni %s --type merge -p '{"spec":{"values":{"cni":{"image":%q}}}}'`,
			daemonSet.sailOwner(), target.Image)
	case bySubchart:
		command = fmt.Sprintf("# The release %s has other pods too, which our chart would delete. Keep its chart, "+
			"and set its CNI subchart's updateStrategy.type=%s and image=%s", release, strategy, target.Image)
	case byGitOps:
		command = fmt.Sprintf("# In Git, where Flux or Argo CD reads it, name the chart %s, with the values %s",
			target.Chart, strings.Join(values, " and "))
	case byHelm:
		command = fmt.Sprintf("helm upgrade %s %s -n %s --reset-then-reuse-values --set %s",
			release, target.Chart, releaseNamespace, strings.Join(values, " --set "))
	case byIstioctl:
		command = "istioctl install -f YOUR-SETTINGS.yaml --set values.cni.image=" + target.Image
	case byKubectl:
		object := fmt.Sprintf("-n %s daemonset/%s", daemonSet.Namespace, agentapi.DaemonSetName)
		command = fmt.Sprintf(`kubectl patch %s -p '{"spec":{"updateStrategy":{"type":%q}}}' && kubectl set image %s %s=%s`,
			object, strategy, object, daemonSet.Container().Name, target.Image)
	}
	return command, trial
}

package cluster

import (
	"maps"
	"slices"
	"strings"

	"istio-cni/pkg/agentapi"
)

// Progress is how far a cluster has switched to our agent.
type Progress string

// A cluster is PartlySwitched while Istio's agent and ours are both on its nodes or in its DaemonSet.
const (
	NotSwitched    Progress = "no"
	PartlySwitched Progress = "partly"
	Switched       Progress = "yes"
)

// istioRepositories are where Istio publishes its agent, as canonicalRepository spells them.
var istioRepositories = []string{
	"istio/install-cni", "gcr.io/istio-release/install-cni", "gcr.io/istio-testing/install-cni",
	"registry.istio.io/release/install-cni", "registry.istio.io/testing/install-cni", "mirror.gcr.io/istio/install-cni",
}

// canonicalRepository leaves out Docker Hub's host, which an image may or may not name.
func canonicalRepository(image string) string {
	repository := agentapi.ImageRepository(image)
	for _, host := range []string{"docker.io/", "index.docker.io/", "registry-1.docker.io/"} {
		repository = strings.TrimPrefix(repository, host)
	}
	return repository
}

func tagOf(image string) string {
	image, _, _ = strings.Cut(image, "@")
	return strings.TrimPrefix(strings.TrimPrefix(image, agentapi.ImageRepository(image)), ":")
}

// isOurChart reports whether our chart made the DaemonSet. Istio's names itself in a label, and has no liveness probe.
func (d *DaemonSet) isOurChart() bool {
	return d.Labels["app.kubernetes.io/name"] == "istio-cni" && d.Labels[chartLabel] == "" &&
		d.Container().LivenessProbe != nil
}

// A rollout says whose agent the DaemonSet and each node have.
type rollout struct {
	progress Progress
	ourNodes []string
	// istioImages are the images in use that are not ours.
	istioImages []string
}

// readRollout takes an image for ours if an agent that runs it has answered, since Istio's never does. Under Istio's
// chart nothing else tells the two apart, unless the user names the DaemonSet's very image.
func (c *prechecker) readRollout(answers []Answer, target SwitchTarget) rollout {
	ours := map[string]bool{}
	for _, answer := range answers {
		if _, err := answer.status(); err == nil && c.Agents[answer.Node] != nil {
			ours[c.Agents[answer.Node].AgentImage] = true
		}
	}
	daemonSet := c.Install.DaemonSet
	current := daemonSet.Container().Image
	if daemonSet.isOurChart() || current == target.Image && !c.looksLikeIstios(current) {
		ours[current] = true
	}
	var r rollout
	if !ours[current] {
		r.istioImages = append(r.istioImages, current)
	}
	for _, node := range slices.Sorted(maps.Keys(c.Agents)) {
		if image := c.Agents[node].AgentImage; ours[image] {
			r.ourNodes = append(r.ourNodes, node)
		} else {
			r.istioImages = append(r.istioImages, image)
		}
	}
	switch {
	case len(r.istioImages) == 0:
		r.progress = Switched
	case ours[current] || len(r.ourNodes) > 0:
		r.progress = PartlySwitched
	default:
		r.progress = NotSwitched
	}
	return r
}

// looksLikeIstios reports whether an image is a public one of Istio's, or has the tag that Istio's chart gives its own.
func (c *prechecker) looksLikeIstios(image string) bool {
	chartTag := c.Install.Variables["CURRENT_AGENT_VERSION"]
	return slices.Contains(istioRepositories, canonicalRepository(image)) ||
		chartTag != "" && strings.HasPrefix(tagOf(image), chartTag)
}

// checkRepository guards the way back: an agent knows a rollback only by a change of the image's repository.
func (c *prechecker) checkRepository(istioImages []string, next string) {
	isBeside := func(image string) bool { return canonicalRepository(image) == canonicalRepository(next) }
	if slices.ContainsFunc(slices.Concat(istioImages, istioRepositories), isBeside) {
		c.blockers.Add("rollback", "The image is in Istio's own repository, "+agentapi.ImageRepository(next)+
			". The agent would mistake a rollback for an upgrade, and would not hand its nodes back to Istio.",
			"Push the image to a repository that holds no image of Istio's. If that repository's agents are "+
				"already ours, see why kubectl istio-cni status cannot reach them.")
	}
}

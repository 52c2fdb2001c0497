package cluster

import (
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/util/version"

	"istio-cni/pkg/settings"
)

const nothingToDo = "Nothing."

func (c *prechecker) checkKubernetes(text string) {
	have, err := version.ParseGeneric(text)
	if err == nil && have.LessThan(version.MajorMinor(1, 30)) {
		c.blockers.Add("kubernetes", "The cluster runs Kubernetes "+text+", and the chart needs 1.30.",
			"Upgrade the cluster first.")
	}
}

// pointless holds the variables of Istio's chart that we accept, and why they choose nothing.
var pointless = map[string]string{
	reconcileSetting:                 "the agent always checks the rules of running pods",
	"ENABLE_AMBIENT_DETECTION_RETRY": "a pod never starts on a guess about its mode",
	"ALLOW_SWITCH_TO_HOST_NS":        "the agent enters the host's network namespace when it needs to",
	"REPAIR_RUN_AS_DAEMON":           "repair is part of the agent",
}

// notSettings holds the variables that say nothing about the agent's behaviour, or that Go reads.
var notSettings = []string{
	"CURRENT_AGENT_VERSION", "GOMEMLIMIT", "GOMAXPROCS", "GOGC", "GODEBUG",
	"KUBERNETES_SERVICE_HOST", "KUBERNETES_SERVICE_PORT", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "TZ",
}

func (c *prechecker) checkSettings() {
	install := &c.Install
	for _, source := range install.Unread {
		c.blockers.Add("settings", "The DaemonSet takes variables from "+source+", which could not be read.",
			"Compare them with docs/reference.md yourself; what follows takes them to be unset.")
	}
	for _, reason := range install.Refused {
		c.blockers.Add("settings", "The agent would not start: "+reason, "Correct the value; docs/reference.md lists them.")
	}
	for _, name := range install.Unused {
		if why, known := pointless[name]; known {
			c.differences.Add("ignored-setting", name+" would have no effect: "+why+".", nothingToDo)
		} else if !slices.Contains(notSettings, name) {
			c.differences.Add("ignored-setting", name+" is not a setting of this agent, and would be ignored.",
				"If you rely on it, look for its like in docs/reference.md.")
		}
	}
	if strings.Contains(install.Variables["LOG_OUTPUT_LEVEL"], ",") {
		c.differences.Add("log-level", "LOG_OUTPUT_LEVEL names several scopes. There would be one level, the most "+
			"verbose of them.", "Set logging.level to the one that you want.")
	}
	c.checkBackend()
	c.checkBehaviour(&install.Settings)
}

func (c *prechecker) backend() string {
	if native := c.Install.Settings.Backend.Native; native != nil && !*native {
		return "iptables"
	}
	return "nftables"
}

// backendValue names the chart's value that chooses the back end, as the command spells it.
func (c *prechecker) backendValue() string {
	if c.installer.takesOurChart() {
		return "cni.global.nativeNftables"
	}
	return "global.nativeNftables"
}

func (c *prechecker) checkBackend() {
	value := c.backendValue()
	switch native := c.Install.Settings.Backend.Native; {
	case native == nil:
		c.differences.Add("back-end", "NATIVE_NFTABLES is unset. Pods would move from iptables to nftables where the "+
			"kernel has it, with no restart.", "To stay on iptables, set "+value+"=false.")
	case !*native:
		c.differences.Add("back-end", "NATIVE_NFTABLES is false, and the command below keeps it so. Pods would stay "+
			"on iptables, which is the slower back end.", "To move to nftables, set "+value+"=true.")
	default:
		c.differences.Add("back-end", "The nftables tables istio-proxy-* and istio-ambient-* would give way to "+
			"istio-cni and istio-cni-host.", "Update whatever reads those names.")
	}
}

func (c *prechecker) checkBehaviour(s *settings.Settings) {
	c.differences.Add("healing", "Rules that are flushed or edited in a pod would be restored, with a Warning event.",
		"To change what is captured, change the pod's annotations.")
	if s.Repair.Mode() == settings.RepairInPlace {
		c.differences.Add("repair", "A sidecar pod that starts without rules would be repaired at once, not after its "+
			"validation fails.", nothingToDo)
	}
	if s.Mesh.Ambient && !s.Install.Chained && s.NRI != settings.Off {
		c.differences.Add("multus", "Under Multus, an ambient pod can miss the plugin. The agent turns the NRI gate on "+
			"where the runtime has NRI, so that no such pod starts uncaptured.",
			"Turn NRI on in the runtime.")
	}
}

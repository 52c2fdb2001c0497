package cluster

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"istio-cni/pkg/annotation"
	"istio-cni/pkg/mesh"
)

func (c *prechecker) checkPods() {
	for _, pod := range c.Pods {
		if pod.Terminating {
			continue
		}
		plan, err := c.Plan(pod)
		c.checkMembership(pod, plan)
		c.checkNodeUsers(pod)
		if plan.Mode == mesh.None {
			continue
		}
		if err != nil {
			c.blockersOf(pod).add("annotation", "would not be captured, and would not start again: "+err.Error(),
				"Correct the value, or shorten the list.")
			continue
		}
		for _, warning := range plan.Warnings {
			c.differencesOf(pod).add("annotation", "would get a Warning event: "+warning, "Correct or remove the value.")
		}
		c.checkSandbox(pod)
		c.checkInterfaces(pod)
		if plan.Mode == mesh.Sidecar {
			c.checkSidecar(pod, plan)
		}
	}
}

// checkGuardedPods names the pods whose traffic changes when an agent with guards replaces one of ours that has none.
func (c *prechecker) checkGuardedPods() {
	for _, pod := range c.Pods {
		if pod.Terminating {
			continue
		}
		c.checkNodeUsers(pod)
		if plan, err := c.Plan(pod); err == nil && plan.Mode == mesh.Sidecar {
			c.checkDualStack(pod, plan, false)
		}
	}
}

// checkMembership compares our plan with what Istio's agent has written on the pod.
func (c *prechecker) checkMembership(pod *Pod, plan mesh.Plan) {
	mark := pod.Annotations[annotation.Redirection]
	mode := strings.TrimSpace(pod.Annotations[annotation.InterceptionMode])
	switch {
	case plan.Mode != mesh.Ambient && mark == "enabled":
		c.blockersOf(pod).add("membership", "is in the ambient mesh now, and would leave it: "+plan.Reason+".",
			"Label the pod or its namespace "+ambientLabel+", or correct the agent's settings.")
	case plan.Mode == mesh.Ambient && mark != "" && mark != "enabled" && mark != "pending":
		c.blockersOf(pod).add("membership",
			fmt.Sprintf("has %s=%.60q, and would be captured all the same.", annotation.Redirection, mark),
			"To keep it out, label it "+optOutLabel+".")
	case plan.Mode == mesh.Ambient && mark != "enabled" && pod.Running():
		c.differencesOf(pod).add("membership", "is selected for the ambient mesh, but Istio has not enrolled it. "+
			"It would be captured at once, which may reset its open connections.",
			"To keep it out, label it "+optOutLabel+".")
	case plan.Mode == mesh.None && IsInjected(&pod.Pod) && mode == "NONE":
		c.differencesOf(pod).add("interception-mode",
			"has the interception mode NONE, which Istio's plugin refuses. It would start with no rules.", nothingToDo)
	}
}

// checkNodeUsers names a pod on the host's network that the node's probe rule would not cover.
func (c *prechecker) checkNodeUsers(pod *Pod) {
	set := c.Install.Settings
	var users []string
	for _, uid := range pod.NodeUsers {
		if uid != 0 && !slices.Contains(set.ProbeUIDs, uid) {
			users = append(users, fmt.Sprint("uid ", uid))
		}
	}
	if pod.UnnamedNodeUser {
		users = append(users, "its image's user")
	}
	if set.Mesh.Ambient && len(users) > 0 && !pod.Finished() {
		c.differencesOf(pod).add("host-network", "runs on the host's network as "+strings.Join(users, " and ")+
			". Its connections to ambient pods on its own node would go through ztunnel, where policy applies.",
			"If it calls such pods, allow that in their policies, or add its uid to HOST_PROBE_UIDS.")
	}
}

func (c *prechecker) checkSandbox(pod *Pod) {
	if mesh.IsSandboxedRuntime(pod.Spec.RuntimeClassName) {
		c.differencesOf(pod).add("sandboxed-runtime", "has the runtime class "+pod.Spec.RuntimeClassName+
			", whose own network stack neither agent's rules reach. Ours would report it as not captured.",
			"Use another runtime class, or take the pod out of the mesh.")
	}
	if pod.NetAdmin {
		c.differencesOf(pod).add("own-rules", "may write NAT rules of its own. Any that stand ahead of Istio's now "+
			"keep their place, on iptables. In a new sandbox on nftables ours come first, and its RETURN exempts nothing.",
			"If it exempts traffic that way, use the exclusion annotations instead, or set "+c.backendValue()+"=false.")
	}
}

func (c *prechecker) checkInterfaces(pod *Pod) {
	keys := []string{annotation.ExcludeInterfaces, annotation.VirtualInterfaces, annotation.KubevirtInterfaces}
	for _, key := range keys {
		if strings.ContainsAny(pod.Annotations[key], "+*") {
			c.differencesOf(pod).add("interface-wildcard", "has a wildcard in "+key+". It would match each interface "+
				"with that prefix, on every back end.", "Check that it matches no more than you mean.")
		}
	}
}

var portLists = []string{
	annotation.IncludeInboundPorts, annotation.ExcludeInboundPorts,
	annotation.IncludeOutboundPorts, annotation.ExcludeOutboundPorts,
}

var rangeLists = []string{annotation.IncludeOutboundIPRanges, annotation.ExcludeOutboundIPRanges}

// checkDualStack names a sidecar pod whose IPv6 we do not capture. isCapturedNow says that the present agent does.
func (c *prechecker) checkDualStack(pod *Pod, plan mesh.Plan, isCapturedNow bool) {
	dualStack := slices.ContainsFunc(pod.IPs, netip.Addr.Is4) && slices.ContainsFunc(pod.IPs, netip.Addr.Is6)
	if !dualStack || plan.Capture.Sidecar.DualStack {
		return
	}
	const problem = "is dual-stack, and its proxy lacks " + annotation.ProxyDualStack + ". "
	fix := "Turn dual-stack on in Istio's mesh config, and restart the pod."
	effect := "Its IPv6 stays uncaptured, with a Warning event."
	if plan.Capture.ForSandbox(pod.IPs, nil).ResetsIPv6() {
		effect += " From its next start its TCP over IPv6 is reset, which cuts off any peer that has only IPv6."
		fix += " Or exclude those peers' ports or ranges."
	}
	if isCapturedNow {
		c.blockersOf(pod).add("dual-stack", problem+"Istio captures its IPv6 on nftables, and we would not. "+effect, fix)
	} else {
		c.differencesOf(pod).add("dual-stack", problem+effect, fix)
	}
}

func (c *prechecker) checkSidecar(pod *Pod, plan mesh.Plan) {
	native := c.Install.Settings.Backend.Native
	c.checkDualStack(pod, plan, native != nil && *native)
	if pod.UserNamespace {
		const problem = "is a sidecar pod with hostUsers: false, which we can capture only on nftables."
		if native != nil && !*native {
			c.blockersOf(pod).add("host-users", problem+" NATIVE_NFTABLES is false.",
				"Set "+c.backendValue()+"=true as you switch.")
		} else {
			c.differencesOf(pod).add("host-users", problem, "See that the kernels of its nodes have nftables.")
		}
	}
	for _, key := range slices.Concat(portLists, rangeLists) {
		if istioRefuses(key, pod.Annotations[key]) {
			c.differencesOf(pod).add("list-syntax", "has a space, an empty item, a port range or a bare address in "+key+
				". Istio's plugin refuses that, and we would apply it.", "Check that it says what you mean.")
		}
	}
}

// istioRefuses reports whether a list that we accept has a form that Istio's plugin does not.
func istioRefuses(key, list string) bool {
	if list == "" || list == "*" {
		return false
	}
	return slices.ContainsFunc(strings.Split(list, ","), func(item string) bool {
		bareAddress := slices.Contains(rangeLists, key) && !strings.Contains(item, "/")
		return item == "" || strings.ContainsAny(item, " \t\n-") || bareAddress
	})
}

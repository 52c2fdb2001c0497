package integration

import (
	"encoding/json"
	"errors"
	"maps"
	"regexp"
	"slices"
	"strings"
	"testing"

	"istio-cni/pkg/agentapi"
	. "istio-cni/test/internal/fixture"
)

// landings returns where a sample of the pod's connections land, in both families.
func landings(p *Pod, proxy Owner) map[string][]string {
	all := map[string][]string{}
	for _, family := range dualStack {
		probe := p.Probe(family, proxy)
		for _, flow := range []string{"app tcp service:80", "app tcp service:3306", "app udp service:53",
			"app tcp localhost:80", "proxy tcp service:80", "remote tcp pod:80", "kubelet tcp pod:80"} {
			all[flow] = append(all[flow], probe.Where(flow))
		}
		probe.Close()
	}
	return all
}

// fromEachRelease runs a test for each release that an upgrade can start from.
func fromEachRelease(t *testing.T, test func(*testing.T, Build)) {
	t.Parallel()
	for _, commit := range Releases {
		t.Run(commit, func(t *testing.T) { test(t, Released(t, commit)) })
	}
}

func TestUpgradeIsUnnoticedByRunningPods(t *testing.T) { fromEachRelease(t, upgradeUnderTraffic) }

func upgradeUnderTraffic(t *testing.T, old Build) {
	subtests(t, Backends, func(t *testing.T, n *Node, backend Env) {
		runtimeVersion(n, "containerd://2.1.0")
		agent := n.UseBuild(old).StartAgent(backend)
		z := n.StartZtunnel()
		ambient := n.NewPod(n.Namespace(true), Spec{Families: dualStack})
		pristine := netState(t, ambient.NS)
		Eventually(t, soon, enrolled(ambient.Add().Run(), z))
		sidecar := n.NewPod(n.Namespace(false), Spec{
			Sidecar:     true,
			Families:    dualStack,
			Env:         Env{"ISTIO_DUAL_STACK": "true", "ISTIO_META_DNS_CAPTURE": "true"},
			Annotations: Object{"sidecar.istio.io/interceptionMode": "TPROXY", traffic + "excludeOutboundPorts": "3306"},
		}).Add().Run()
		// Now only the record says what this sandbox was made with.
		sidecar.Patch("annotations", Object{traffic + "excludeOutboundPorts": "80"})
		survey := func() string { return JSON([]any{landings(ambient, Ztunnel), landings(sidecar, Envoy)}) }
		before := survey()

		watch := watchTraffic(t, ambient, Ambient)
		agent.Stop()
		agent = n.UseBuild(Current()).StartAgent(backend, unset)
		startRuntime(t, n, sandboxOf(ambient), sandboxOf(sidecar))
		Eventually(t, afterSweep, func() error { return Expect(z.Snapshots() == 2, "ztunnel has no new snapshot") })
		settled(t, n, 2)
		watch.end()
		after := survey()
		report, err := agent.Ask(agentapi.Report)
		Must(t, err)
		Must(t, errors.Join(
			hasGuard(agent, agentapi.GuardDropIn, true)(),
			hasGuard(agent, agentapi.GuardNRI, true)(),
			hasGuard(agent, agentapi.GuardProtect, backend["NATIVE_NFTABLES"] == "true")(),
			Expect(!strings.Contains(JSON(report.History), "gaps"), "the history is %s", JSON(report.History)),
			Expect(after == before, "connections landed on\n%s\nand now on\n%s", before, after),
			Expect(len(z.Dropped()) == 0, "ztunnel dropped %q", z.Dropped()),
			ambient.ServedBy(z)))

		n.Label(ambient.Namespace, false)
		Eventually(t, soon, released(ambient, z))
		left := netState(t, ambient.NS)
		Must(t, Expect(left == pristine, "the released pod still has\n%s", left))
		// An event about the upgrade would have been written before the annotation was removed.
		alarm := regexp.MustCompile(`^(Healed|Repaired|NotCaptured):`)
		events := append(ambient.Events(), sidecar.Events()...)
		Must(t, Expect(!slices.ContainsFunc(events, alarm.MatchString), "the upgrade raised %q", events))
	})
}

func TestUpgradeTakesOverAndUndoesEachWayToInstall(t *testing.T) {
	fromEachRelease(t, upgradeEachInstall)
}

func upgradeEachInstall(t *testing.T, old Build) {
	type way struct {
		file, text string
		env        Env
	}
	const single = `{"cniVersion": "1.0.0", "name": "pods", "type": "bridge"}`
	subtests(t, map[string]way{
		"conflist":    {"05-a.conflist", Primary, nil},
		"single conf": {"05-a.conf", single, nil},
		"owned copy":  {"05-a.conflist", Primary, Env{"ISTIO_OWNED_CNI_CONFIG": "true"}},
		"drop-in":     {"05-a.conflist", Primary, Env{"CNI_DROP_IN": "true"}},
	}, func(t *testing.T, n *Node, w way) {
		runtimeVersion(n, "containerd://2.1.0")
		Write(t, n.ConfDir+"/"+w.file, w.text)
		before := files(n)
		n.UseBuild(old).StartAgent(w.env).Stop()
		Must(t, n.Installed())

		agent := n.UseBuild(Current()).StartAgent(w.env)
		Must(t, Expect(Read(n.BinDir+"/istio-cni") == Read(Current().Plugin()), "the node has the old plugin"))
		Must(t, sidecarPod(n, nil).Add().Is(Sidecar))
		uninstall(n, agent)
		Must(t, Expect(files(n) == before, "the directory holds\n%s", files(n)))
	})
}

func TestUpgradeLetsEitherPluginWorkWithTheOtherAgent(t *testing.T) {
	fromEachRelease(t, mixPluginAndAgent)
}

func mixPluginAndAgent(t *testing.T, old Build) {
	type mix struct{ agent, plugin Build }
	subtests(t, map[string]mix{
		"old agent":  {old, Current()},
		"old plugin": {Current(), old},
	}, func(t *testing.T, n *Node, m mix) {
		n.UseBuild(m.agent).StartAgent()
		z := n.StartZtunnel()
		ambient, sidecar := ambientPod(n), sidecarPod(n, nil)
		each := func(verb string) {
			ambient.Must(Call{Verb: verb, Binary: m.plugin.Plugin()})
			sidecar.Must(Call{Verb: verb, Binary: m.plugin.Plugin()})
		}
		each("ADD")
		Must(t, errors.Join(ambient.ServedBy(z), ambient.Is(Ambient), sidecar.Is(Sidecar)))
		each("CHECK")
		each("DEL")
		Eventually(t, soon, func() error { return Expect(len(z.Workloads()) == 0, "ztunnel has %v", z.Workloads()) })
	})
}

// statusKeys returns the keys of a build's status in JSON, with those of its first pod.
func statusKeys(t *testing.T, n *Node, b Build) []string {
	text := Command(nil, Env{"CNI_AGENT_RUN_DIR": n.RunDir}, "", b.Agent(), "status", "-o", "json").Stdout
	var node Object
	var list struct{ Pods []Object }
	Must(t, errors.Join(json.Unmarshal([]byte(text), &node), json.Unmarshal([]byte(text), &list)))
	Must(t, Expect(len(list.Pods) > 0, "status has no pods: %s", text))
	keys := slices.Collect(maps.Keys(node))
	for key := range list.Pods[0] {
		keys = append(keys, "pods."+key)
	}
	return keys
}

// flagNames returns the flags of the agent and of each subcommand that the release has.
func flagNames(t *testing.T, b Build) (names []string) {
	flag := regexp.MustCompile(`(?m)^\s+((?:-\w, )?--[\w-]+)`)
	for _, command := range []string{"--help", "status", "explain", "doctor", "annotate"} {
		for _, match := range flag.FindAllStringSubmatch(Run(t, nil, "", b.Agent(), command, "--help"), -1) {
			names = append(names, command+" "+match[1])
		}
	}
	return names
}

func stillThere(then, now []string) error {
	lost := slices.DeleteFunc(slices.Clone(then), func(name string) bool { return slices.Contains(now, name) })
	return Expect(len(then) > 0 && len(lost) == 0, "%q are lost, of %q", lost, then)
}

func TestUpgradeKeepsTheNamesOfMetricsStatusAndFlags(t *testing.T) { fromEachRelease(t, compareNames) }

func compareNames(t *testing.T, old Build) {
	n := newNode(t)
	agent, z, _ := meshNode(n.UseBuild(old))
	metrics, keys := agent.MetricTypes(), statusKeys(t, n, old)
	agent.Stop()

	agent = n.UseBuild(Current()).StartAgent()
	Eventually(t, afterSweep, enrolled(ambientPod(n).Add().Run(), z))
	Must(t, errors.Join(
		stillThere(metrics, agent.MetricTypes()),
		stillThere(keys, statusKeys(t, n, Current())),
		stillThere(flagNames(t, old), flagNames(t, Current()))))
	Run(t, nil, "", "helm", "template", Repo("deploy/charts/istio-cni"),
		"--values", old.Chart()+"/values.yaml")
}

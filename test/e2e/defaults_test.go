package e2e

import (
	"strings"
	"testing"
	"time"

	. "istio-cni/test/internal/fixture"
)

const (
	guardsOff    = "dropIn=false,nri.enabled=false,protectRules=false,untaintNode=false"
	startUpTaint = "startup-taint.cluster-autoscaler.kubernetes.io/istio-cni"
	// ambientNamespace is in the mesh. In plainNamespace only a pod with a sidecar is.
	ambientNamespace = "shop"
	plainNamespace   = "plain"
)

// A trial takes a second node through each situation of the start-up gap in docs/security.md. In
// each, an ambient pod on that node connects to a server on the first node as soon as it starts.
type trial struct {
	// guarded says that the chart has its default values. Otherwise each first connection must leak.
	guarded bool
	// server is the address of a pod outside the mesh.
	server string
	*worker
}

func TestStartUpGap(t *testing.T) {
	kubectl(t, "create", "namespace", plainNamespace)
	kubectl(t, "create", "namespace", ambientNamespace)
	kubectl(t, "label", "namespace", ambientNamespace, AmbientLabel+"=ambient")
	server := pod{plainNamespace, "server"}.app(t, "")
	live.API(t, "POST", "/apis/apps/v1/namespaces/istio-system/daemonsets", workload("ztunnel", nil, ztunnelSpec()))
	address := server.ready(t)

	t.Run("by default", func(t *testing.T) {
		installPackaged(t)
		(&trial{guarded: true, server: address}).run(t, 2)
	})
	t.Run("with the guards off", func(t *testing.T) {
		install(t, guardsOff)
		(&trial{server: address}).run(t, 3)
	})

	// The next test starts from a cluster with no mesh.
	kubectl(t, "delete", "-n", "istio-system", "ds/ztunnel", "--cascade=foreground")
	remove(t, append(listPods(t, ambientNamespace, "", ""), listPods(t, plainNamespace, "", "")...)...)
	removeRelease(t, "istio-cni-node")
	kubectl(t, "delete", "namespace", ambientNamespace, plainNamespace, "--wait=false")
}

func (r *trial) run(t *testing.T, number int) {
	awaitRollout(t, "ztunnel")
	r.awaitPolicy(t)
	r.worker = join(t, number)
	defer r.leave(t)
	for _, step := range []struct {
		name string
		run  func(*testing.T)
	}{
		{"a new node, before the agent has run", r.newNode},
		{"traffic between the nodes", r.betweenNodes},
		{"alarms", r.checkAlarms},
		{"the primary rewrites its config while the agent runs", r.rewriteWithAgent},
		{"the primary rewrites its config while the agent is away", r.rewriteWithoutAgent},
		{"a reboot, on which the primary rewrites its config", r.reboot},
		{"a new first config, for a network with another name", r.otherNetwork},
	} {
		if !t.Run(step.name, step.run) {
			logCluster(t)
			t.Fatal(r.logs())
		}
	}
	// A pod that a guard has held or captured had no gap, so there is nothing to tell.
	if r.guarded {
		expectNoAlarm(t, []string{nodeName, r.name()})
	}
}

// awaitPolicy waits until the API server has taken up the chart's admission policy, or dropped it.
func (r *trial) awaitPolicy(t *testing.T) {
	probe := Object{"metadata": Object{"name": "probe", "labels": Object{"kubernetes.io/os": "linux"}}}
	Eventually(t, 30*time.Second, func() error {
		var node struct{ Spec Object }
		Must(t, live.Try("POST", "/api/v1/nodes?dryRun=All", probe, &node))
		tainted := strings.Contains(JSON(node.Spec), startUpTaint)
		return Expect(tainted == r.guarded, "a new node would get %s", JSON(node.Spec))
	})
}

// client creates an ambient pod for the second node.
func (r *trial) client(t *testing.T, name string) pod {
	return pod{ambientNamespace, name}.create(t, nil, onNode(r.name(), appSpec(r.server)))
}

// checkFirstConnection checks that it was captured or, with the guards off, that it was not.
func (r *trial) checkFirstConnection(t *testing.T, p pod) {
	t.Helper()
	want := "hello"
	if r.guarded {
		want = viaZtunnel
	}
	p.began(t, want)
	r.usedNewestConfig(t, p)
}

func (r *trial) newNode(t *testing.T) {
	p := r.client(t, "early")
	if r.guarded {
		taints, err := live.taints(r.name())
		Must(t, err)
		says(t, taints, startUpTaint)
		p.held(t, "untolerated taint")
		// The taint holds no pod for which another node has room.
		elsewhere := pod{ambientNamespace, "elsewhere"}.app(t, r.server)
		elsewhere.began(t, viaZtunnel)
	} else {
		p.ready(t)
	}
	r.supplyAgent(t)
	r.checkFirstConnection(t, p)
}

func (r *trial) betweenNodes(t *testing.T) {
	far := pod{ambientNamespace, "early"}
	far.gets(t, r.server, viaZtunnel)
	near := pod{ambientNamespace, "to-" + r.name()}.create(t, nil, onNode(nodeName, appSpec(far.ready(t))))
	near.began(t, ambientToAmbient)
	far.gets(t, near.ready(t), ambientToAmbient)
}

// checkAlarms shows that ordinary work raises no alarm, and that the same probes do notice a leak.
func (r *trial) checkAlarms(t *testing.T) {
	nodes := []string{nodeName, r.name()}
	if r.guarded {
		runOrdinaryWork(t, r.server)
		expectNoAlarm(t, nodes)
	} else {
		expectEachAlarm(t, nodes)
	}
}

func (r *trial) rewriteWithAgent(t *testing.T) {
	release := r.outrunAgent(t, usualConflist, "pods")
	r.checkFirstConnection(t, r.client(t, "rewritten"))
	release()
	r.awaitChain(t)
}

func (r *trial) rewriteWithoutAgent(t *testing.T) {
	r.withholdAgent(t)
	remove(t, agentOn(t, r.name()))
	r.writeConfig(t, usualConflist, "pods")
	p := r.client(t, "unattended")
	if r.guarded {
		p.held(t, "istio-cni-node")
	} else {
		p.ready(t)
	}
	r.supplyAgent(t)
	p.retry(t)
	r.checkFirstConnection(t, p)
}

func (r *trial) reboot(t *testing.T) {
	p := r.client(t, "rebooted")
	p.began(t, viaZtunnel)
	r.withholdAgent(t)
	r.powerOff(t)
	r.writeConfig(t, usualConflist, "pods")
	r.boot(t)

	// Until then, the pod's status and its log are those from before the reboot.
	awaitRestart := func() {
		Eventually(t, patience, func() error {
			app := p.status(t).ContainerStatuses[0]
			return Expect(app.Ready && app.RestartCount == 1, "%v has not restarted: %+v %s", p, app, p.events(t))
		})
	}
	if r.guarded {
		p.refused(t, "istio-cni")
	} else {
		awaitRestart()
	}
	r.supplyAgent(t)
	p.retry(t)
	awaitRestart()
	r.checkFirstConnection(t, p)
}

func (r *trial) otherNetwork(t *testing.T) {
	const file = usualConfDir + "/05-other.conflist"
	defer r.outrunAgent(t, file, "other")()
	r.checkFirstConnection(t, r.client(t, "renamed"))
	chain := Read(r.disk(file)) + Read(r.disk(usualConfDir+"/other/zz-istio-cni.conf"))
	Must(t, Expect(!strings.Contains(chain, "istio-cni"), "the plugin was in the chain"))
}

package e2e

import (
	"fmt"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	. "istio-cni/test/internal/fixture"
)

const (
	usualConflist = usualConfDir + "/10-pods.conflist"
	dropInFile    = usualConfDir + "/pods/zz-istio-cni.conf"
	k3sConfDir    = "/var/lib/rancher/k3s/agent/etc/cni/net.d"
	k3sBinDir     = "/var/lib/rancher/k3s/data/cni"
	k3sConflist   = k3sConfDir + "/10-pods.conflist"
	k3sDropInFile = k3sConfDir + "/pods/zz-istio-cni.conf"
)

// A reply names the proxies that its connection passed.
const (
	viaEnvoy         = "envoy-out hello"
	viaZtunnel       = "ztunnel-out hello"
	ambientToAmbient = "ztunnel-out ztunnel-in hello"
	sidecarToAmbient = "envoy-out ztunnel-in hello"
	ambientToSidecar = "ztunnel-out envoy-in hello"
)

// A story is what the steps share. Each step leaves the node as the next one needs it.
type story struct {
	// server is the address of a pod outside the mesh.
	server                            string
	ztunnel, sidecar, ambient, member pod
}

func TestOnARealNode(t *testing.T) {
	s := &story{}
	for _, step := range []struct {
		name string
		run  func(*testing.T)
	}{
		{"precheck beside a stand-in for Istio's release", s.precheck},
		{"switch, in sidecar mode", s.switchOver},
		{"stored history and its pruner", s.pruneHistory},
		{"sidecar and ambient pods", s.capture},
		{"status, explain and doctor in the agent's pod", s.operate},
		{"kubectl plugin with the viewer's role", s.view},
		{"labels on a namespace of running pods", s.relabel},
		{"rolling upgrades to each iptables flavour while pods start", s.upgrade},
		{"NRI gate with the plugin out of the chain", s.gate},
		{"drop-in with the agent stopped", s.dropIn},
		{"rollback to Istio under traffic, and back", s.handBack},
		{"uninstall", s.uninstall},
		{"tainted node with k3s's directories and a required NRI plugin", s.taintedK3s},
		{"clean-up after a dead agent", s.cleanUp},
	} {
		if !t.Run(step.name, step.run) {
			logCluster(t)
			t.FailNow()
		}
	}
}

func (s *story) capture(t *testing.T) {
	helm(t)
	s.ztunnel = startZtunnel(t)
	s.ztunnel.ready(t)
	s.ambient = pod{"mesh", "ambient"}.app(t, s.server)
	s.ambient.began(t, viaZtunnel)
	s.sidecar.gets(t, s.ambient.ready(t), sidecarToAmbient)
	s.ambient.gets(t, s.sidecar.ready(t), ambientToSidecar)
	says(t, live.API(t, "GET", s.ambient.path(), nil).Annotations["ambient.istio.io/redirection"], "enabled")
}

func (s *story) operate(t *testing.T) {
	bothCaptured(t, "nftables")
	says(t, operator(t, "status"), "1 connected", "default/server none outside")
	says(t, operator(t, "explain", "default/sidecar", "--inbound", "8080"), "15006", "includeInboundPorts")
}

// bothCaptured checks what the agent says of the story's two lasting mesh pods.
func bothCaptured(t *testing.T, backend string) {
	t.Helper()
	says(t, operator(t, "status"),
		"Back end: "+backend, "default/sidecar sidecar captured", "mesh/ambient ambient captured")
	says(t, operator(t, "doctor"), "No problems found.")
}

func (s *story) relabel(t *testing.T) {
	kubectl(t, "label", "namespace", "later", AmbientLabel+"=ambient")
	s.member.gets(t, s.server, viaZtunnel)
	s.sidecar.gets(t, s.member.ready(t), sidecarToAmbient)
	kubectl(t, "label", "namespace", "later", AmbientLabel+"-")
	s.member.gets(t, s.server, "hello")
	s.sidecar.gets(t, s.member.ready(t), viaEnvoy)
}

// both creates a sidecar pod and an ambient pod.
func (s *story) both(t *testing.T, name string) map[pod]string {
	return map[pod]string{
		pod{"default", name}.sidecar(t, s.server): viaEnvoy,
		pod{"mesh", name}.app(t, s.server):        viaZtunnel,
	}
}

// allCaptured checks the first connection of each pod, and removes it.
func allCaptured(t *testing.T, groups ...map[pod]string) {
	t.Helper()
	var all []pod
	for _, group := range groups {
		for p := range group {
			p.retry(t)
			all = append(all, p)
		}
	}
	for _, group := range groups {
		for p, want := range group {
			p.began(t, want)
		}
	}
	remove(t, all...)
}

func (s *story) upgrade(t *testing.T) {
	for _, flavour := range []string{"nft", "legacy"} {
		var created []map[pod]string
		var creating sync.WaitGroup
		done := make(chan struct{})
		creating.Go(func() {
			for over := false; !over && len(created) < 10; time.Sleep(700 * time.Millisecond) {
				select {
				case <-done:
					over = true
				default:
				}
				created = append(created, s.both(t, fmt.Sprint(flavour, len(created))))
			}
		})
		helm(t, "global.nativeNftables=false", "env.FORCE_IPTABLES_BINARY="+flavour)
		close(done)
		creating.Wait()
		allCaptured(t, created...)
		bothCaptured(t, "iptables-"+flavour)
		s.sidecar.gets(t, s.ambient.ready(t), sidecarToAmbient)
	}
	s.ambient.probesPassed(t)
}

func (s *story) gate(t *testing.T) {
	const unused = "/etc/cni/net.d/99-unused.conflist"
	Write(t, unused, conflist)
	helm(t, "dropIn=false", "cniConfFileName=99-unused.conflist")
	Must(t, Expect(Read(usualConflist) == conflist && Read(dropInFile) == "", "the plugin is still in the chain"))
	operator(t, "status")
	allCaptured(t, s.both(t, "gated"))

	remove(t, s.ztunnel)
	waiting := pod{"mesh", "waiting"}.app(t, s.server)
	waiting.held(t, "no ztunnel is connected")
	startZtunnel(t)
	allCaptured(t, map[pod]string{waiting: viaZtunnel})
	Must(t, os.Remove(unused))
}

func (s *story) dropIn(t *testing.T) {
	helm(t)
	says(t, Read(dropInFile), "istio-cni")
	breakAgent(t)
	Write(t, usualConflist, conflist)
	pods := s.both(t, "dropin")
	pod{"mesh", "dropin"}.held(t, "istio-cni-node")
	helm(t)
	allCaptured(t, pods)
}

func (s *story) taintedK3s(t *testing.T) {
	const validator = `[plugins.'io.containerd.nri.v1.nri'.default_validator]
  enable = true
  required_plugins = ["istio-cni"]
  tolerate_missing_plugins_annotation = "tolerate-missing-nri-plugins.noderesource.dev"
`
	Write(t, k3sConflist, conflist)
	live.startContainerd(t, k3sConfDir, k3sBinDir, validator)
	unguarded := pod{"default", "unguarded"}.app(t, s.server)
	unguarded.held(t, "required plugin")
	kubectl(t, "taint", "node", nodeName, "cni.istio.io/not-ready:NoSchedule", "other:PreferNoSchedule")
	pods := s.both(t, "tainted")
	pod{"mesh", "tainted"}.held(t, "untolerated taint")

	// A real ztunnel needs DNS and istiod, which the taint would keep away. The plugin holds ambient pods.
	helm(t, "global.platform=k3s")
	Eventually(t, patience, func() error {
		taints, err := live.taints(nodeName)
		return Expect(taints == "[{other}]", "with no ztunnel the taints are %s (%v)", taints, err)
	})
	// After the runtime's restart the kubelet may not report its version yet, and the drop-in file waits for that.
	Eventually(t, patience, func() error {
		return Expect(strings.Contains(Read(k3sDropInFile), "istio-cni"), "there is no drop-in file")
	})
	pod{"mesh", "tainted"}.held(t, "no ztunnel is connected")

	startZtunnel(t)
	allCaptured(t, pods, map[pod]string{unguarded: "hello"})
	says(t, operator(t, "doctor"), "No problems found.")
}

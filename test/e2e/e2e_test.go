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
	usualConflist = "/etc/cni/net.d/10-pods.conflist"
	viaEnvoy      = "envoy-out hello"
	viaZtunnel    = "ztunnel-out hello"
)

// A story is what the steps share. Each step leaves the node as the next one needs it.
type story struct {
	// server is the address of a pod outside the mesh.
	server                   string
	ztunnel, sidecar, member pod
}

func TestOnARealNode(t *testing.T) {
	s := &story{}
	for _, step := range []struct {
		name string
		run  func(*testing.T)
	}{
		{"install", s.install},
		{"sidecar and ambient pods", s.capture},
		{"status, explain and doctor", s.operate},
		{"labels on a namespace of running pods", s.relabel},
		{"rolling upgrades to each iptables flavour while pods start", s.upgrade},
		{"NRI gate with the plugin out of the chain", s.gate},
		{"drop-in with the agent stopped", s.dropIn},
		{"uninstall", s.uninstall},
		{"tainted node with k3s's directories and a required NRI plugin", s.taintedK3s},
	} {
		if !t.Run(step.name, step.run) {
			for _, command := range []string{"get pods -A -o wide", "logs -n istio-system ds/istio-cni-node --tail=40"} {
				t.Log(Command(nil, nil, "", append([]string{"kubectl"}, strings.Fields(command)...)...).Stdout)
			}
			t.Fatal(Tail(Read(logs+"/kubelet"), 10), Tail(Read(logs+"/containerd"), 10))
		}
	}
}

func (s *story) install(t *testing.T) {
	for _, name := range []string{"istio-system", "mesh", "later"} {
		kubectl(t, "create", "namespace", name)
	}
	kubectl(t, "label", "namespace", "mesh", AmbientLabel+"=ambient")
	// It is older than the agent, which has to find it.
	s.server = pod{"default", "server"}.app(t, "").ready(t)
	s.member = pod{"later", "older"}.app(t, s.server)
	s.member.began(t, "hello")
	helm(t, true)
	says(t, Read(usualConflist), "istio-cni")
	s.ztunnel = startZtunnel(t)
	s.ztunnel.ready(t)
}

func (s *story) capture(t *testing.T) {
	s.sidecar = pod{"default", "sidecar"}.sidecar(t, s.server)
	ambient := pod{"mesh", "ambient"}.app(t, s.server)
	s.sidecar.began(t, viaEnvoy)
	ambient.began(t, viaZtunnel)
	s.sidecar.gets(t, ambient.ready(t), "envoy-out ztunnel-in hello")
	ambient.gets(t, s.sidecar.ready(t), "ztunnel-out envoy-in hello")
	says(t, live.API(t, "GET", ambient.path(), nil).Annotations["ambient.istio.io/redirection"], "enabled")
}

func (s *story) operate(t *testing.T) {
	says(t, operator(t, "status"), "Back end: nftables", "1 connected", "default/sidecar sidecar captured", "mesh/ambient ambient captured", "default/server none outside")
	says(t, operator(t, "explain", "default/sidecar", "--inbound", "8080"), "15006", "includeInboundPorts")
	says(t, operator(t, "doctor"), "No problems found.")
}

func (s *story) relabel(t *testing.T) {
	kubectl(t, "label", "namespace", "later", AmbientLabel+"=ambient")
	s.member.gets(t, s.server, viaZtunnel)
	s.sidecar.gets(t, s.member.ready(t), "envoy-out ztunnel-in hello")
	kubectl(t, "label", "namespace", "later", AmbientLabel+"-")
	s.member.gets(t, s.server, "hello")
	s.sidecar.gets(t, s.member.ready(t), "envoy-out hello")
}

// both creates a sidecar pod and an ambient pod.
func (s *story) both(t *testing.T, name string) map[pod]string {
	return map[pod]string{pod{"default", name}.sidecar(t, s.server): viaEnvoy, pod{"mesh", name}.app(t, s.server): viaZtunnel}
}

// allCaptured checks the first connection of each pod, and removes it.
func allCaptured(t *testing.T, groups ...map[pod]string) {
	t.Helper()
	var all []pod
	for _, group := range groups {
		for p, want := range group {
			p.began(t, want)
			all = append(all, p)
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
		helm(t, true, "global.nativeNftables=false", "env.FORCE_IPTABLES_BINARY="+flavour)
		close(done)
		creating.Wait()
		allCaptured(t, created...)
		says(t, operator(t, "status"), "Back end: iptables-"+flavour, "default/sidecar sidecar captured", "mesh/ambient ambient captured")
		says(t, operator(t, "doctor"), "No problems found.")
		s.sidecar.gets(t, pod{"mesh", "ambient"}.ready(t), "envoy-out ztunnel-in hello")
	}
	// The kubelet would report a probe that a proxy had answered.
	events := pod{"mesh", "ambient"}.events(t)
	Must(t, Expect(!strings.Contains(events, "ztunnel-in") && !strings.Contains(events, "Timeout"), "a probe failed: %s", events))
}

func (s *story) gate(t *testing.T) {
	const unused = "/etc/cni/net.d/99-unused.conflist"
	Write(t, unused, conflist)
	helm(t, true, "nri.enabled=true", "cniConfFileName=99-unused.conflist")
	Must(t, Expect(Read(usualConflist) == conflist, "the plugin is still in the chain"))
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
	helm(t, true, "dropIn=true")
	says(t, Read("/etc/cni/net.d/pods/zz-istio-cni.conf"), "istio-cni")
	helm(t, false, "dropIn=true", "image=localhost/missing:1")
	Eventually(t, patience, func() error {
		pods := kubectl(t, "get", "pods", "-n", "istio-system", "-l", "k8s-app=istio-cni-node")
		return Expect(strings.Contains(pods, "ErrImageNeverPull"), "the agent has not stopped:\n%s", pods)
	})
	Write(t, usualConflist, conflist)
	pods := s.both(t, "dropin")
	pod{"mesh", "dropin"}.held(t, "istio-cni-node")
	helm(t, true, "dropIn=true")
	allCaptured(t, pods)
}

func uninstall(t *testing.T, file string) {
	Run(t, nil, "", "helm", "uninstall", "istio-cni", "-n", "istio-system", "--wait")
	Eventually(t, patience, func() error {
		return Expect(kubectl(t, "get", "pods", "-n", "istio-system", "-l", "k8s-app=istio-cni-node", "-o", "name") == "", "the agent's pod remains")
	})
	Must(t, Expect(Read(file) == conflist && Read("/var/run/istio-cni/istio-cni-kubeconfig") == "", "the conflist is %q, or the kubeconfig remains", Read(file)))
}

func (s *story) uninstall(t *testing.T) {
	helm(t, true)
	says(t, Read(usualConflist), "istio-cni")
	uninstall(t, usualConflist)
	ambient, after := pod{"mesh", "ambient"}, pod{"mesh", "after"}.app(t, s.server)
	after.began(t, "hello")
	after.gets(t, ambient.ready(t), "ztunnel-in hello")
	remove(t, after, ambient, s.sidecar, s.member, s.ztunnel)
}

func (s *story) taintedK3s(t *testing.T) {
	const confDir = "/var/lib/rancher/k3s/agent/etc/cni/net.d"
	live.startContainerd(t, confDir, "/var/lib/rancher/k3s/data/cni", `[plugins.'io.containerd.nri.v1.nri'.default_validator]
  enable = true
  required_plugins = ["istio-cni"]
  tolerate_missing_plugins_annotation = "tolerate-missing-nri-plugins.noderesource.dev"
`)
	unguarded := pod{"default", "unguarded"}.app(t, s.server)
	unguarded.held(t, "required plugin")
	kubectl(t, "taint", "node", nodeName, "cni.istio.io/not-ready:NoSchedule", "other:PreferNoSchedule")
	pods := s.both(t, "tainted")
	helm(t, true, "global.platform=k3s", "untaintNode=true", "nri.enabled=true")
	pod{"mesh", "tainted"}.held(t, "untolerated taint")
	taints, _ := live.taints()
	says(t, taints, "cni.istio.io/not-ready")

	startZtunnel(t)
	allCaptured(t, pods, map[pod]string{unguarded: "hello"})
	taints, _ = live.taints()
	says(t, taints, "[{other}]")
	says(t, Read(confDir+"/10-pods.conflist"), "istio-cni")
	says(t, operator(t, "doctor"), "No problems found.")
	uninstall(t, confDir+"/10-pods.conflist")
}

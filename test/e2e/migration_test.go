package e2e

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"istio-cni/pkg/netns"
	. "istio-cni/test/internal/fixture"
)

// precheck sets the scene: a release of another chart, and pods that are older than our agent.
func (s *story) precheck(t *testing.T) {
	for _, name := range []string{"mesh", "later"} {
		kubectl(t, "create", "namespace", name)
	}
	kubectl(t, "label", "namespace", "mesh", AmbientLabel+"=ambient")
	Run(t, nil, "", "helm", "install", "istio-cni", "testdata/istio", "-n", "istio-system")
	addViewer(t)
	s.server = pod{"default", "server"}.app(t, "").ready(t)
	s.member = pod{"later", "older"}.app(t, s.server)
	s.member.began(t, "hello")
	awaitRollout(t, "istio-cni-node")

	says(t, viewer(t, 0, "precheck", "--image", live.image), "helm upgrade istio-cni", live.image)
	// Another program's agent keeps no history of its node.
	says(t, viewer(t, 1, "status"), nodeName, "unknown")
}

// switchOver runs the commands of docs/migration.md. In sidecar mode the agent has no shared mount.
func (s *story) switchOver(t *testing.T) {
	upgrade := func(values string) {
		Run(t, nil, "", "helm", "upgrade", "istio-cni", chart, "-n", "istio-system", "--reset-then-reuse-values",
			"--set", values)
	}
	upgrade("cni.updateStrategy.type=OnDelete,pullPolicy=Never,cni.image=" + live.image)
	says(t, kubectl(t, "get", "pods", "-n", "istio-system", "-o", "jsonpath={..image}"), standin)
	kubectl(t, "delete", "pod", "-n", "istio-system", "-l", "k8s-app=istio-cni-node",
		"--field-selector", "spec.nodeName="+nodeName)
	operator(t, "doctor")
	upgrade("cni.updateStrategy.type=RollingUpdate")
	awaitRollout(t, "istio-cni-node")

	says(t, Read(dropInFile), "istio-cni")
	s.sidecar = pod{"default", "sidecar"}.sidecar(t, s.server)
	s.sidecar.began(t, viaEnvoy)
	says(t, operator(t, "status"), "default/sidecar sidecar captured")
	says(t, operator(t, "doctor"), "No problems found.")
}

// allRules returns the rules and sets of the node and of each pod, in all back ends.
func allRules(t *testing.T) string {
	sandboxes, err := filepath.Glob("/var/run/netns/*")
	Must(t, err)
	var rules strings.Builder
	for _, path := range append(sandboxes, "/proc/1/ns/net") {
		ns, err := netns.Open(path)
		Must(t, err)
		for _, command := range []string{"nft list tables", "iptables-nft-save", "iptables-legacy-save", "ipset save"} {
			rules.WriteString(Run(t, ns, "", strings.Fields(command)...))
		}
		ns.Close()
	}
	return rules.String()
}

const ourTable = "table inet istio-cni"

// tablesAreLocked checks that the kernel refuses to flush the table of each of this many pods.
func tablesAreLocked(t *testing.T, want int) {
	t.Helper()
	sandboxes, err := filepath.Glob("/var/run/netns/*")
	Must(t, err)
	locked := 0
	for _, path := range sandboxes {
		ns, err := netns.Open(path)
		Must(t, err)
		out := Command(ns, nil, "flush "+ourTable, "nft", "-f", "-")
		ns.Close()
		if strings.Contains(out.Stderr, "Operation not permitted") {
			locked++
		}
	}
	Must(t, Expect(locked == want, "%d tables are locked, want %d. Locking needs Linux 6.9.", locked, want))
}

// handBack starts from what Istio knows least: a drop-in file, and locked nftables tables.
func (s *story) handBack(t *testing.T) {
	followAgent(t)
	says(t, allRules(t), ourTable)
	says(t, Read(dropInFile), "istio-cni")
	tablesAreLocked(t, len([]pod{s.sidecar, s.ambient}))
	address := s.ambient.ready(t)
	traffic := []func(){
		s.sidecar.keepsGetting(t, address, sidecarToAmbient),
		s.ambient.keepsGetting(t, s.sidecar.ready(t), ambientToSidecar),
	}

	Run(t, nil, "", "helm", "rollback", "istio-cni", "1", "-n", "istio-system")
	awaitRollout(t, "istio-cni-node")
	rules := allRules(t)
	Must(t, Expect(!strings.Contains(rules, ourTable), "Istio would never remove our tables:\n%s", rules))
	ip := s.ambient.status(t).PodIP
	says(t, rules, "-A ISTIO_PRERT", "-A ISTIO_OUTPUT", "-A ISTIO_POSTRT", "add istio-inpod-probes-v4 "+ip)
	says(t, Read(usualConflist), "istio-cni")
	Must(t, Expect(Read(dropInFile) == "", "the drop-in file remains"))

	helm(t)
	bothCaptured(t, "nftables")
	for _, check := range traffic {
		check()
	}
	s.ambient.probesPassed(t)
}

// isClean checks that the primary config is as its owner wrote it, and that no drop-in or credential remains.
func isClean(t *testing.T, file, dropIn string) {
	t.Helper()
	Must(t, Expect(Read(dropIn) == "", "the drop-in file remains"))
	Must(t, Expect(Read(file) == conflist, "the conflist is %q", Read(file)))
	Must(t, Expect(Read("/var/run/istio-cni/istio-cni-kubeconfig") == "", "the kubeconfig remains"))
}

func (s *story) uninstall(t *testing.T) {
	followAgent(t)
	removeRelease(t, "istio-cni-node")
	isClean(t, usualConflist, dropInFile)
	after := pod{"mesh", "after"}.app(t, s.server)
	after.began(t, "hello")
	after.gets(t, s.ambient.ready(t), "ztunnel-in hello")
	remove(t, after, s.ambient, s.sidecar, s.member, s.ztunnel)
}

func (s *story) cleanUp(t *testing.T) {
	const platform = "global.platform=k3s"
	// The runtime must first stop requiring the gate.
	live.startContainerd(t, k3sConfDir, k3sBinDir, "")
	says(t, Read(k3sDropInFile), "istio-cni")
	breakAgent(t, platform)
	removeRelease(t, "istio-cni-node")
	stuck := pod{"mesh", "stuck"}.app(t, s.server)
	stuck.held(t, "istio-cni")

	startUpgrade(t, platform, "uninstaller.enabled=true")
	awaitRollout(t, "istio-cni-uninstall")
	isClean(t, k3sConflist, k3sDropInFile)
	_, err := os.Stat("/var/run/ztunnel/ztunnel.sock")
	Must(t, Expect(os.IsNotExist(err), "ztunnel's socket remains: %v", err))
	rules := allRules(t)
	Must(t, Expect(!strings.Contains(strings.ToLower(rules), "istio"), "rules remain:\n%s", rules))
	stuck.began(t, "hello")
	removeRelease(t, "istio-cni-uninstall")
}

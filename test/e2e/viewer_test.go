package e2e

import (
	"encoding/json"
	"os"
	"strings"
	"testing"

	. "istio-cni/test/internal/fixture"
)

const viewerKubeconfig = "/run/viewer.conf"

// viewerEnv is a laptop with the plugin on its PATH, whose user has the chart's viewer role and no other.
func viewerEnv() Env {
	return Env{
		"KUBECONFIG":   viewerKubeconfig,
		"KUBECACHEDIR": "/run/viewer-cache",
		"PATH":         Repo("bin") + ":" + os.Getenv("PATH"),
	}
}

// addViewer grants the role apart from the release, as docs/migration.md does before the switch.
func addViewer(t *testing.T) {
	role := Run(t, nil, "", "helm", "template", chart, "-n", "istio-system", "-s", "templates/viewer.yaml",
		"--set", "viewer.enabled=true",
		"--set-json", `viewer.subjects=[{"kind": "ServiceAccount", "namespace": "default", "name": "viewer"}]`)
	Run(t, nil, role, "kubectl", "apply", "-f", "-")
	kubectl(t, "create", "serviceaccount", "viewer")
	Write(t, viewerKubeconfig, Read(Kubeconfig))
	token := kubectl(t, "create", "token", "viewer")
	kubectl(t, "config", "--kubeconfig", viewerKubeconfig, "set-credentials", "c", "--token", token)
}

// viewer runs the kubectl plugin until it exits with this status.
func viewer(t *testing.T, status int, args ...string) string {
	t.Helper()
	return untilStatus(t, status, viewerEnv(), "", append([]string{"kubectl", "istio-cni"}, args...)...)
}

func (s *story) view(t *testing.T) {
	for _, action := range []string{"create pods --subresource=exec", "get secrets", "delete pods"} {
		canI := strings.Fields("kubectl auth can-i -n istio-system " + action)
		says(t, untilStatus(t, 1, viewerEnv(), "", canI...), "no")
	}
	forward := Command(nil, viewerEnv(), "", "kubectl", "port-forward", "-n", "istio-system", s.ztunnel.name, ":15000")
	says(t, forward.Stderr, "only to the pods of istio-cni-node")
	kubectl(t, "expose", "pod", "-n", s.ambient.namespace, s.ambient.name, "--port=80", "--target-port=8080")

	loggedBefore := Read(logs + "/containerd")
	for command, words := range map[string][]string{
		"status --all": {nodeName, "nftables", "default/sidecar", "mesh/ambient", "captured"},
		"doctor":       {"No problems found"},
		"report":       {"default/sidecar", "mesh/ambient"},

		"explain default/sidecar --to ambient.mesh:80":   {"15001", "Server: mesh/ambient Port: 8080", "15008"},
		"explain mesh/ambient --to default/sidecar:8080": {"15001", "Server: default/sidecar"},
		"explain mesh/ambient --to " + s.server:          {"15001"},

		"explain -f " + Repo("deploy/examples/sidecar.yaml"): {"sidecar", "15001"},
	} {
		says(t, viewer(t, 0, strings.Fields(command)...), words...)
		text := viewer(t, 0, strings.Fields(command+" -o json")...)
		Must(t, Expect(json.Valid([]byte(text)), "%s -o json prints %s", command, text))
	}
	says(t, viewer(t, 0, "annotate", "-f", Repo("deploy/examples/sidecar.yaml")), "k8s.v1.cni.cncf.io/networks")

	// The runtime logs an error if it is the one to end a port-forward's WebSocket. It has done so before this step,
	// for the agent that did not listen.
	logged := Read(logs + "/containerd")[len(loggedBefore):]
	Must(t, Expect(!strings.Contains(logged, "socket receive"), "a port-forward made containerd log:\n%s", logged))

	const archive = "/run/bundle.tar.gz"
	viewer(t, 0, "bundle", "--file", archive)
	contents := Run(t, nil, "", "tar", "-xzOf", archive)
	says(t, contents, "isDefaultGateway", "rules/mesh/ambient", "table inet istio-cni", "plugin installed")
	// Every token of a service account starts with the same encoded header.
	Must(t, Expect(!strings.Contains(contents, "eyJhbGciOi"), "the bundle holds a token"))

	kubectl(t, "label", "namespace", "later", AmbientLabel+"=ambiant")
	says(t, viewer(t, 1, "doctor"), "later", "ambiant")
	kubectl(t, "label", "namespace", "later", AmbientLabel+"-")
}

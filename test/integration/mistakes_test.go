package integration

import (
	"encoding/json"
	"errors"
	"os"
	"strings"
	"testing"

	. "istio-cni/test/internal/fixture"
)

// A team is a namespace with no label, on a node that runs an agent and ztunnel.
type team struct {
	viewer
	namespace string
}

func (m team) patch(field string, values Object) {
	m.node.API(m.node.T, "PATCH", "/api/v1/namespaces/"+m.namespace, Object{"metadata": Object{field: values}})
}

// blames expects explain, status and doctor to name the same cause and to fail, while the node stays healthy.
func (m team) blames(pod *Pod, check, cause string) {
	m.node.T.Helper()
	Eventually(m.node.T, soon, func() error {
		explained := m.run("explain %s", pod)
		return errors.Join(
			says(explained, 1, "Problem:", cause, "Run: kubectl "),
			Expect(!strings.Contains(explained.Stdout, "sidecar.istio.io/status"), "explain says %s", explained.Stdout),
			says(m.survey("status", m.namespace), 1, m.node.Name+" healthy", cause, "Kept out by a mistake: 1."),
			says(m.survey("doctor", m.namespace), 1, check, cause, "Run: kubectl "),
		)
	})
}

func (m team) isClean(pod *Pod, mode string) {
	m.node.T.Helper()
	Eventually(m.node.T, soon, func() error {
		return errors.Join(
			says(m.run("explain %s", pod), 0, "Mode: "+mode),
			says(m.survey("status", m.namespace), 0),
			says(m.survey("doctor", m.namespace), 0, "No problems found"),
		)
	})
}

// applyFix runs the command that explain gives, in a shell as a user would, and returns it.
func (m team) applyFix(pod *Pod) string {
	m.node.T.Helper()
	var ends []struct{ Mistakes []struct{ Fix string } }
	out := m.run("explain %s -o json", pod)
	Must(m.node.T, json.Unmarshal([]byte(out.Stdout), &ends))
	Must(m.node.T, Expect(len(ends) == 1 && len(ends[0].Mistakes) == 1, "want one mistake: %+v", out))
	_, command, _ := strings.Cut(ends[0].Mistakes[0].Fix, "Run: ")
	env := Env{"PATH": os.Getenv("PATH"), "KUBECONFIG": Kubeconfig, "KUBECACHEDIR": os.Getenv("KUBECACHEDIR")}
	Must(m.node.T, says(Command(nil, env, "", "sh", "-c", command), 0))
	return command
}

func newTeam(t *testing.T) team {
	n := newNode(t)
	meshNode(n)
	m := team{newViewer(n), n.Namespace(false)}
	// The fixture leaves the label there with no value, which is a mistake too.
	n.Label(m.namespace, false)
	return m
}

// deploy makes the Deployment web with these labels on itself, and a pod as its ReplicaSet would.
func (m team) deploy(labels Object) *Pod {
	n, app := m.node, Object{"app": "web"}
	template := Object{"metadata": Object{"labels": app}, "spec": Spec{}.Manifest()["spec"]}
	n.API(n.T, "POST", "/apis/apps/v1/namespaces/"+m.namespace+"/deployments", Object{
		"metadata": Object{"name": "web", "labels": labels},
		"spec":     Object{"selector": Object{"matchLabels": app}, "template": template},
	})
	pod := n.NewPod(m.namespace, Spec{Labels: Object{"app": "web", "pod-template-hash": "5d9c"}}).Add().Run()
	owner := Object{"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web-5d9c", "uid": "1", "controller": true}
	n.API(n.T, "PATCH", pod.Path(), Object{"metadata": Object{"ownerReferences": []Object{owner}}})
	return pod
}

func TestMistakeInANamespacesLabel(t *testing.T) {
	m := newTeam(t)
	pod := m.node.NewPod(m.namespace, Spec{}).Add().Run()
	optedOut := m.node.NewPod(m.namespace, Spec{Labels: Object{AmbientLabel: "none"}}).Add().Run()
	m.isClean(pod, "none")

	m.patch("labels", Object{AmbientLabel: "Ambient"})
	m.blames(pod, "misspelt-label", `"Ambient", which means nothing`)
	Must(t, says(m.run("explain %s", optedOut), 0, "Warning:"))
	m.applyFix(pod)
	m.isClean(pod, "ambient")

	m.patch("labels", Object{AmbientLabel: nil})
	m.patch("annotations", Object{AmbientLabel: "ambient"})
	m.blames(pod, "misspelt-label", "as an annotation")
	m.applyFix(pod)
	m.isClean(pod, "ambient")

	pod.Patch("annotations", Object{"ambient.istio.io/dns-captur": "false"})
	Must(t, errors.Join(
		says(m.run("explain %s", pod), 0, "Warning:", "Spell it ambient.istio.io/dns-capture"),
		says(m.survey("status", m.namespace), 0, "dns-captur, which means nothing"),
		says(m.survey("doctor", m.namespace), 1, "misspelt-annotation"),
	))
	m.applyFix(pod)
	m.isClean(pod, "ambient")
}

func TestMistakeThatLeavesAPodWithoutItsSidecar(t *testing.T) {
	m := newTeam(t)
	pod := m.deploy(nil)
	m.node.NewPod(m.namespace, Spec{Labels: Object{"sidecar.istio.io/inject": "false"}}).Add().Run()
	// The webhook has no rules, so the API server never calls it.
	m.node.API(t, "POST", "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations", Object{
		"metadata": Object{"name": m.namespace},
		"webhooks": []Object{{
			"name": "namespace.sidecar-injector.istio.io", "sideEffects": "None", "admissionReviewVersions": []string{"v1"},
			"clientConfig": Object{"service": Object{"namespace": m.namespace, "name": "istiod"}},
			"namespaceSelector": Object{"matchLabels": Object{
				"istio-injection": "enabled", "kubernetes.io/metadata.name": m.namespace,
			}},
		}},
	})

	m.patch("labels", Object{"istio.io/rev": "1-22"})
	m.blames(pod, "not-injected", "istio.io/rev=1-22 asks for one, but no injector's webhook")
	m.applyFix(pod)

	// No controller runs here, so the pod stays, and is now older than the label.
	m.blames(pod, "not-injected", "older than the label")
	Must(t, says(m.run("explain %s", pod), 1, "Run: kubectl rollout restart deployment/web -n "+m.namespace))
}

func TestMistakeOfALabelOnAWorkload(t *testing.T) {
	m := newTeam(t)
	pod := m.deploy(Object{AmbientLabel: "ambient"})
	m.blames(pod, "workload-label", "not on its pod template")
	Must(t, says(m.run("explain deploy/web -n %s", m.namespace), 1, "not on its pod template"))
	Must(t, contains(m.applyFix(pod), "kubectl patch deployment/web"))
	m.isClean(pod, "none")

	m.node.API(t, "PATCH", "/apis/rbac.authorization.k8s.io/v1/clusterroles/"+m.name, Object{"rules": []Object{
		{"apiGroups": []string{""}, "resources": []string{"pods", "namespaces", "nodes"}, "verbs": []string{"get", "list"}},
		{"apiGroups": []string{"apps"}, "resources": []string{"daemonsets"}, "verbs": []string{"list"}},
	}})
	const unread = "checked: mutatingwebhookconfigurations, deployments, statefulsets, cronjobs, jobs"
	Eventually(t, soon, func() error {
		return errors.Join(
			says(m.run("explain %s", pod), 0, unread),
			says(m.survey("status", m.namespace), 0, unread),
			says(m.survey("doctor", m.namespace), 0, unread),
		)
	})
}

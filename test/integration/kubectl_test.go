package integration

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"

	. "istio-cni/test/internal/fixture"
)

// A viewer is a user who has the chart's viewer roles, and nothing else.
type viewer struct {
	node *Node
	name string
}

// newViewer also gives the DaemonSet the settings that the fixture gives its agents.
func newViewer(n *Node) viewer {
	v := viewer{n, "viewer-" + n.Name}
	n.ServePortForwards()
	n.API(n.T, "POST", "/api/v1/namespaces/"+n.System+"/configmaps",
		Object{"metadata": Object{"name": "istio-cni-config"}, "data": Object{"AMBIENT_ENABLED": "true"}})
	envFrom := []Object{{"configMapRef": Object{"name": "istio-cni-config"}}}
	n.API(n.T, "PATCH", n.DaemonSet(), Object{"spec": Object{"template": Object{"spec": Object{
		"containers": []Object{{"name": "install-cni", "image": "x", "envFrom": envFrom}},
	}}}})

	roles := Run(n.T, nil, "", "helm", "template", "istio-cni", chart, "-n", n.System, "-s", "templates/viewer.yaml",
		"--set", "viewer.enabled=true,viewer.subjects[0].kind=User,viewer.subjects[0].name="+v.name)
	// Tests share the cluster, so each has roles of its own.
	Run(n.T, nil, strings.ReplaceAll(roles, "istio-cni-viewer", v.name), "kubectl", "create", "-f", "-")
	Eventually(n.T, soon, func() error {
		return errors.Join(says(v.kubectl("auth can-i list pods -A"), 0),
			says(v.kubectl("auth can-i create pods --subresource portforward -n "+n.System), 0))
	})
	return v
}

// kubectl runs the real one, which finds the plugin on its path.
func (v viewer) kubectl(line string) Output {
	env := Env{"PATH": Repo("bin"), "KUBECONFIG": Kubeconfig, "KUBECACHEDIR": os.Getenv("KUBECACHEDIR")}
	return Command(nil, env, "", strings.Fields("kubectl "+line+" --as "+v.name)...)
}

func (v viewer) run(format string, args ...any) Output {
	return v.kubectl("istio-cni " + fmt.Sprintf(format, args...) + " --istio-namespace " + v.node.System)
}

// survey keeps to the test's own node and namespace.
func (v viewer) survey(command, namespace string) Output {
	return v.run("%s --node %s -n %s", command, v.node.Name, namespace)
}

// expose makes a Service whose port 80 leads to the pods' 8080, and returns its address.
func expose(n *Node, name string, pods ...*Pod) (clusterIP netip.Addr) {
	namespace := pods[0].Namespace
	var service struct {
		Spec struct{ ClusterIP netip.Addr }
	}
	Must(n.T, n.Try("POST", "/api/v1/namespaces/"+namespace+"/services", Object{
		"metadata": Object{"name": name}, "spec": Object{"ports": []Object{{"name": "http", "port": 80}}},
	}, &service))
	var endpoints []Object
	for _, pod := range pods {
		ref := Object{"kind": "Pod", "namespace": namespace, "name": pod.Name}
		endpoints = append(endpoints, Object{"addresses": pod.IPs, "targetRef": ref})
	}
	n.API(n.T, "POST", "/apis/discovery.k8s.io/v1/namespaces/"+namespace+"/endpointslices", Object{
		"metadata":    Object{"name": name, "labels": Object{"kubernetes.io/service-name": name}},
		"addressType": "IPv4", "ports": []Object{{"name": "http", "port": 8080}}, "endpoints": endpoints,
	})
	return service.Spec.ClusterIP
}

func TestKubectlCallsAnOldAgentUnknown(t *testing.T) {
	n := newNode(t).UseBuild(Released(t, "9821cdd"))
	_, _, pod := meshNode(n)
	v := newViewer(n)
	Must(t, errors.Join(
		says(v.survey("status", pod.Namespace), 1, n.Name+" unknown", "too old", pod.String()+" "+n.Name+" ambient unknown"),
		says(v.survey("report", pod.Namespace), 1, "history of 1 node does not cover"),
		says(v.run("explain %s --to web.%s:80", pod, pod.Namespace), 2, "has no Service web"),
		says(v.run("explain %s --to %s:80", pod, expose(n, "web", pod)), 1, "Service: web.", "Would land on: 15001"),
		says(v.kubectl("auth can-i create pods --subresource exec -n "+n.System), 1, "no"),
		says(viewer{n, "stranger"}.survey("status", pod.Namespace), 2, "forbidden", "istio-cni-viewer"),
	))

	// Other tests' pods decide precheck's status.
	out := v.run("precheck --image new/install-cni:2")
	Must(t, contains(out.Stdout, "NATIVE_NFTABLES is unset", "-n "+n.System+" daemonset/istio-cni-node install-cni=new/"))

	n.API(t, "DELETE", "/apis/rbac.authorization.k8s.io/v1/namespaces/"+n.System+"/rolebindings/"+v.name, nil)
	Eventually(t, soon, func() error {
		return says(v.survey("status", pod.Namespace), 2, "pods/portforward", "istio-cni-viewer")
	})
}

func TestKubectlAsAViewer(t *testing.T) {
	n := newNode(t)
	agent, z, client := meshNode(n)
	shop := client.Namespace
	sidecar := n.NewPod(shop, Spec{Sidecar: true, Annotations: Object{traffic + "excludeInboundPorts": "8080"}})
	bypassed := n.NewPod(shop, Spec{Annotations: Object{"ambient.istio.io/bypass-inbound-capture": "true"}})
	plain := n.NewPod(shop, Spec{Labels: Object{AmbientLabel: "none"}})
	for _, pod := range []*Pod{sidecar, bypassed, plain} {
		pod.Add().Run()
	}
	expose(n, "web", sidecar, bypassed, plain)
	v := newViewer(n)
	Eventually(t, soon, func() error { return says(v.survey("status", shop), 0, "Captured: 3 of 3 mesh pods") })
	Must(t, errors.Join(
		says(v.survey("status --all", shop), 0, n.Name+" healthy", "nftables", "exempt:", plain.String()),
		says(v.survey("doctor", shop), 0, "No problems found"),
		says(v.survey("report", shop), 0, "No gap was seen in 3 mesh pods", "exempt:"),
		says(v.run("explain %s", sidecar), 0, "Mode: sidecar", "State: captured"),
		says(v.run("explain %s --to web:80", client), 0, "Lands on: 15001", "Server: "+sidecar.String(),
			`excludeInboundPorts: "8080"`, "Server: "+bypassed.String(), "15008", "Server: "+plain.String()),
		says(v.run("explain %s --to %s:80", plain, client.IPs[0]), 0, "Server: "+client.String(), "Lands on: 15006"),
	))

	plain.Patch("labels", Object{"istio.io/dataplane_mode": "ambient"})
	flush(t, client.NS)
	Eventually(t, afterSweep, enrolled(client, z))
	Eventually(t, soon, func() error { return says(v.survey("report", shop), 1, "GAP IN", client.String()+" missing") })
	Must(t, says(v.survey("doctor", shop), 1, "misspelt-label "+plain.String()))

	file := t.TempDir() + "/bundle.tar.gz"
	Must(t, says(v.run("bundle --node %s --file %s", n.Name, file), 0, "the files of 1 of 1 node"))
	text := Run(t, nil, "", "tar", "-xzOf", file)
	Must(t, errors.Join(
		contains(Run(t, nil, "", "tar", "-tzf", file), "0001/rules.txt", "0001/configs.txt", "0001/log.txt"),
		contains(text, "table inet istio-cni", `"bridge"`), Expect(!strings.Contains(text, "eyJ"), "it has a token"),
	))

	agent.Kill()
	Must(t, says(v.survey("status", shop), 1, n.Name+" unknown", "Captured: 0 of 3"))
}

func TestKubectlBlamesTheRightParty(t *testing.T) {
	n := newNode(t)
	_, z, pod := meshNode(n)
	shop, v := pod.Namespace, newViewer(n)
	held := n.NewPod(shop, Spec{Sidecar: true, Annotations: Object{traffic + "includeOutboundPorts": "80;443"}})
	refused(t, held.Call(Call{}), 7, "80;443")
	Eventually(t, soon, func() error {
		return errors.Join(
			says(v.survey("status", shop), 0, n.Name+" healthy", held.String()+" "+n.Name+" sidecar waiting", "80;443"),
			says(v.survey("doctor", shop), 1, "held "+held.String(), "found 1 problem."),
			says(v.survey("report", shop), 0, held.String()+" "+n.Name+" sidecar waiting"),
			says(v.run("explain %s", held), 1, "State: waiting", "80;443"),
		)
	})

	beforeLeaving := time.Now().Format(time.RFC3339Nano)
	pod.Patch("labels", Object{AmbientLabel: "none"})
	Eventually(t, soon, func() error { return says(v.survey("report", shop), 1, pod.String()+" left") })
	pod.Patch("labels", Object{AmbientLabel: nil})
	Eventually(t, soon, enrolled(pod, z))
	Must(t, says(v.survey("report -o html", shop), 1, "Not clean", "<td>"+pod.String()+"</td><td>left</td>"))
	Must(t, says(v.survey("report --until "+beforeLeaving, shop), 0, "No gap was seen"))

	nothing := Object{traffic + "includeInboundPorts": "", traffic + "includeOutboundIPRanges": ""}
	bypassed := n.NewPod(shop, Spec{Sidecar: true, Annotations: nothing}).Add().Run()
	Eventually(t, soon, func() error {
		return errors.Join(
			says(v.survey("status", shop), 1, n.Name+" healthy", bypassed.String()+" "+n.Name+" sidecar bypassed"),
			says(v.survey("doctor", shop), 1, "bypassed "+bypassed.String()),
			says(v.survey("report", shop), 1, bypassed.String()+" bypassed"),
			says(v.run("explain %s", bypassed), 1, "State: bypassed"),
		)
	})
}

func TestKubectlReportsOnANodeThatHasGone(t *testing.T) {
	n := newNode(t)
	agent, z, pod := meshNode(n)
	v := newViewer(n)
	flush(t, pod.NS)
	Eventually(t, afterSweep, hasEvent(pod, "Healed"))
	Eventually(t, soon, enrolled(pod, z))
	agent.Stop()
	gap := pod.String() + " missing"
	Must(t, says(v.survey("report", pod.Namespace), 1, "as stored at", gap, pod.String()+" "+n.Name+" ambient unknown"))

	n.API(t, "DELETE", "/api/v1/nodes/"+n.Name, nil)
	Must(t, errors.Join(
		says(v.survey("report --since 1w", pod.Namespace), 1, "gone; as stored at", gap, "1 of 1 mesh pod", "its removal"),
		says(v.survey("status", pod.Namespace), 2, "has no node"),
	))
}

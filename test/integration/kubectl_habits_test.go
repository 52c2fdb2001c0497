package integration

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	. "istio-cni/test/internal/fixture"
)

// omits fails if the output has one of the words.
func omits(out Output, words ...string) (err error) {
	for _, word := range words {
		err = errors.Join(err, Expect(!strings.Contains(out.Stdout, word), "%q is in:\n%s", word, out.Stdout))
	}
	return err
}

func printsOnly(out Output, status int, want string) error {
	return Expect(out.Status == status && out.Stdout == want, "want status %d and %q: %+v", status, want, out)
}

// addWorkload makes an object of apps or batch that selects the pods with this value of the label app.
func addWorkload(n *Node, namespace, resource, name, app string, owners ...Object) {
	template := Spec{Labels: Object{"app": app}}.Manifest()
	spec := Object{
		"selector": Object{"matchLabels": Object{"app": app}},
		"template": Object{"metadata": template["metadata"], "spec": template["spec"]},
	}
	group := "apps"
	if resource == "jobs" {
		group, spec["manualSelector"], template["spec"].(Object)["restartPolicy"] = "batch", true, "Never"
	}
	n.API(n.T, "POST", "/apis/"+group+"/v1/namespaces/"+namespace+"/"+resource,
		Object{"metadata": Object{"name": name, "ownerReferences": owners}, "spec": spec})
}

func TestKubectlTakesNamesSelectorsAndFormats(t *testing.T) {
	n := newNode(t)
	_, z, client := meshNode(n)
	shop := client.Namespace
	web := n.NewPod(shop, Spec{Name: "web-1", Labels: Object{"app": shop}}).Add().Run()
	Eventually(t, soon, enrolled(web, z))
	v := newViewer(n)
	for _, resource := range []string{"deployments", "statefulsets", "daemonsets", "replicasets"} {
		addWorkload(n, shop, resource, "web", shop)
	}
	addWorkload(n, shop, "deployments", "idle", "idle")
	jobSpec := Object{"template": Object{"spec": Spec{Fields: Object{"restartPolicy": "Never"}}.Manifest()["spec"]}}
	cron := n.API(t, "POST", "/apis/batch/v1/namespaces/"+shop+"/cronjobs", Object{
		"metadata": Object{"name": "web"}, "spec": Object{"schedule": "@daily", "jobTemplate": Object{"spec": jobSpec}},
	})
	addWorkload(n, shop, "jobs", "web", shop,
		Object{"apiVersion": "batch/v1", "kind": "CronJob", "name": "web", "uid": cron.UID, "controller": true})
	in := func(line string) Output { return v.run("%s -n %s", line, shop) }

	for _, name := range []string{
		"web-1", "po/web-1", "pods/web-1", web.String(), shop + "/deploy/web", "deployment.apps/web", "sts/web",
		"daemonset.v1.apps/web", "rs/web", "job.batch/web", "cj/web", "-l app=" + shop, "pod web-1", "deploy web",
	} {
		Must(t, printsOnly(in("status -o name "+name), 0, "pod/web-1\n"))
		Must(t, printsOnly(in("explain -o name "+name), 0, "pod/web-1\n"))
	}
	expose(n, "web", web)
	for _, target := range []string{
		"svc/web:80", "service/web:http", shop + "/svc/web:80", "web-1.web." + shop + ".svc.cluster.local:8080",
	} {
		Must(t, says(in("explain "+client.Name+" --to "+target), 0, "Server: "+web.String()+" Port: 8080"))
	}
	// Other tests' nodes have no agent in this namespace, and would be unknown if they were asked.
	Must(t, errors.Join(
		says(in("status"), 0, "Captured: 2 of 2 mesh pods, on 1 node."),
		says(v.run("status -n default -A -l app=%s -o wide", shop), 0, "ZTUNNELS", web.UID, "1 of 1 mesh pod, on 1 node."),
		says(v.survey("doctor -o yaml", shop), 0, "[]"),
		says(in("status -o yaml"), 0, "healthy: true", "name: web-1"),
		printsOnly(in("explain pod/web-1 -o jsonpath={[0].state}"), 0, "captured"),
		says(in("explain "+client.Name+" --to deploy/web:80"), 0, "Server: "+web.String()),
		says(in("status deploy/idle"), 2, "has no pod that runs"),
		says(in("status deploy/wob"), 2, "has no deployment "+shop+"/wob"),
		says(in("status svc/web"), 2, "TYPE/NAME of a pod or a workload"),
		says(in("explain -l app=wob"), 2, "has no pod that runs"),
		says(in("explain deploy/web "+client.Name+" --to web:80"), 2, "one client"),
		says(in("status -l app=wob"), 2, "has no pod that runs"),
		says(in("status -l app=(("), 2, "-l"),
		says(in("status -o jsonpath={.a"), 2, "unclosed"),
		says(v.run("version --node %s", n.Name), 0, "Client:", "on "+n.Name),
		says(viewer{n, "stranger"}.run("version --client"), 0, "Client:"),
	))

	// This is what kubectl get pod -o name | xargs does, with a pod that has finished among them.
	done := n.NewPod(shop, Spec{})
	n.API(t, "PATCH", done.Path()+"/status", Object{"status": Object{"phase": "Succeeded"}})
	names := v.kubectl("get pod -o name -n " + shop).Stdout
	Must(t, says(in("status "+names), 0, "Captured: 2 of 2", done.String()+" has finished"))
	Must(t, says(in("explain "+names), 0, "Pod: "+client.String(), "Pod: "+web.String(), done.String()+" has finished"))

	n.API(t, "POST", "/api/v1/namespaces", Object{"metadata": Object{"name": "job"}})
	n.NewPod("job", Spec{Name: "web"}).Add().Run()
	Must(t, errors.Join(
		says(v.run("explain job/web"), 0, "Pod: job/web"), says(in("explain job/web"), 0, "Pod: "+web.String()),
	))

	// One replica's mistake is the workload's, and no concern of a selection without it.
	stray := n.NewPod("job", Spec{Labels: Object{"app": "web", AmbientLabel: "ambeint"}}).Add().Run()
	n.NewPod("job", Spec{Name: "good", Labels: Object{"app": "web", "good": "yes"}}).Add().Run()
	addWorkload(n, "job", "deployments", "web", "web")
	n.API(t, "PATCH", "/apis/apps/v1/namespaces/job/deployments/web",
		Object{"metadata": Object{"labels": Object{AmbientLabel: "ambient"}}})
	Must(t, errors.Join(
		says(v.run("explain job/deploy/web"), 1, "Found 2 pods", "Pod: "+stray.String()),
		printsOnly(v.run("doctor -n job -l app=web -o name"), 1, "pod/"+stray.Name+"\n"),
		printsOnly(v.run("doctor job/deploy/web -o name"), 1, "pod/"+stray.Name+"\n"),
		says(v.run("doctor job/good"), 0, "No problems found"),
		says(v.run("explain job/good %s", stray), 1, "Pod: job/good", "which means nothing"),
		says(v.survey("doctor", "job"), 1, "workload-label"),
		says(v.survey("doctor -l good", "job"), 0, "No problems found"),
	))

	flush(t, client.NS)
	report := "report --node " + n.Name
	Eventually(t, afterSweep, func() error { return printsOnly(in(report+" -o name"), 1, "pod/"+client.Name+"\n") })
	selected := in(report + " -l app=" + shop)
	Must(t, errors.Join(says(selected, 0, "in 1 mesh pod", "histories hold no labels"), omits(selected, client.String())))
}

func TestKubectlWaitsForTheNewAgent(t *testing.T) {
	n := newNode(t)
	agent, _, pod := meshNode(n)
	v := newViewer(n)
	Must(t, says(v.survey("status --wait", pod.Namespace), 0, "Captured: 1 of 1"))

	// The test plays the DaemonSet's controller.
	agentPod := "/api/v1/namespaces/" + n.System + "/pods/istio-cni-node-" + n.Name
	setGeneration := func(generation string) {
		n.API(t, "PATCH", agentPod, Object{"metadata": Object{"labels": Object{"pod-template-generation": generation}}})
	}
	setGeneration("1")
	Must(t, errors.Join(
		says(v.survey("status", pod.Namespace), 0),
		says(v.survey("status --wait --timeout 1s", pod.Namespace), 1, n.Name+" healthy", "new agent does not yet answer"),
	))

	agent.Stop()
	setGeneration(n.API(t, "GET", n.DaemonSet(), nil).Annotations["deprecated.daemonset.template.generation"])
	Must(t, errors.Join(
		says(v.survey("status --wait --timeout 0s", pod.Namespace), 1, n.Name+" unknown"),
		printsOnly(v.survey("status -w --timeout 3s -o jsonpath={.healthy}", pod.Namespace), 1, "false"),
		says(v.run("version --node %s", n.Name), 1, "Agent: unknown"),
	))
	waited := make(chan Output, 1)
	go func() { waited <- v.survey("status -w --wait", pod.Namespace) }()
	time.Sleep(time.Second)
	n.StartAgent()
	Must(t, says(<-waited, 0, n.Name+" healthy", "Captured: 1 of 1"))
}

func TestKubectlAsATenant(t *testing.T) {
	n := newNode(t)
	_, _, pod := meshNode(n)
	shop, v := pod.Namespace, viewer{n, "tenant-" + n.Name}
	waiting := n.NewPod(shop, Spec{})
	grant := func(resource string) {
		for _, line := range []string{
			"create role %[1]s -n %[2]s --verb get,list --resource %[1]s",
			"create rolebinding %[1]s -n %[2]s --role %[1]s --user " + v.name,
		} {
			Run(t, nil, "", strings.Fields("kubectl "+fmt.Sprintf(line, resource, shop))...)
		}
	}
	const notAsked = "no agent was asked"
	grant("pods")
	Eventually(t, soon, func() error { return says(v.run("explain %s", pod), 1, "Mode: ambient", notAsked) })
	Must(t, errors.Join(
		says(v.run("explain pod/%s -n %s", waiting.Name, shop), 1, "Mode: unknown", "namespace's labels", notAsked),
		says(v.run("status -n %s", shop), 1, pod.String()+" "+n.Name+" ambient unknown", notAsked),
		printsOnly(v.run("status %s -o jsonpath={.healthy}", pod), 1, "false"),
		says(v.run("status -n %s --wait", shop), 2, notAsked),
		says(v.run("status -A"), 2, "forbidden"),
		says(v.run("explain %s --to %[1]s:80", pod), 1, notAsked, "no agent has confirmed"),
		says(v.run("explain %s --to 192.0.2.7:80", pod), 1, "Verdict: undecided", "only the client is traced"),
	))
	grant("namespaces")
	Eventually(t, soon, func() error {
		return says(v.run("explain %s", waiting), 1, "Mode: ambient", "the namespace label", notAsked)
	})
}

func TestKubectlCompletes(t *testing.T) {
	n := newNode(t)
	pod, links := ambientPod(n), t.TempDir()
	Must(t, os.Symlink(Repo("bin/kubectl-istio_cni"), links+"/kubectl_complete-istio_cni"))
	env := Env{"PATH": Repo("bin") + ":" + links, "KUBECONFIG": Kubeconfig, "KUBECACHEDIR": os.Getenv("KUBECACHEDIR")}
	for typed, want := range map[string]string{
		"sta":                                   "status",
		"status -o ya":                          "yaml",
		"doctor -n " + pod.Namespace[:1]:        pod.Namespace,
		"report --node " + n.Name[:1]:           n.Name,
		"explain " + pod.Namespace + "/":        pod.String(),
		"status -n " + pod.Namespace + " p":     pod.Name,
		"explain -n " + pod.Namespace + " po/p": "po/" + pod.Name,
	} {
		Must(t, says(Command(nil, env, "", strings.Fields("kubectl __complete istio-cni "+typed)...), 0, want))
	}
	Must(t, says(Command(nil, env, "", "kubectl", "istio-cni", "completion", "bash"), 0, "bash completion"))
}

package e2e

import (
	"fmt"
	"strconv"
	"strings"
	"testing"
	"time"

	. "istio-cni/test/internal/fixture"
)

// template returns a pod template whose label app is the name.
func template(name string, annotations, spec Object) Object {
	spec["terminationGracePeriodSeconds"], spec["automountServiceAccountToken"] = 2, false
	return Object{"metadata": Object{"labels": Object{"app": name}, "annotations": annotations}, "spec": spec}
}

// workload returns a DaemonSet or a Deployment.
func workload(name string, annotations, spec Object) Object {
	return Object{"metadata": Object{"name": name}, "spec": Object{
		"selector": Object{"matchLabels": Object{"app": name}}, "template": template(name, annotations, spec),
	}}
}

// runOrdinaryWork runs a Job to its end and rolls a Deployment, in each mode, and then removes them.
func runOrdinaryWork(t *testing.T, server string) {
	const timeout = "--timeout=2m"
	modes := []struct {
		namespace, reply string
		annotations      Object
		inject           func(spec Object) Object
	}{
		{ambientNamespace, viaZtunnel, nil, func(spec Object) Object { return spec }},
		{plainNamespace, viaEnvoy, injected, withSidecar},
	}
	for _, m := range modes {
		// A pod whose only connection is not captured fails its Job.
		once := Object{"restartPolicy": "Never", "containers": []Object{container("app", "expect", server, m.reply)}}
		live.API(t, "POST", "/apis/batch/v1/namespaces/"+m.namespace+"/jobs", Object{
			"metadata": Object{"name": "batch"},
			"spec": Object{
				"completions": 4, "parallelism": 4, "backoffLimit": 0,
				"template": template("batch", m.annotations, m.inject(once)),
			},
		})
		web := workload("web", m.annotations, m.inject(Object{"containers": []Object{container("app", "app", server)}}))
		web["spec"].(Object)["replicas"] = 2
		web["spec"].(Object)["strategy"] = Object{"rollingUpdate": Object{"maxSurge": 2}}
		live.API(t, "POST", "/apis/apps/v1/namespaces/"+m.namespace+"/deployments", web)
	}
	for _, m := range modes {
		kubectl(t, "rollout", "status", "-n", m.namespace, "deploy/web", timeout)
		kubectl(t, "rollout", "restart", "-n", m.namespace, "deploy/web")
	}
	for _, m := range modes {
		kubectl(t, "wait", "-n", m.namespace, "job/batch", "--for=condition=Complete", timeout)
		kubectl(t, "rollout", "status", "-n", m.namespace, "deploy/web", timeout)
		for _, p := range awaitPods(t, m.namespace, "app=web", 2) {
			p.began(t, m.reply)
		}
		kubectl(t, "delete", "-n", m.namespace, "job/batch", "deploy/web")
	}
	for _, m := range modes {
		awaitPods(t, m.namespace, "app in (batch, web)", 0)
	}
}

func awaitPods(t *testing.T, namespace, labels string, count int) (pods []pod) {
	t.Helper()
	Eventually(t, patience, func() error {
		pods = listPods(t, namespace, labels, "")
		return Expect(len(pods) == count, "%s has the pods %v, want %d", namespace, pods, count)
	})
	return pods
}

// alarms are the ways in which the agents tell an operator that a pod ran without its rules.
type alarms struct {
	warnings []string
	repairs  float64
	report   Output
}

func readAlarms(t *testing.T, nodes []string) (a alarms) {
	for _, node := range nodes {
		var metrics string
		Eventually(t, 30*time.Second, func() error {
			metrics = kubectl(t, "get", "--raw", agentOn(t, node).path()+":15014/proxy/metrics")
			return Expect(strings.Contains(metrics, "\nistio_cni_pending_writes 0\n"), "%s has Events to send", node)
		})
		a.repairs += sum(t, metrics, "istio_cni_repairs_total") + sum(t, metrics, "istio_cni_repair_pods_repaired_total")
	}
	var events struct {
		Items []struct {
			Reason, Message, ReportingComponent string
			Source                              struct{ Component string }
			InvolvedObject                      struct{ Name string }
		}
	}
	Must(t, live.Try("GET", "/api/v1/events?fieldSelector=type=Warning", nil, &events))
	for _, e := range events.Items {
		if strings.Contains(e.Source.Component+e.ReportingComponent, "istio-cni") {
			a.warnings = append(a.warnings, fmt.Sprintf("%s %s: %s", e.Reason, e.InvolvedObject.Name, e.Message))
		}
	}
	a.report = Command(nil, nil, "", Repo("bin/kubectl-istio_cni"), "report")
	return a
}

// sum adds up the samples of one metric.
func sum(t *testing.T, metrics, name string) (total float64) {
	for line := range strings.Lines(metrics) {
		if fields := strings.Fields(line); strings.HasPrefix(line, name+"{") {
			value, err := strconv.ParseFloat(fields[len(fields)-1], 64)
			Must(t, err)
			total += value
		}
	}
	return total
}

func expectNoAlarm(t *testing.T, nodes []string) {
	t.Helper()
	a := readAlarms(t, nodes)
	quiet := len(a.warnings) == 0 && a.repairs == 0 && a.report.Status == 0
	Must(t, Expect(quiet, "there is a false alarm: %+v", a))
	says(t, a.report.Stdout, nodes...)
}

func expectEachAlarm(t *testing.T, nodes []string) {
	t.Helper()
	Eventually(t, 30*time.Second, func() error {
		a := readAlarms(t, nodes)
		repaired := strings.Contains(strings.Join(a.warnings, "\n"), "Repaired early")
		return Expect(repaired && a.repairs > 0 && a.report.Status == 1, "a leak did not raise each alarm: %+v", a)
	})
}

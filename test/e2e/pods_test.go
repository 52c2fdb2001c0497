package e2e

import (
	"context"
	"encoding/json"
	"errors"
	"net/url"
	"os/exec"
	"path"
	"strings"
	"testing"
	"time"

	. "istio-cni/test/internal/fixture"
)

// patience allows for the kubelet's pauses between attempts.
const patience = 2 * time.Minute

type pod struct{ namespace, name string }

func (p pod) path() string { return "/api/v1/namespaces/" + p.namespace + "/pods/" + p.name }

func container(name string, args ...string) Object {
	return Object{"name": name, "image": standin, "imagePullPolicy": "Never", "args": args}
}

func (p pod) create(t T, annotations, spec Object) pod {
	spec["terminationGracePeriodSeconds"], spec["automountServiceAccountToken"] = 2, false
	metadata := Object{"name": p.name, "labels": Object{"app": p.name}, "annotations": annotations}
	// A new namespace has no service account for a moment.
	Eventually(t, patience, func() error {
		return live.Try("POST", path.Dir(p.path()), Object{"metadata": metadata, "spec": spec}, nil)
	})
	return p
}

// app creates a pod that connects to the target before it does anything else, and has a health probe.
func (p pod) app(t T, target string) pod { return p.create(t, nil, appSpec(target)) }

func appSpec(target string) Object {
	app := container("app", "app", target)
	app["readinessProbe"] = Object{
		"httpGet": Object{"port": 8081}, "periodSeconds": 1, "failureThreshold": 1, "timeoutSeconds": 5,
	}
	// The kubelet reports the pod's address only after this hook. So no repair can come before the
	// first connection, and a pod that nothing guards leaks every time.
	app["lifecycle"] = Object{"postStart": Object{"exec": Object{"command": []string{"/standin", "await"}}}}
	return Object{"containers": []Object{app}}
}

// onNode leaves the scheduler only this node for a pod.
func onNode(name string, spec Object) Object {
	spec["nodeSelector"] = Object{"kubernetes.io/hostname": name}
	return spec
}

// sidecar is app for an injected pod.
func (p pod) sidecar(t T, target string) pod {
	return p.create(t, injected, withSidecar(Object{"containers": []Object{container("app", "app", target)}}))
}

// injected holds the annotations of a pod with a sidecar.
var injected = Object{"sidecar.istio.io/status": "{}"}

// withSidecar adds what Istio injects. The validation exits with 126 unless the rules are there.
func withSidecar(spec Object) Object {
	validation, proxy := container("istio-validation", "validate"), container("istio-proxy", "proxy", "sidecar")
	validation["securityContext"] = Object{"runAsUser": 1337, "runAsGroup": 1337}
	proxy["securityContext"], proxy["restartPolicy"] = validation["securityContext"], "Always"
	proxy["startupProbe"] = Object{"tcpSocket": Object{"port": 15021}, "periodSeconds": 1, "failureThreshold": 60}
	spec["initContainers"] = []Object{validation, proxy}
	return spec
}

func startZtunnel(t T) pod { return pod{"istio-system", "ztunnel"}.create(t, nil, ztunnelSpec()) }

func ztunnelSpec() Object {
	const dir = "/var/run/ztunnel"
	z := container("ztunnel", "ztunnel")
	z["volumeMounts"] = []Object{{"name": "socket", "mountPath": dir}}
	z["securityContext"] = Object{
		"runAsUser": 0, "runAsGroup": 1337,
		"capabilities": Object{"drop": []string{"ALL"}, "add": []string{"NET_ADMIN", "NET_RAW", "SYS_ADMIN"}},
	}
	return Object{
		"containers":  []Object{z},
		"tolerations": []Object{{"operator": "Exists"}},
		"volumes":     []Object{{"name": "socket", "hostPath": Object{"path": dir, "type": "DirectoryOrCreate"}}},
	}
}

type status struct {
	Phase, PodIP          string
	InitContainerStatuses []containerStatus
	ContainerStatuses     []containerStatus
}

type containerStatus struct {
	ContainerID  string
	Ready        bool
	RestartCount int
}

func (p pod) status(t T) status {
	var object struct{ Status status }
	Must(t, live.Try("GET", p.path(), nil, &object))
	return object.Status
}

// ready waits for the pod, and returns the address of its application.
func (p pod) ready(t T) (address string) {
	t.Helper()
	Eventually(t, patience, func() error {
		s := p.status(t)
		address = s.PodIP + ":8080"
		ready := len(s.ContainerStatuses) > 0 && s.ContainerStatuses[0].Ready
		return Expect(ready, "%v is not ready: %+v %s", p, s, p.events(t))
	})
	return address
}

// began checks the reply to the pod's very first connection, and that its validation never failed.
func (p pod) began(t *testing.T, want string) {
	t.Helper()
	p.ready(t)
	var first string
	Eventually(t, patience, func() error {
		first = kubectl(t, "logs", "-n", p.namespace, p.name, "-c", "app")
		return Expect(first != "", "%v has logged nothing", p)
	})
	Must(t, Expect(first == want, "the first connection of %v got %q, want %q", p, first, want))
	for _, init := range p.status(t).InitContainerStatuses {
		Must(t, Expect(init.RestartCount == 0, "an init container of %v failed %d times", p, init.RestartCount))
	}
}

// gets waits until a new connection from the pod gets this reply.
func (p pod) gets(t *testing.T, address, want string) {
	t.Helper()
	Eventually(t, 20*time.Second, func() error {
		got := kubectl(t, "exec", "-n", p.namespace, p.name, "-c", "app", "--", "/standin", "get", address)
		return Expect(got == want, "%v gets %q from %s, want %q", p, got, address, want)
	})
}

// keepsGetting starts one connection after another from the pod. The function that it returns ends
// them, and checks that each got this reply.
func (p pod) keepsGetting(t *testing.T, address, want string) (check func()) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 2*patience)
	cmd := exec.CommandContext(ctx,
		"kubectl", "exec", "-i", "-n", p.namespace, p.name, "-c", "app", "--", "/standin", "repeat", address)
	input, inputErr := cmd.StdinPipe()
	output, outputErr := cmd.StdoutPipe()
	Must(t, errors.Join(inputErr, outputErr, cmd.Start()))
	t.Cleanup(func() {
		cancel()
		_ = cmd.Wait()
	})
	decoder := json.NewDecoder(output)
	var first string
	Must(t, decoder.Decode(&first))
	return func() {
		t.Helper()
		var replies map[string]int
		Must(t, errors.Join(input.Close(), decoder.Decode(&replies)))
		t.Logf("%v to %s: %v", p, address, replies)
		Must(t, Expect(len(replies) == 1 && replies[want] > 0, "%v got %v, want only %q", p, replies, want))
	}
}

// probesPassed checks that the kubelet reports no probe that a proxy answered, or that got no answer.
func (p pod) probesPassed(t *testing.T) {
	t.Helper()
	events := p.events(t)
	failed := strings.Contains(events, "ztunnel-in") || strings.Contains(events, "Timeout")
	Must(t, Expect(!failed, "a probe of %v failed: %s", p, events))
}

func (p pod) events(t T) string {
	var list struct {
		Items []struct{ Reason, Message string }
	}
	selector := "type=Warning,involvedObject.name=" + p.name
	Must(t, live.Try("GET", "/api/v1/namespaces/"+p.namespace+"/events?fieldSelector="+selector, nil, &list))
	return JSON(list.Items)
}

// refused waits until the pod has a warning with these words.
func (p pod) refused(t *testing.T, words string) {
	t.Helper()
	Eventually(t, patience, func() error {
		return Expect(strings.Contains(p.events(t), words), "%v has the warnings %s", p, p.events(t))
	})
}

// held is refused, and checks that the pod has not started.
func (p pod) held(t *testing.T, words string) {
	t.Helper()
	p.refused(t, words)
	Must(t, Expect(p.status(t).Phase == "Pending", "%v has started", p))
}

// retry has the kubelet try the pod again at once. After a failure it would wait ten seconds or more.
func (p pod) retry(t T) {
	live.API(t, "PATCH", p.path(), Object{"metadata": Object{"annotations": Object{"retry": time.Now().String()}}})
}

// listPods returns the pods that have these labels, and match the field selector if there is one.
func listPods(t T, namespace, labels, fields string) (pods []pod) {
	var list struct{ Items []struct{ Metadata Metadata } }
	query := url.Values{"labelSelector": {labels}, "fieldSelector": {fields}}
	Must(t, live.Try("GET", "/api/v1/namespaces/"+namespace+"/pods?"+query.Encode(), nil, &list))
	for _, item := range list.Items {
		pods = append(pods, pod{namespace, item.Metadata.Name})
	}
	return pods
}

// remove deletes the pods, and waits until they have terminated.
func remove(t *testing.T, pods ...pod) {
	t.Helper()
	for _, p := range pods {
		live.API(t, "DELETE", p.path(), nil)
	}
	for _, p := range pods {
		Eventually(t, patience, func() error {
			return Expect(live.Try("GET", p.path(), nil, nil) != nil, "%v does not terminate: %s", p, p.events(t))
		})
	}
}

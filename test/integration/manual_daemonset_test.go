package integration

import (
	"maps"
	"reflect"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"

	. "istio-cni/test/internal/fixture"
)

// standinImage is the image in the stand-in for Istio's release. Its agent does nothing.
const standinImage = "localhost/standin:1"

// A daemonSetPlayer plays the DaemonSet controller and the kubelet, for the agent of a cluster's only node.
type daemonSetPlayer struct {
	*Node
	// pod is nil while the node has no agent's pod. template is what it was made from.
	pod      *Pod
	template corev1.PodTemplateSpec
	// agent is nil unless the pod has our image.
	agent *Agent
}

// reconcile brings the agent's pod, its process and the DaemonSet's status in line with the DaemonSet.
func (p *daemonSetPlayer) reconcile() {
	var set appsv1.DaemonSet
	if err := p.Try("GET", p.DaemonSet(), nil, &set); err != nil {
		Must(p.T, contains(err.Error(), "NotFound"))
		p.endPod()
		return
	}
	isCurrent := func() bool { return reflect.DeepEqual(p.template, set.Spec.Template) }
	rolls := set.Spec.UpdateStrategy.Type == appsv1.RollingUpdateDaemonSetStrategyType
	if p.pod != nil && (p.isTerminating() || rolls && !isCurrent()) {
		p.endPod()
	}
	if p.pod == nil {
		p.startPod(&set)
	}
	status := appsv1.DaemonSetStatus{
		ObservedGeneration: set.Generation, DesiredNumberScheduled: 1, CurrentNumberScheduled: 1,
	}
	if isCurrent() {
		status.UpdatedNumberScheduled = 1
	}
	if p.agent == nil || p.agent.Ready() == nil {
		status.NumberReady, status.NumberAvailable = 1, 1
	}
	if reflect.DeepEqual(status, set.Status) {
		return
	}
	set.Status = status
	// Helm may have changed or deleted the DaemonSet meanwhile, which the next call sees.
	if err := p.Try("PUT", p.DaemonSet()+"/status", set, nil); err != nil {
		isStale := strings.Contains(err.Error(), "Conflict") || strings.Contains(err.Error(), "NotFound")
		Must(p.T, Expect(isStale, "%v", err))
	}
}

func (p *daemonSetPlayer) isTerminating() bool {
	var pod corev1.Pod
	Must(p.T, p.Try("GET", p.pod.Path(), nil, &pod))
	return pod.DeletionTimestamp != nil
}

func (p *daemonSetPlayer) endPod() {
	if p.pod == nil {
		return
	}
	p.API(p.T, "DELETE", p.pod.Path(), nil)
	if p.agent != nil {
		p.agent.Stop()
	}
	p.pod.Delete()
	p.pod, p.agent = nil, nil
}

func (p *daemonSetPlayer) startPod(set *appsv1.DaemonSet) {
	p.template = set.Spec.Template
	pod := corev1.Pod{ObjectMeta: *p.template.ObjectMeta.DeepCopy(), Spec: p.template.Spec}
	pod.GenerateName, pod.Spec.NodeName = set.Name+"-", p.Name
	pod.Labels["pod-template-generation"] = set.Annotations[appsv1.DeprecatedTemplateGeneration]
	made := p.API(p.T, "POST", "/api/v1/namespaces/"+p.System+"/pods", pod)
	p.pod = &Pod{Node: p.Node, Namespace: p.System, Name: made.Name, UID: made.UID}
	if container := pod.Spec.Containers[0]; container.Image != standinImage {
		p.mountToken(pod.Spec.ServiceAccountName)
		p.agent = p.LaunchAgent(p.variablesOf(container))
	}
	p.API(p.T, "PATCH", p.pod.Path()+"/status", Object{"status": Object{"phase": "Running"}})
}

// mountToken binds the token to the pod, because the chart's admission policies go by the node that it names.
func (p *daemonSetPlayer) mountToken(account string) {
	var answer struct{ Status struct{ Token string } }
	Must(p.T, p.Try("POST", "/api/v1/namespaces/"+p.System+"/serviceaccounts/"+account+"/token", Object{
		"spec": Object{"boundObjectRef": Object{"apiVersion": "v1", "kind": "Pod", "name": p.pod.Name}},
	}, &answer))
	Write(p.T, p.Root+"/run/secrets/kubernetes.io/serviceaccount/token", answer.Status.Token)
}

// variablesOf returns the container's variables. The run directory stays the fixture's, as each node has its own.
func (p *daemonSetPlayer) variablesOf(container corev1.Container) Env {
	variables := Env{"POD_NAME": p.pod.Name}
	for _, source := range container.EnvFrom {
		var config corev1.ConfigMap
		Must(p.T, p.Try("GET", "/api/v1/namespaces/"+p.System+"/configmaps/"+source.ConfigMapRef.Name, nil, &config))
		maps.Copy(variables, config.Data)
	}
	for _, variable := range container.Env {
		if variable.ValueFrom == nil {
			variables[variable.Name] = variable.Value
		}
	}
	delete(variables, "CNI_AGENT_RUN_DIR")
	return variables
}

// image returns the image that the node runs.
func (p *daemonSetPlayer) image() string { return p.template.Spec.Containers[0].Image }

package nodeagent

import (
	"context"
	"strings"

	"k8s.io/apimachinery/pkg/labels"

	"istio-cni/internal/node/kube"
	"istio-cni/internal/pure/settings"
)

func inScope(r settings.Repair, obj *kube.Pod) bool {
	_, annotated := obj.Annotations[r.Annotation]
	return annotated && r.Labels.Matches(labels.Set(obj.Labels)) && r.Fields.Matches(obj.Fields())
}

func (a *agent) repairsInPlace(p *pod) bool {
	return a.set.Repair.Mode() == settings.RepairInPlace && inScope(a.set.Repair, p.obj)
}

// failedValidation reports that the pod's validation container has found no rules, and has not passed since.
func failedValidation(r settings.Repair, obj *kube.Pod) bool {
	foundNoRules := func(t *kube.Termination) bool {
		return t != nil && t.ExitCode != 0 && (r.ExitCode == 0 || t.ExitCode == r.ExitCode) &&
			(r.Message == "" || strings.TrimSpace(t.Message) == r.Message)
	}
	for _, c := range obj.Status.InitContainers {
		if now := c.State.Terminated; c.Name == r.Container {
			// A pod that never restarts has no last state.
			return foundNoRules(now) || foundNoRules(c.LastState.Terminated) && (now == nil || now.ExitCode != 0)
		}
	}
	return false
}

// repairBroken deletes or labels a pod whose validation has failed. Repair in place is converge's work.
func (a *agent) repairBroken(p *pod) {
	r, obj := a.set.Repair, p.obj
	if p.repairAsked || obj.DeletionTimestamp != nil || !failedValidation(r, obj) || !inScope(r, obj) {
		return
	}
	ask := func(message string, request write) {
		a.event(p, "Repaired", "The pod's validation found no capture rules, so the pod is being "+message+".")
		a.log.Warn("pod failed its validation", "pod", nameOf(obj), "repair", r.Mode())
		a.patches.put(p.uid+"/repair", func(ctx context.Context) error {
			err := request(ctx)
			a.metrics.countRepair(r.Mode(), err)
			return err
		})
	}
	switch mode := r.Mode(); {
	case mode == settings.RepairDelete:
		ask("deleted", func(ctx context.Context) error { return a.api.Delete(ctx, obj) })
	case mode == settings.RepairLabel && obj.Labels[r.LabelKey] == r.LabelValue:
		a.metrics.repairedPods.WithLabelValues(string(mode), "skip").Inc()
	case mode == settings.RepairLabel:
		ask("labelled "+r.LabelKey, func(ctx context.Context) error { return a.api.Label(ctx, obj, r.LabelKey, r.LabelValue) })
	case mode == settings.RepairInPlace && obj.Finished():
		a.event(p, "NotCaptured", "The pod's validation found no capture rules, and the pod does not restart. Create it again.")
		a.metrics.repairedPods.WithLabelValues(string(mode), "skip").Inc()
	default:
		return
	}
	p.repairAsked = true
}

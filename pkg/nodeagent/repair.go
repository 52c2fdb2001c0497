package nodeagent

import (
	"context"
	"strings"

	"k8s.io/apimachinery/pkg/labels"

	"istio-cni/pkg/nodeagent/kube"
	"istio-cni/pkg/settings"
)

func inRepairScope(r settings.Repair, obj *kube.Pod) bool {
	_, annotated := obj.Annotations[r.Annotation]
	return annotated && r.Labels.Matches(labels.Set(obj.Labels)) && r.Fields.Matches(obj.Fields())
}

// failedValidation reports that the pod's validation container has found no rules, and has not passed since.
func failedValidation(r settings.Repair, obj *kube.Pod) bool {
	for _, container := range obj.Status.InitContainers {
		if container.Name != r.Container {
			continue
		}
		// A pod that never restarts has no last state.
		now, last := container.State.Terminated, container.LastState.Terminated
		hasPassed := now != nil && now.ExitCode == 0
		return foundNoRules(r, now) || foundNoRules(r, last) && !hasPassed
	}
	return false
}

func foundNoRules(r settings.Repair, end *kube.Termination) bool {
	if end == nil || end.ExitCode == 0 {
		return false
	}
	codeMatches := r.ExitCode == 0 || end.ExitCode == r.ExitCode
	return codeMatches && (r.Message == "" || strings.TrimSpace(end.Message) == r.Message)
}

func repairKey(p *pod) string { return p.uid + "/repair" }

// repairBroken deletes or labels a pod whose validation has failed. Repair in place is converge's work.
func (r *reporter) repairBroken(p *pod, repair settings.Repair) {
	obj, ref, mode := p.obj, p.obj.Ref(), repair.Mode()
	if p.told.repair || obj.DeletionTimestamp != nil || !failedValidation(repair, obj) || !inRepairScope(repair, obj) {
		return
	}
	switch {
	case mode == settings.RepairDelete:
		r.askRepair(p, mode, "deleted", func(ctx context.Context) error { return r.api.Delete(ctx, ref) })
	case mode == settings.RepairLabel && obj.Labels[repair.LabelKey] == repair.LabelValue:
		r.metrics.countSkippedRepair(mode)
	case mode == settings.RepairLabel:
		r.askRepair(p, mode, "labelled "+repair.LabelKey, func(ctx context.Context) error {
			return r.api.Label(ctx, ref, repair.LabelKey, repair.LabelValue)
		})
	case mode == settings.RepairInPlace && obj.Finished():
		r.event(p, reasonNotCaptured,
			"The pod's validation found no capture rules, and the pod does not restart. Create it again.")
		r.metrics.countSkippedRepair(mode)
	default:
		return
	}
	p.told.repair = true
}

func (r *reporter) askRepair(p *pod, mode settings.RepairMode, fate string, send func(context.Context) error) {
	r.event(p, reasonRepaired, "The pod's validation found no capture rules, so the pod is being "+fate+".")
	r.log.Warn("pod failed its validation", "pod", p.name(), "repair", mode)
	r.patches.Put(repairKey(p), kube.Write{Send: func(ctx context.Context) error {
		err := send(ctx)
		r.metrics.countRepair(mode, err)
		return err
	}})
}

package nodeagent

import (
	"context"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/wait"

	"istio-cni/pkg/annotation"
	"istio-cni/pkg/nodeagent/decide"
	"istio-cni/pkg/nodeagent/kube"
	"istio-cni/pkg/settings"
)

const (
	// maxYield is the longest that a new pod's annotation waits for other pods' ADDs. The kubelet takes longer
	// to report the pod's address, and until then no peer knows of the pod.
	maxYield  = time.Second
	yieldPoll = 10 * time.Millisecond
)

// An annotationRequest is a change of ambient.istio.io/redirection, and the version of the pod that it was for.
type annotationRequest struct {
	change  decide.Annotation
	version string
}

func annotationKey(p *pod) string { return p.uid + "/annotation" }
func repairKey(p *pod) string     { return p.uid + "/repair" }

// sendPatches sends the changes to pods until ctx is done.
func (r *reconciler) sendPatches(ctx context.Context) { r.patches.Run(ctx) }

func (r *reconciler) pendingPatches() int { return r.patches.Len() }

// annotate tells istiod, in the background, whether peers should speak HBONE to the pod.
func (r *reconciler) annotate(p *pod, change decide.Annotation) {
	const enabled = "enabled"
	value, present := p.obj.Annotations[annotation.Redirection]
	switch {
	case change == decide.LeaveAnnotation:
		return
	case change == decide.SetAnnotation && value == enabled, change == decide.RemoveAnnotation && !present:
		// If an opposite write has just got through, its own event wakes the pod again.
		r.patches.Cancel(annotationKey(p))
		p.annotation = annotationRequest{}
		return
	}

	last, wanted := p.annotation, annotationRequest{change, p.obj.ResourceVersion}
	waiting, _ := r.patches.State(annotationKey(p))
	p.annotation = wanted
	if last == wanted || last.change == change && waiting {
		return
	}
	ref, yieldUntil := p.obj.Ref(), time.Now().Add(maxYield)
	r.patches.Put(annotationKey(p), kube.Write{
		Send: func(ctx context.Context) error {
			if change == decide.RemoveAnnotation {
				return r.api.RemoveAnnotation(ctx, ref, annotation.Redirection)
			}
			r.yieldToAdds(ctx, yieldUntil)
			return r.api.Annotate(ctx, ref, annotation.Redirection, enabled)
		},
		OnChange: func() { r.queue.wake(ref.UID) },
	})
}

// yieldToAdds waits while the runtime waits for the agent. The work that an annotation causes would slow those
// ADDs down on a small node: by half, in a burst of ambient pods on two cores.
func (r *reconciler) yieldToAdds(ctx context.Context, until time.Time) {
	ctx, cancel := context.WithDeadline(ctx, until)
	defer cancel()
	_ = wait.PollUntilContextCancel(ctx, yieldPoll, false, func(context.Context) (bool, error) {
		return r.admitting.Load() == 0, nil
	})
}

// repairFailedValidation deletes or labels a sidecar pod that found no rules. Repair in place is converge's work.
func (r *reconciler) repairFailedValidation(p *pod) {
	repair, obj, ref := r.set.Repair, p.obj, p.obj.Ref()
	if p.repairDone || obj.DeletionTimestamp != nil || !failedValidation(repair, obj) || !inRepairScope(repair, obj) {
		return
	}
	mode := repair.Mode()
	queue := func(fate string, send func(context.Context) error) {
		r.reporter.repairBegun(ref, mode, fate)
		r.patches.Put(repairKey(p), kube.Write{Send: func(ctx context.Context) error {
			err := send(ctx)
			r.reporter.repairTried(mode, err)
			return err
		}})
	}
	switch {
	case mode == settings.RepairDelete:
		queue("deleted", func(ctx context.Context) error { return r.api.Delete(ctx, ref) })
	case mode == settings.RepairLabel && obj.Labels[repair.LabelKey] == repair.LabelValue:
		r.reporter.repairSkipped(mode)
	case mode == settings.RepairLabel:
		queue("labelled "+repair.LabelKey, func(ctx context.Context) error {
			return r.api.Label(ctx, ref, repair.LabelKey, repair.LabelValue)
		})
	case mode == settings.RepairInPlace && obj.Finished():
		r.reporter.repairImpossible(ref)
	default:
		return
	}
	p.repairDone = true
}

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

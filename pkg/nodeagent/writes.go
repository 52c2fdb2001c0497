package nodeagent

import (
	"context"
	"time"

	"istio-cni/pkg/annotation"
	"istio-cni/pkg/nodeagent/decide"
	"istio-cni/pkg/nodeagent/kube"
)

// An eventReason is the reason of a Warning event. docs/reference.md lists them.
type eventReason string

const (
	reasonNotCaptured       eventReason = "NotCaptured"
	reasonPartlyCaptured    eventReason = "PartlyCaptured"
	reasonRepaired          eventReason = "Repaired"
	reasonHealed            eventReason = "Healed"
	reasonContested         eventReason = "Contested"
	reasonReleased          eventReason = "Released"
	reasonAnnotationRefused eventReason = "AnnotationRefused"
)

const (
	// eventInterval is the least time between two Events with one reason on one pod.
	eventInterval = time.Minute
	// eventLife is how long the API server would have kept an Event.
	eventLife = time.Hour
)

// event records a Warning event in the background, and keeps it through an outage.
func (r *reporter) event(p *pod, reason eventReason, text string) {
	ref, now := p.obj.Ref(), time.Now()
	// That one comes only with a new text, which takes an edit of the pod.
	if now.Sub(p.told.events[reason]) < eventInterval && reason != reasonPartlyCaptured {
		return
	}
	if p.told.events == nil {
		p.told.events = map[eventReason]time.Time{}
	}
	p.told.events[reason] = now
	r.events.Put(p.uid+"/"+string(reason), kube.Write{
		Send:    func(ctx context.Context) error { return r.api.Warn(ctx, ref, string(reason), text, now) },
		Expires: now.Add(eventLife),
	})
}

// An annotationRequest is the last change that was asked for, and the version of the pod that it was for.
type annotationRequest struct {
	change  decide.Annotation
	version string
}

func annotationKey(p *pod) string { return p.uid + "/annotation" }

func (r *reporter) annotationRefusal(p *pod) error {
	_, refusal := r.patches.State(annotationKey(p))
	return refusal
}

// annotate tells istiod, in the background, whether peers should speak HBONE to the pod.
func (r *reporter) annotate(p *pod, change decide.Annotation) {
	const enabled = "enabled"
	value, present := p.obj.Annotations[annotation.Redirection]
	switch {
	case change == decide.LeaveAnnotation:
		return
	case change == decide.SetAnnotation && value == enabled, change == decide.RemoveAnnotation && !present:
		// If an opposite write has just got through, its own event brings the pod back.
		r.patches.Cancel(annotationKey(p))
		p.told.annotation = annotationRequest{}
		return
	}

	last, request := p.told.annotation, annotationRequest{change, p.obj.ResourceVersion}
	waiting, _ := r.patches.State(annotationKey(p))
	p.told.annotation = request
	if last == request || last.change == change && waiting {
		return
	}
	ref := p.obj.Ref()
	r.patches.Put(annotationKey(p), kube.Write{
		Send: func(ctx context.Context) error {
			if change == decide.RemoveAnnotation {
				return r.api.RemoveAnnotation(ctx, ref, annotation.Redirection)
			}
			return r.api.Annotate(ctx, ref, annotation.Redirection, enabled)
		},
		OnChange: func() { r.wakeIn(ref.UID, 0) },
	})
}

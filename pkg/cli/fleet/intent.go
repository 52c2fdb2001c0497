package fleet

import (
	"cmp"
	"errors"
	"slices"
	"strings"
	"sync"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"istio-cni/pkg/cli"
	"istio-cni/pkg/cli/cluster"
	"istio-cni/pkg/mesh"
)

const batchV1 = "/apis/batch/v1"

// A labelledKind is a kind of workload whose labels are compared with its template's.
type labelledKind struct{ name, group string }

func (k labelledKind) resource() string { return strings.ToLower(k.name) + "s" }

var labelledKinds = []labelledKind{
	{"Deployment", appsGroup}, {"StatefulSet", appsGroup}, {"DaemonSet", appsGroup},
	{"CronJob", batchV1}, {"Job", batchV1},
}

// readIntent reads the injectors' webhooks, and the workloads of a namespace, or of all if that is empty.
// What the user may not list is noted, and is no error.
func (s *session) readIntent(namespace string) error {
	var intent cluster.Intent
	workloads := make([][]*cluster.Workload, len(labelledKinds))
	errs := make([]error, len(labelledKinds))
	var group sync.WaitGroup
	for i, kind := range labelledKinds {
		group.Go(func() { workloads[i], errs[i] = s.labelledWorkloads(kind, namespace) })
	}
	all := query{group: admissionGroup, resource: "mutatingwebhookconfigurations"}
	configurations, err := list[cluster.WebhookConfiguration](s.ctx, s.api, all, nil)
	group.Wait()

	for _, configuration := range configurations {
		intent.Webhooks = append(intent.Webhooks, configuration.Webhooks...)
	}
	if apierrors.IsForbidden(err) {
		intent.WebhooksUnread, intent.NotChecked, err = true, []string{all.resource}, nil
	}
	for i, kind := range labelledKinds {
		if apierrors.IsForbidden(errs[i]) {
			intent.NotChecked, errs[i] = append(intent.NotChecked, kind.resource()), nil
		}
	}
	intent.Workloads = slices.Concat(workloads...)
	s.snapshot.Intent = intent
	return cmp.Or(err, errors.Join(errs...))
}

// templateFields are the few that are kept of a pod template.
type templateFields struct {
	Metadata mesh.Meta
	Spec     struct{ HostNetwork bool }
}

type workloadFields struct {
	Metadata mesh.Meta
	Spec     struct {
		Template    *templateFields
		JobTemplate struct {
			Metadata mesh.Meta
			Spec     struct{ Template templateFields }
		}
	}
	Status struct{ CompletionTime string }
}

// labelledWorkloads keeps the few that have something on them for Istio. No selector can ask for an annotation.
func (s *session) labelledWorkloads(kind labelledKind, namespace string) (found []*cluster.Workload, err error) {
	q := query{group: kind.group, resource: kind.resource(), namespace: namespace}
	err = each(s.ctx, s.api, q, func(w *workloadFields) {
		template := cmp.Or(w.Spec.Template, &w.Spec.JobTemplate.Spec.Template)
		pod := mesh.Pod{Meta: template.Metadata, Spec: mesh.PodSpec{HostNetwork: template.Spec.HostNetwork}}
		workload := cluster.NewWorkload(kind.name, w.Metadata, w.Spec.JobTemplate.Metadata, pod)
		if workload != nil && w.Status.CompletionTime == "" {
			found = append(found, workload)
		}
	})
	return found, err
}

// explainWithMistakes is explain, and also checks the labels of the pods.
func (s *session) explainWithMistakes(pods []*cluster.Pod) ([]cluster.Explained, error) {
	known, err := s.explain(pods)
	if err != nil {
		return nil, err
	}
	if err := s.readIntent(commonNamespace(pods)); err != nil {
		return nil, err
	}
	for i, mistakes := range cluster.Mistakes(&s.snapshot, pods...) {
		known[i].Mistakes = mistakes
		if note := notChecked(s.snapshot.Intent.NotChecked); note != "" {
			known[i].Pod.Caveats = append(slices.Clip(known[i].Pod.Caveats), "not checked: "+note)
		}
	}
	return known, nil
}

// addMistakes checks the labels of the pods that a status lists.
func (s *session) addMistakes(status *cluster.Status) error {
	namespace := string(s.scope)
	if s.selects() {
		namespace = commonNamespace(s.snapshot.Pods)
	}
	err := s.readIntent(namespace)
	if s.selects() {
		s.snapshot.Intent.KeepWorkloadsOf(s.snapshot.Pods)
	}
	status.AddMistakes(&s.snapshot)
	return err
}

func notChecked(resources []string) string {
	if len(resources) == 0 {
		return ""
	}
	return strings.Join(resources, ", ") + ", which you may not list"
}

func writeNotChecked(p *cli.Page, resources []string) {
	if note := notChecked(resources); note != "" {
		p.Line("Not checked: %s.", note)
	}
}

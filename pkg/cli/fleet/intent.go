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
	Metadata struct {
		Name, Namespace string
		Labels          map[string]string
	}
	Spec struct {
		Template    *templateFields
		JobTemplate struct {
			Spec struct{ Template templateFields }
		}
	}
	Status struct{ CompletionTime string }
}

// labelledWorkloads has the API server choose the workloads that have a label for a mode, which few do.
func (s *session) labelledWorkloads(kind labelledKind, namespace string) (found []*cluster.Workload, err error) {
	// A selector cannot say "or", so each list leaves out what the earlier ones had.
	without := ""
	for _, key := range cluster.WorkloadLabels {
		q := query{group: kind.group, resource: kind.resource(), namespace: namespace, labels: without + key}
		listed, err := list(s.ctx, s.api, q, func(w *workloadFields) bool { return w.Status.CompletionTime == "" })
		if err != nil {
			return nil, err
		}
		for _, w := range listed {
			template := cmp.Or(w.Spec.Template, &w.Spec.JobTemplate.Spec.Template)
			workload := &cluster.Workload{Kind: kind.name}
			workload.Meta = mesh.Meta{Name: w.Metadata.Name, Namespace: w.Metadata.Namespace, Labels: w.Metadata.Labels}
			workload.Template.Meta, workload.Template.Spec.HostNetwork = template.Metadata, template.Spec.HostNetwork
			workload.Template.Trim()
			found = append(found, workload)
		}
		without += "!" + key + ","
	}
	return found, nil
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

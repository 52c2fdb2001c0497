package cli

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"reflect"
	"slices"
	"strings"

	"istio-cni/pkg/cli/cluster"
	"istio-cni/pkg/cli/explain"
	"istio-cni/pkg/cli/manifest"
	"istio-cni/pkg/mesh"
	"istio-cni/pkg/settings"
)

// manifests are all files as one, so that a Namespace in one holds for the pods in another.
type manifests struct {
	pods       []filedPod
	namespaces map[string]mesh.Meta
	// replaced are the Namespaces that a later file defines again, as the overlays for several clusters do.
	replaced []mesh.Meta
	// incomplete says that something was passed over, with a warning.
	incomplete bool
}

type filedPod struct {
	manifest.Pod
	file string
}

// Manifests prints what would become of the pods in the files. Those that name no namespace are in this one.
func (e *Explainer) Manifests(namespace string) error {
	conn, err := e.Connection()
	if err != nil {
		return err
	}
	if err := settings.FromEnvironment(e.variables); err != nil {
		return err
	}
	input, err := e.parseFiles()
	if err != nil {
		return err
	}
	var ends []explain.End
	unused := maps.Clone(input.namespaces)
	for _, pod := range input.pods {
		pod.Namespace = cmp.Or(pod.Namespace, namespace)
		delete(unused, pod.Namespace)
		draft, err := e.draft(pod, input)
		if err != nil {
			return err
		}
		end := draft.Explain(e.OpenedBy(conn, mesh.Application(&draft.Pod, draft.Capture())))
		end.Problem = cmp.Or(end.Problem, e.gate.objection(end))
		ends = append(ends, end)
	}
	passes := e.checkNamespaces(slices.AppendSeq(input.replaced, maps.Values(unused)))
	if err := e.print(ends); err != nil {
		return err
	}
	if !passes || e.gate.strict && input.incomplete {
		return ErrUnhealthy
	}
	return nil
}

func (e *Explainer) draft(pod filedPod, input manifests) (draft explain.Draft, err error) {
	draft = explain.Draft{
		Pod: pod.Pod.Pod, Kind: pod.Kind, File: pod.file, Template: pod.Template, Settings: e.mesh,
		NamespaceLabels: e.labelsOf(pod.Namespace, input), NamespaceAnnotations: input.namespaces[pod.Namespace].Annotations,
	}
	pod.Workload.Name, pod.Workload.Namespace = pod.Name, pod.Namespace
	draft.Workload = cluster.NewWorkload(pod.Kind, pod.Workload, pod.Job, draft.Pod)
	draft.Addresses, err = e.addressesOf(pod.Pod)
	return draft, err
}

// checkNamespaces warns of the mistakes in Namespaces that hold for no pod, and reports whether they pass.
func (e *Explainer) checkNamespaces(namespaces []mesh.Meta) bool {
	passes := true
	slices.SortStableFunc(namespaces, func(a, b mesh.Meta) int { return cmp.Compare(a.Name, b.Name) })
	for _, namespace := range namespaces {
		for _, m := range cluster.NamespaceMistakes(e.mesh, namespace) {
			warn(e.cmd, m.Problem+" "+m.Fix)
			passes = passes && !m.IsError() && !e.gate.strict
		}
	}
	return passes
}

func (e *Explainer) parseFiles() (manifests, error) {
	all := manifests{namespaces: map[string]mesh.Meta{}}
	files, err := e.files.read(e.cmd)
	if err != nil {
		return all, err
	}
	all.incomplete = e.files.warned
	var names []string
	for _, f := range files {
		contents, err := manifest.Parse(f.text)
		if err != nil {
			return all, fmt.Errorf("%s: %w", f.name, err)
		}
		for _, pod := range contents.Pods {
			all.pods = append(all.pods, filedPod{pod, f.name})
		}
		for name, namespace := range contents.Namespaces {
			if earlier, seen := all.namespaces[name]; seen && !reflect.DeepEqual(earlier, namespace) {
				all.replaced = append(all.replaced, earlier)
			}
			all.namespaces[name] = namespace
		}
		names = append(names, f.name)
	}
	if len(all.pods) == 0 {
		return all, fmt.Errorf("%s: it holds no Pod and no workload with a pod template", strings.Join(names, ", "))
	}
	return all, nil
}

// labelsOf returns nil if neither the files nor the flags describe the namespace.
func (e *Explainer) labelsOf(namespace string, input manifests) map[string]string {
	inFile, seen := input.namespaces[namespace]
	if !seen && !e.cmd.Flags().Changed("namespace-labels") {
		return nil
	}
	labels := map[string]string{}
	maps.Copy(labels, inFile.Labels)
	maps.Copy(labels, e.namespaceLabels)
	return labels
}

func (e *Explainer) addressesOf(pod manifest.Pod) (addrs []netip.Addr, err error) {
	texts := e.podIPs
	if len(texts) == 0 {
		texts = pod.IPs
	}
	for _, text := range texts {
		addr, err := netip.ParseAddr(strings.TrimSpace(text))
		if err != nil {
			return nil, fmt.Errorf("the pod address %q is not an IP address", text)
		}
		addrs = append(addrs, addr)
	}
	return addrs, nil
}

// writeWorkloads has a line for each workload, and then each distinct fix and assumption.
func writeWorkloads(p *Page, ends []explain.End) {
	p.Row("WORKLOAD", "KIND", "MODE", "RESULT", "FILE", "REASON")
	var fixes, assumptions []string
	failed := 0
	for _, end := range ends {
		result := "ok"
		switch {
		case !end.Healthy():
			result = "fails"
			failed++
		case len(end.Warnings)+len(end.Exemptions) > 0:
			result = "warning"
		}
		name := strings.TrimSpace(end.Namespace + "/" + end.Name + " " + end.Template)
		p.Row(name, end.Kind, end.Mode, result, end.File, Remarks(end.PodStatus))
		for _, m := range end.Mistakes {
			fixes = append(fixes, m.Problem+" "+m.Fix)
		}
		assumptions = append(assumptions, end.Assumptions...)
	}
	p.Gap()
	p.Field("Fix", slices.Compact(slices.Sorted(slices.Values(fixes)))...)
	p.Field("Assuming", slices.Compact(slices.Sorted(slices.Values(assumptions)))...)
	p.Line("Failed: %d of %s. Add --rules to see each in full.", failed, cluster.Count(len(ends), "workload"))
}

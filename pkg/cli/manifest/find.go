package manifest

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// A step leads into a mapping by key or, if it has none, into a list by index.
type step struct {
	key   string
	index int
}

// A path leads from an object to one of its values.
type path []step

func (p path) key(key string) path  { return append(slices.Clip(p), step{key: key}) }
func (p path) index(index int) path { return append(slices.Clip(p), step{index: index}) }

// String spells the path as kubectl's errors do.
func (p path) String() string {
	var b strings.Builder
	for _, s := range p {
		switch {
		case s.key == "":
			fmt.Fprintf(&b, "[%d]", s.index)
		case strings.ContainsAny(s.key, "./"):
			fmt.Fprintf(&b, "[%s]", s.key)
		default:
			b.WriteString("." + s.key)
		}
	}
	return strings.TrimPrefix(b.String(), ".")
}

func kindOf(o object) string {
	kind, _ := o["kind"].(string)
	return kind
}

func metadataText(o object, key string) string {
	metadata, _ := o["metadata"].(object)
	value, _ := metadata[key].(string)
	return value
}

// A resource is one Kubernetes object, and where it is in its document.
type resource struct {
	object object
	path   path
}

// resourcesOf returns an object or, if it is a list or an OpenShift template, the objects in it.
func resourcesOf(o object, at path) []resource {
	key := "items"
	if kindOf(o) == "Template" {
		key = "objects"
	}
	items, hasItems := o[key].([]any)
	if !hasItems || key == "items" && !strings.HasSuffix(kindOf(o), "List") {
		return []resource{{o, at}}
	}
	var all []resource
	for i, item := range items {
		if member, ok := item.(object); ok {
			all = append(all, resourcesOf(member, at.key(key).index(i))...)
		}
	}
	return all
}

func (r resource) name() string {
	return cmp.Or(metadataText(r.object, "name"), metadataText(r.object, "generateName"))
}

// about says which object an error is in.
func (r resource) about(err error) error {
	title := strings.TrimSpace(cmp.Or(kindOf(r.object), "Pod") + " " + r.name())
	return fmt.Errorf("%s: %w", title, err)
}

// A template is a pod or a pod template, and where it is in its resource.
type template struct {
	object    object
	path      path
	namespace string
}

// templates returns the resource itself if it is a pod, or else the pod templates anywhere in it.
func (r resource) templates() []template {
	namespace := metadataText(r.object, "namespace")
	_, hasContainers := containersOf(r.object)
	// The items of a PodList need no kind.
	if kind := kindOf(r.object); kind == "Pod" || kind == "" && hasContainers {
		return []template{{object: r.object, namespace: namespace}}
	}
	// What a controller reports of its pods makes none.
	wanted := maps.Clone(r.object)
	delete(wanted, "status")
	return templatesBelow(wanted, nil, namespace)
}

// describesPods holds the keys under which a pod's shape is a schema or a policy's pattern. No pod
// is made from those, and an annotation there would change their meaning.
var describesPods = []string{"openAPIV3Schema", "pattern", "anyPattern", "patchStrategicMerge"}

func templatesBelow(value any, at path, namespace string) (found []template) {
	switch value := value.(type) {
	case []any:
		for i, item := range value {
			found = append(found, templatesBelow(item, at.index(i), namespace)...)
		}
	case object:
		if kindOf(value) != "" {
			// A whole object that another one wraps may go to a namespace of its own.
			namespace = cmp.Or(metadataText(value, "namespace"), namespace)
		}
		if len(at) > 0 && isTemplate(value, at[len(at)-1].key) {
			return []template{{value, at, namespace}}
		}
		for _, key := range slices.Sorted(maps.Keys(value)) {
			if !slices.Contains(describesPods, key) {
				found = append(found, templatesBelow(value[key], at.key(key), namespace)...)
			}
		}
	}
	return found
}

// isTemplate goes by shape, which covers custom workloads. Under a key that is named for a template,
// containers of the wrong type count too, so that the mistake is reported.
func isTemplate(o object, key string) bool {
	containers, found := containersOf(o)
	if found && strings.HasSuffix(strings.ToLower(key), "template") {
		return true
	}
	list, _ := containers.([]any)
	return slices.ContainsFunc(list, func(item any) bool {
		_, isMapping := item.(object)
		return isMapping
	})
}

func containersOf(o object) (containers any, found bool) {
	spec, _ := o["spec"].(object)
	containers, found = spec["containers"]
	return containers, found
}

// makePods are kinds that are known to make pods, so that finding no template in one deserves a warning.
var makePods = []string{
	"Deployment", "StatefulSet", "DaemonSet", "ReplicaSet", "ReplicationController", "Job", "CronJob", "VirtualMachine",
}

// Warnings names what seems to make pods, and is passed over for lack of spec.containers. It says nothing
// of a stream that cannot be read, since Parse and Annotate do.
func Warnings(data []byte) (warnings []string) {
	docs, _ := decode(data)
	for _, doc := range docs {
		for _, r := range resourcesOf(doc, nil) {
			places := partialTemplates(r.object["spec"], path{}.key("spec"))
			if len(places) == 0 && slices.Contains(makePods, kindOf(r.object)) && len(r.templates()) == 0 {
				places = []string{"its template"}
			}
			for _, place := range places {
				warnings = append(warnings,
					fmt.Sprintf("%s %s: %s has no spec.containers, so it is passed over", kindOf(r.object), r.name(), place))
			}
		}
	}
	return warnings
}

// partialTemplates returns the paths of the mappings that are named for a pod's template, and lack its shape.
func partialTemplates(value any, at path) (found []string) {
	switch value := value.(type) {
	case []any:
		for i, item := range value {
			found = append(found, partialTemplates(item, at.index(i))...)
		}
	case object:
		key := at[len(at)-1].key
		if strings.HasSuffix(strings.ToLower(key), "podtemplate") && len(templatesBelow(value, at, "")) == 0 {
			return []string{at.String()}
		}
		for _, key := range slices.Sorted(maps.Keys(value)) {
			if !slices.Contains(describesPods, key) {
				found = append(found, partialTemplates(value[key], at.key(key))...)
			}
		}
	}
	return found
}

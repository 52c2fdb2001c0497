// Package manifest finds the pods and pod templates in a stream of Kubernetes manifests.
package manifest

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	kubejson "k8s.io/apimachinery/pkg/util/json"
	"k8s.io/apimachinery/pkg/util/yaml"

	"istio-cni/pkg/mesh"
)

const maxSize = 32 << 20

// Read reads a stream into UTF-8, as kubectl does.
func Read(r io.Reader) ([]byte, error) {
	data, err := io.ReadAll(io.LimitReader(transform.NewReader(r, unicode.BOMOverride(transform.Nop)), maxSize+1))
	if len(data) > maxSize {
		return nil, fmt.Errorf("the input is larger than the limit of %d MiB", maxSize>>20)
	}
	return data, err
}

type object = map[string]any

// decode uses kubectl's own decoder, and leaves out empty documents.
func decode(data []byte) (docs []object, err error) {
	for decoder := yaml.NewYAMLOrJSONDecoder(bytes.NewReader(data), 4096); ; {
		var raw json.RawMessage
		var doc object
		if err = decoder.Decode(&raw); err == nil && len(raw) > 0 && kubejson.Unmarshal(raw, &doc) != nil {
			err = errors.New("it is not a Kubernetes object")
		}
		switch {
		case errors.Is(err, io.EOF):
			return docs, nil
		case err != nil:
			return nil, fmt.Errorf("document %d: %w", len(docs)+1, err)
		case len(doc) > 0 && text(doc, "kind") == "":
			return nil, fmt.Errorf("document %d has no kind, so it is not a Kubernetes object", len(docs)+1)
		case len(doc) > 0 && misspelt(text(doc, "kind")):
			return nil, fmt.Errorf("document %d has the kind %q, which Kubernetes would not know", len(docs)+1, text(doc, "kind"))
		case len(doc) > 0:
			docs = append(docs, doc)
		}
	}
}

var kindPattern = regexp.MustCompile(`^[A-Za-z][A-Za-z0-9-]*$`)

// misspelt catches what would otherwise be passed over as some custom kind.
func misspelt(kind string) bool {
	return !kindPattern.MatchString(kind) || slices.ContainsFunc([]string{"Pod", "Namespace", "List"}, func(known string) bool {
		return kind != known && strings.EqualFold(kind, known)
	})
}

func text(o object, path ...string) string {
	value, _, _ := unstructured.NestedString(o, path...)
	return value
}

// A step leads into a mapping by key, or into a list by index.
type step struct {
	key   string
	index int
}

// walk visits an object or, if it is a list or an OpenShift template, the objects in it.
func walk(o object, path []step, visit func(o object, path []step)) {
	var key string
	if kind := text(o, "kind"); strings.HasSuffix(kind, "List") {
		key = "items"
	} else if kind == "Template" {
		key = "objects"
	}
	items, holdsObjects := o[key].([]any)
	if !holdsObjects {
		visit(o, path)
	}
	for i, item := range items {
		if item, ok := item.(object); ok {
			walk(item, append(slices.Clip(path), step{key: key}, step{index: i}), visit)
		}
	}
}

// templateOf returns an object's pod or pod template, and the keys that lead to it. Going by shape
// covers custom workloads too.
func templateOf(o object) (template object, keys []string) {
	for _, keys := range [][]string{{}, {"template"}, {"spec", "template"}, {"spec", "jobTemplate", "spec", "template"}} {
		value, _, _ := unstructured.NestedFieldNoCopy(o, keys...)
		template, _ := value.(object)
		_, found, _ := unstructured.NestedFieldNoCopy(template, "spec", "containers")
		if kind := text(o, "kind"); len(keys) == 0 && (kind == "Pod" || kind == "" && found) || len(keys) > 0 && found {
			return template, keys
		}
	}
	return nil, nil
}

// about says which object an error is in.
func about(o object, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s %s: %w", cmp.Or(text(o, "kind"), "Pod"), nameOf(o), err)
}

func nameOf(o object) string {
	return cmp.Or(text(o, "metadata", "name"), text(o, "metadata", "generateName"))
}

// Pod is a pod, or a workload's template under the workload's name and namespace.
type Pod struct {
	mesh.Pod
	Status struct {
		PodIPs []struct{ IP string }
	}
}

// Pods returns the stream's pods, and the labels of its namespaces.
func Pods(data []byte) (pods []Pod, namespaces map[string]map[string]string, err error) {
	docs, err := decode(data)
	namespaces = map[string]map[string]string{}
	for _, doc := range docs {
		walk(doc, nil, func(o object, _ []step) {
			var pod Pod
			template, _ := templateOf(o)
			if text(o, "kind") == "Namespace" {
				err = errors.Join(err, about(o, convert(o, &pod)))
				namespaces[pod.Name] = pod.Labels
			} else if template != nil {
				err = errors.Join(err, about(o, convert(template, &pod)))
				pod.Name, pod.Namespace = nameOf(o), text(o, "metadata", "namespace")
				pods = append(pods, pod)
			}
		})
	}
	return pods, namespaces, err
}

func convert(part object, into *Pod) error {
	for _, field := range []string{"labels", "annotations"} {
		values, _, _ := unstructured.NestedFieldNoCopy(part, "metadata", field)
		all, _ := values.(object)
		for key, value := range all {
			if _, ok := value.(string); !ok && value != nil {
				return fmt.Errorf("the value %v of %s must be a string; put it in quotes", value, key)
			}
		}
	}
	data, err := json.Marshal(part)
	return errors.Join(err, json.Unmarshal(data, into))
}

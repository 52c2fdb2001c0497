// Package manifest finds the pods and pod templates in a stream of Kubernetes manifests.
package manifest

import (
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
func decode(data []byte) ([]object, error) {
	var docs []object
	// To YAML a lone CR ends a line, but the decoder would drop each document that follows one.
	text := strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(string(data))
	decoder := yaml.NewYAMLOrJSONDecoder(strings.NewReader(text), 4096)
	for {
		doc, err := decodeNext(decoder, text)
		if errors.Is(err, io.EOF) {
			return docs, nil
		}
		if err != nil {
			return nil, fmt.Errorf("document %d: %w", len(docs)+1, err)
		}
		if len(doc) > 0 {
			docs = append(docs, doc)
		}
	}
}

func decodeNext(decoder *yaml.YAMLOrJSONDecoder, text string) (object, error) {
	var raw json.RawMessage
	if err := decoder.Decode(&raw); err != nil {
		return nil, withLikelyCause(err, text)
	}
	if len(raw) == 0 {
		return nil, nil
	}
	var doc object
	if err := kubejson.Unmarshal(raw, &doc); err != nil {
		return nil, errors.New("it is not a Kubernetes object")
	}
	switch kind := kindOf(doc); {
	case len(doc) == 0:
		return nil, nil
	case kind == "":
		return nil, errors.New("it has no kind, so it is not a Kubernetes object")
	case misspelt(kind):
		return nil, fmt.Errorf("it has the kind %q, which Kubernetes would not know", kind)
	}
	return doc, nil
}

// withLikelyCause names what text often picks up from a web page or an editor. The parser's own words
// for these do not help, and the eye cannot see some of them.
func withLikelyCause(err error, text string) error {
	if errors.Is(err, io.EOF) {
		return err
	}
	for i, line := range strings.Split(text, "\n") {
		var cause string
		switch content := strings.TrimLeft(line, " "); {
		case strings.HasPrefix(line, "```"):
			cause = "is a Markdown fence; remove it"
		case strings.HasPrefix(content, "\t"):
			cause = "is indented with a tab; use spaces"
		case strings.HasPrefix(content, "\u00a0") || strings.Contains(content, ":\u00a0"):
			cause = "has a no-break space; use a plain one"
		case strings.HasPrefix(content, "{{") || strings.Contains(content, ": {{"):
			cause = "has a template's {{; render it first, as with helm template"
		case strings.HasPrefix(content, "//"):
			cause = "is a // comment; remove it"
		default:
			continue
		}
		return fmt.Errorf("%w. Line %d of the input %s", err, i+1, cause)
	}
	return err
}

var kindPattern = regexp.MustCompile(`^[A-Za-z][A-Za-z0-9-]*$`)

// misspelt catches what would otherwise be passed over as some custom kind.
func misspelt(kind string) bool {
	otherCase := func(known string) bool { return kind != known && strings.EqualFold(kind, known) }
	return !kindPattern.MatchString(kind) || slices.ContainsFunc([]string{"Pod", "Namespace", "List"}, otherCase)
}

// Pod is a pod, or a workload's template under the workload's name and namespace.
type Pod struct {
	mesh.Pod
	// Kind is that of the pod or its workload.
	Kind string
	// Workload is the workload's own metadata, and Job that of a CronJob's Job template. Both are empty for an unknown
	// kind, which may pass its labels on to its pods.
	Workload, Job mesh.Meta
	// Template is the path to the template in its workload. It is set if the workload has several.
	Template string
	// IPs are the addresses in the pod's status.
	IPs []string
}

// Contents are what a stream says about pods.
type Contents struct {
	Pods []Pod
	// Namespaces holds the metadata of each Namespace, by its name.
	Namespaces map[string]mesh.Meta
}

// podFields are what is read from a pod or a template.
type podFields struct {
	mesh.Pod
	Status struct {
		PodIPs []struct {
			IP string `json:"ip"`
		} `json:"podIPs"`
	} `json:"status"`
}

// objectFields are what is read from a workload or a Namespace.
type objectFields struct {
	Metadata struct {
		mesh.Meta
		GenerateName string `json:"generateName"`
	} `json:"metadata"`
}

// cronJobFields are what is read from a CronJob besides.
type cronJobFields struct {
	Spec struct {
		JobTemplate objectFields `json:"jobTemplate"`
	} `json:"spec"`
}

// Parse returns the stream's pods and namespaces.
func Parse(data []byte) (Contents, error) {
	contents := Contents{Namespaces: map[string]mesh.Meta{}}
	docs, err := decode(data)
	if err != nil {
		return contents, err
	}
	for _, doc := range docs {
		for _, r := range resourcesOf(doc, nil) {
			if err := contents.add(r); err != nil {
				return contents, r.about(err)
			}
		}
	}
	return contents, nil
}

func (c *Contents) add(r resource) error {
	templates := r.templates()
	isNamespace := kindOf(r.object) == "Namespace"
	if len(templates) == 0 && !isNamespace {
		return nil
	}
	var owner objectFields
	if err := convert(r.object, nil, &owner); err != nil {
		return err
	}
	if r.name() == "" {
		return errors.New("it has no name; set metadata.name")
	}
	var cron cronJobFields
	if kindOf(r.object) == "CronJob" {
		if err := convert(r.object, nil, &cron); err != nil {
			return err
		}
	}
	if isNamespace {
		c.Namespaces[owner.Metadata.Name] = owner.Metadata.Meta
	}
	for _, t := range templates {
		var fields podFields
		if err := convert(t.object, t.path, &fields); err != nil {
			return err
		}
		pod := Pod{Pod: fields.Pod, Kind: cmp.Or(kindOf(r.object), "Pod")}
		if slices.Contains(makePods, pod.Kind) || pod.Kind == "Rollout" || pod.Kind == "DeploymentConfig" {
			pod.Workload, pod.Job = owner.Metadata.Meta, cron.Spec.JobTemplate.Metadata.Meta
		}
		pod.Name = r.name()
		pod.Namespace = t.namespace
		if len(templates) > 1 {
			pod.Template = t.path.String()
		}
		for _, reported := range fields.Status.PodIPs {
			pod.IPs = append(pod.IPs, reported.IP)
		}
		c.Pods = append(c.Pods, pod)
	}
	return nil
}

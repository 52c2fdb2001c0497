package manifest

import (
	"bytes"
	"errors"
	"reflect"
	"slices"

	"k8s.io/apimachinery/pkg/util/yaml"

	"istio-cni/pkg/annotation"
	"istio-cni/pkg/mesh"
)

var errShared = errors.New("a pod's metadata uses a YAML anchor, alias, merge key, tag, explicit key or " +
	"repeated key, so it cannot be changed alone; write it out plainly")

// Annotate adds our plugin to the Multus networks of each pod and pod template, and says how many
// there are. It splices the text, so comments, order and layout stay, and then reads its own output
// to prove that nothing else has changed.
func Annotate(data []byte) (out []byte, pods int, err error) {
	docs, err := decode(data)
	if err != nil {
		return nil, 0, err
	}
	source, err := parseSource(data)
	if err != nil {
		return nil, 0, err
	}
	if len(source.docs) != len(docs) {
		return nil, 0, errors.New("cannot tell where the documents begin; put --- on a line of its own between them")
	}
	for i, doc := range docs {
		for _, r := range resourcesOf(doc, nil) {
			for _, t := range r.templates() {
				pods++
				if err := addNetwork(source, source.docs[i], r, t); err != nil {
					return nil, 0, r.about(err)
				}
			}
		}
	}
	out = source.edited()
	if !decodesTo(out, docs) {
		return nil, 0, errShared
	}
	return out, pods, nil
}

// addNetwork edits the text, and also the decoded template, which is what the text must decode to.
func addNetwork(source *source, doc document, r resource, t template) error {
	var pod podFields
	if err := convert(t.object, t.path, &pod); err != nil {
		return err
	}
	before := pod.Annotations[annotation.Networks]
	networks, err := mesh.MultusWithPlugin(before)
	if err != nil || networks == before {
		return err
	}
	mapping, at := t.object, slices.Concat(r.path, t.path)
	for _, key := range []string{"metadata", "annotations"} {
		inner, exists := mapping[key].(object)
		if !exists {
			inner = object{}
			mapping[key] = inner
		}
		mapping, at = inner, at.key(key)
	}
	mapping[annotation.Networks] = networks
	return source.set(doc, at.key(annotation.Networks), networks)
}

func decodesTo(data []byte, want []object) bool {
	got, err := decode(data)
	return err == nil && reflect.DeepEqual(got, want)
}

// Join makes one stream of several, which kubectl reads as it would read each in turn.
func Join(streams [][]byte) ([]byte, error) {
	if len(streams) == 1 {
		return streams[0], nil
	}
	// JSON objects simply follow each other. Among YAML documents, each needs a marker.
	needsMarkers := slices.ContainsFunc(streams, func(s []byte) bool { return !yaml.IsJSONBuffer(s) })
	var joined []byte
	var want []object
	for _, stream := range streams {
		docs, err := decode(stream)
		if err != nil {
			return nil, err
		}
		want = append(want, docs...)
		if needsMarkers && !bytes.HasPrefix(stream, []byte("---")) {
			joined = append(joined, "---\n"...)
		}
		joined = append(joined, stream...)
		if !bytes.HasSuffix(joined, []byte("\n")) {
			joined = append(joined, '\n')
		}
	}
	if !decodesTo(joined, want) {
		return nil, errors.New("these files would change their meaning in one stream; give one -f at a time")
	}
	return joined, nil
}

// Object returns a stream's one object or, as kubectl would, a List of its objects.
func Object(data []byte) (any, error) {
	docs, err := decode(data)
	if len(docs) == 1 {
		return docs[0], nil
	}
	return object{"apiVersion": "v1", "kind": "List", "items": append([]object{}, docs...)}, err
}

package manifest

import (
	"errors"
	"reflect"
	"slices"

	"istio-cni/internal/pure/annotation"
	"istio-cni/internal/pure/multus"
)

// Annotate adds our plugin to the Multus networks of each pod and pod template. It splices the
// text, so comments, order and layout stay, and then reads its own output to prove that nothing
// else has changed.
func Annotate(data []byte) ([]byte, error) {
	docs, err := decode(data)
	if err != nil {
		return nil, err
	}
	source, err := parseSource(data)
	if err != nil {
		return nil, err
	}
	if len(source.docs) != len(docs) {
		return nil, errors.New("cannot tell where the documents begin; put --- on a line of its own between them")
	}
	var splices []splice
	for i, doc := range docs {
		walk(doc, nil, func(o object, path []step) {
			template, keys := templateOf(o)
			if template == nil {
				return
			}
			networks, changed, failure := addNetwork(template)
			if failure == nil && changed {
				for _, key := range append(keys, "metadata", "annotations", annotation.Networks) {
					path = append(slices.Clip(path), step{key: key})
				}
				var s splice
				s, failure = source.set(source.docs[i], path, networks)
				splices = append(splices, s)
			}
			err = errors.Join(err, about(o, failure))
		})
	}
	if err != nil {
		return nil, err
	}
	out := source.with(splices)
	if after, err := decode(out); err != nil || !reflect.DeepEqual(after, docs) {
		return nil, errShared
	}
	return out, nil
}

var errShared = errors.New("a pod's metadata uses a YAML anchor, alias, merge key, tag, explicit key or repeated key, so it cannot be changed alone; write it out plainly")

// addNetwork changes the decoded template, which is then what the output must decode to.
func addNetwork(template object) (networks string, changed bool, err error) {
	var pod Pod
	if err := convert(template, &pod); err != nil {
		return "", false, err
	}
	if networks, err = multus.With(pod.Annotations[annotation.Networks]); err != nil || networks == pod.Annotations[annotation.Networks] {
		return "", false, err
	}
	for _, key := range []string{"metadata", "annotations"} {
		if _, ok := template[key].(object); !ok {
			template[key] = object{}
		}
		template = template[key].(object)
	}
	template[annotation.Networks] = networks
	return networks, true, nil
}

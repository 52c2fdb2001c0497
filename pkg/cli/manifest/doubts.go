package manifest

import (
	"fmt"
	"maps"
	"slices"
	"strings"
)

// makePods are kinds that are known to make pods, so that finding no template in one is worth a word.
var makePods = []string{
	"Deployment", "StatefulSet", "DaemonSet", "ReplicaSet", "ReplicationController", "Job", "CronJob", "VirtualMachine",
}

// Doubts names what seems to make pods, and is passed over for lack of spec.containers. It says nothing
// of a stream that cannot be read, since Parse and Annotate do.
func Doubts(data []byte) (doubts []string) {
	docs, _ := decode(data)
	for _, doc := range docs {
		for _, r := range resourcesOf(doc, nil) {
			places := partialTemplates(r.object["spec"], path{}.key("spec"))
			if len(places) == 0 && slices.Contains(makePods, kindOf(r.object)) && len(r.templates()) == 0 {
				places = []string{"its template"}
			}
			for _, place := range places {
				doubts = append(doubts,
					fmt.Sprintf("%s %s: %s has no spec.containers, so it is passed over", kindOf(r.object), r.name(), place))
			}
		}
	}
	return doubts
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

package mesh

// This file reads and extends the annotation that lists a pod's Multus networks.

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"istio-cni/pkg/annotation"
)

// multusName is the name of our network in Multus.
const multusName = "istio-cni"

// MultusAttachment is the NetworkAttachmentDefinition that the chart makes.
const MultusAttachment = "default/" + multusName

func isJSON(networks string) bool { return strings.ContainsAny(networks, `[{"`) }

func multusNetworks(networks string) (names []string, err error) {
	if !isJSON(networks) {
		for item := range strings.SplitSeq(networks, ",") {
			name, _, _ := strings.Cut(item[strings.LastIndex(item, "/")+1:], "@")
			names = append(names, strings.TrimSpace(name))
		}
		return names, nil
	}
	var list []struct{ Name string }
	if err := json.Unmarshal([]byte(networks), &list); err != nil {
		return nil, fmt.Errorf("%s holds brackets or quotes, so Multus reads it as a JSON list of objects, "+
			`which it is not; write it as [{"name":"NETWORK"}] or as NETWORK,NETWORK`, annotation.Networks)
	}
	for _, item := range list {
		names = append(names, item.Name)
	}
	return names, nil
}

// MultusListsPlugin reports whether the annotation's value has our plugin, in any spelling.
func MultusListsPlugin(networks string) bool {
	names, _ := multusNetworks(networks)
	return slices.Contains(names, multusName)
}

// MultusWithPlugin returns the value with our plugin last, and all else as it was.
func MultusWithPlugin(networks string) (string, error) {
	names, err := multusNetworks(networks)
	if err != nil || slices.Contains(names, multusName) {
		return networks, err
	}
	if isJSON(networks) {
		const entry = `{"name":"` + multusName + `","namespace":"default"}`
		at := len(strings.TrimRight(networks[:strings.LastIndex(networks, "]")], " \t\r\n"))
		if len(names) == 0 {
			return networks[:at] + entry + networks[at:], nil
		}
		return networks[:at] + "," + entry + networks[at:], nil
	}
	// Multus takes an empty item for a network with no name.
	networks = strings.TrimRight(networks, ", \t\r\n")
	if networks == "" {
		return MultusAttachment, nil
	}
	return networks + "," + MultusAttachment, nil
}

package mesh

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"istio-cni/pkg/annotation"
)

func TestAmbientAnnotations(t *testing.T) {
	all := values{
		annotation.ExcludeInboundPorts: "9090", annotation.ExcludeOutboundPorts: " 3306,\r\n8000-8100",
		annotation.ExcludeOutboundIPRanges: "192.0.2.7", annotation.ExcludeInterfaces: "net+",
	}
	const nothing = "[] [] [] [] []"
	for name, c := range map[string]struct {
		allowed     bool
		annotations values
		want        string
		warnings    []string
	}{
		"exclusions": {true, all, "[9090] [3306 8000-8100] [192.0.2.7/32] [net+] []", nil},
		"exclusions that the operator has not allowed": {false, all, nothing, []string{
			"excludeInboundPorts", "excludeOutboundPorts", "excludeOutboundIPRanges", "AMBIENT_POD_EXCLUSIONS=true",
		}},
		"an empty exclusion asks for nothing": {false, values{annotation.ExcludeInterfaces: " "}, nothing, nil},
		"one bad item voids all exclusions": {
			true, values{annotation.ExcludeInboundPorts: "9090", annotation.ExcludeOutboundPorts: "3306,mysql"},
			nothing, []string{`excludeOutboundPorts="3306,mysql": "mysql" is not a port`},
		},
		"a star excludes nothing": {true, values{annotation.ExcludeOutboundIPRanges: "*"}, nothing, []string{`"*"`}},
		"too many items": {
			true, values{annotation.ExcludeInboundPorts: strings.Repeat("80,", maxListItems+1)},
			nothing, []string{"the limit is 4096"},
		},
		"good interfaces are captured beside a bad one": {
			false, values{annotation.VirtualInterfaces: "docker0,a-name-that-is-too-long,br+"},
			"[] [] [] [] [docker0 br+]", []string{`"a-name-that-is-too-long" is not an interface`},
		},
	} {
		pod := &Pod{Meta: Meta{Labels: values{annotation.DataplaneMode: "ambient"}, Annotations: c.annotations}}
		plan, err := Settings{Ambient: true, PodExclusions: c.allowed}.Decide(pod, nil)
		if err != nil || plan.Mode != Ambient {
			t.Fatalf("%s: got %+v, %v", name, plan, err)
		}
		a := plan.Capture.Ambient
		got := fmt.Sprint(
			a.ExcludeInboundPorts, a.ExcludeOutboundPorts, a.ExcludeOutboundRanges, a.ExcludeInterfaces, a.VirtualInterfaces)
		if got != c.want || !slices.EqualFunc(plan.Warnings, c.warnings, strings.Contains) {
			t.Errorf("%s: got %s with the warnings %q, want %s and %q", name, got, plan.Warnings, c.want, c.warnings)
		}
	}
}

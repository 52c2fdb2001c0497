package mesh

import (
	"fmt"
	"strings"
	"testing"

	"istio-cni/pkg/annotation"
	"istio-cni/pkg/rules"
)

func TestListsShareOneBudget(t *testing.T) {
	many := func(count int, item func(int) string) string {
		var all []string
		for i := range count {
			all = append(all, item(i))
		}
		return strings.Join(all, ",")
	}
	for name, c := range map[string]struct {
		virtual, ranges, wildcards int
		fits                       bool
	}{
		"many interfaces":  {4096, 1, 0, true},
		"many ranges":      {2, 4096, 0, true},
		"some wildcards":   {0, 4096, 512, true},
		"a product":        {250, 250, 0, false},
		"only wildcards":   {0, 1, 4096, false},
		"half of each, +1": {64, 64, 257, false},
	} {
		ranges := many(c.ranges, func(i int) string { return fmt.Sprintf("10.%d.%d.1", i/256, i%256) })
		annotations := map[string]string{
			annotation.VirtualInterfaces:       many(c.virtual, func(i int) string { return fmt.Sprint("v", i) }),
			annotation.ExcludeInterfaces:       many(c.wildcards, func(i int) string { return fmt.Sprint("w", i, "x+") }),
			annotation.IncludeOutboundIPRanges: ranges,
			annotation.ExcludeOutboundIPRanges: ranges,
		}
		err := readAnnotations(&rules.Sidecar{}, annotations)
		if (err == nil) != c.fits || err != nil && !strings.Contains(err.Error(), "the limit is 8192") {
			t.Errorf("%s: a sidecar pod gets %v", name, err)
		}
		var pod Pod
		pod.Annotations = annotations
		plan := Settings{PodExclusions: true}.ambientPlan(&pod, "")
		excludes := len(plan.Capture.Ambient.ExcludeOutboundRanges) > 0
		if excludes != c.fits || (len(plan.Warnings) == 0) != c.fits {
			t.Errorf("%s: an ambient pod has exclusions: %t, and the warnings %q", name, excludes, plan.Warnings)
		}
	}
}

package install

import (
	"cmp"
	"os"
	"testing"

	"sigs.k8s.io/yaml"
)

func TestAdviceKnowsTheChartsDirectories(t *testing.T) {
	var chart map[string]struct{ CNIConfDir, CNIBinDir string }
	data, _ := os.ReadFile("../../deploy/charts/istio-cni/files/platforms.yaml")
	if err := yaml.Unmarshal(data, &chart); err != nil {
		t.Fatal(err)
	}
	for _, p := range platforms {
		if c := chart[p.name]; cmp.Or(c.CNIConfDir, chart["any"].CNIConfDir) != p.confDir || c.CNIBinDir != p.binDir {
			t.Errorf("the agent has %v, and the chart %v", p, c)
		}
	}
}

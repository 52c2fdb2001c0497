package install

import (
	"cmp"
	"os"
	"testing"

	"sigs.k8s.io/yaml"
)

func TestAdviceKnowsTheChartsDirectories(t *testing.T) {
	type directories struct{ CNIConfDir, CNIBinDir string }
	var chart struct {
		Node      directories
		Platforms map[string]directories
	}
	data, err := os.ReadFile("../../deploy/charts/istio-cni/files/presets.yaml")
	if err != nil {
		t.Fatal(err)
	}
	if err := yaml.Unmarshal(data, &chart); err != nil {
		t.Fatal(err)
	}
	for _, p := range platforms {
		c := chart.Platforms[p.name]
		if cmp.Or(c.CNIConfDir, chart.Node.CNIConfDir) != p.confDir || c.CNIBinDir != p.binDir {
			t.Errorf("the agent has %v, and the chart %v", p, c)
		}
	}
}

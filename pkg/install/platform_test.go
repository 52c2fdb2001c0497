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
		Node           directories
		Platforms      map[string]directories
		OlderPlatforms map[string]struct{ Values directories }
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
		// A current k3d has the directories of k3s, so only an older one needs advice of its own.
		c.CNIBinDir = cmp.Or(chart.OlderPlatforms[p.name].Values.CNIBinDir, c.CNIBinDir)
		if cmp.Or(c.CNIConfDir, chart.Node.CNIConfDir) != p.confDir || c.CNIBinDir != p.binDir {
			t.Errorf("the agent has %v, and the chart %v", p, c)
		}
	}
}

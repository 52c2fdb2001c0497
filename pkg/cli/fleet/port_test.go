package fleet

import (
	"fmt"
	"testing"

	"sigs.k8s.io/yaml"

	"istio-cni/pkg/cli/cluster"
)

func TestEachAgentIsAskedOnItsOwnPort(t *testing.T) {
	const (
		variable   = `spec: {containers: [{name: %s, env: [{name: INSPECT_PORT, value: "%d"}]}]}`
		annotation = `metadata: {annotations: {cni.istio.io/inspect-port: "9001"}}`
		setting    = 9002
	)
	for text, want := range map[string]uint16{
		fmt.Sprintf(variable, "install-cni", 9000):                     9000,
		fmt.Sprintf(variable, "install-cni", 9000) + "\n" + annotation: 9000,
		fmt.Sprintf(variable, "install-cni", 0):                        0,
		fmt.Sprintf(variable, "other", 9000):                           setting,
		annotation:                                                     9001,
	} {
		var pod cluster.Pod
		if err := yaml.Unmarshal([]byte(text+"\nstatus: {phase: Running}"), &pod); err != nil {
			t.Fatal(err)
		}
		if port, err := inspectPort(&pod, setting); port != want || (err != nil) != (want == 0) {
			t.Errorf("%s: the port is %d (%v), want %d", text, port, err, want)
		}
	}
}

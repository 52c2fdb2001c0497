package fleet

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"istio-cni/pkg/cli/cluster"
)

const asPluginVariable = "FLEET_TEST_AS_PLUGIN"

// TestMain lets the benchmark run the plugin as a process of its own, which prints its peak memory.
// The figure that wait4 gives would include the parent's.
func TestMain(m *testing.M) {
	if os.Getenv(asPluginVariable) == "" {
		os.Exit(m.Run())
	}
	status := Main()
	text, _ := os.ReadFile("/proc/self/status")
	_, peak, _ := strings.Cut(string(text), "VmHWM:")
	fmt.Fprint(os.Stderr, peak)
	os.Exit(status)
}

// BenchmarkThousandAgents runs status, with its default flags, on 1,000 nodes of 30 pods. Each agent takes
// 100 ms, and every hundredth never answers. The last is one of those, which is the worst order.
func BenchmarkThousandAgents(b *testing.B) {
	const nodes, podsEach = 1000, 30
	w := newWorld(b)
	// This stands for the fields of a real pod that the plugin reads past.
	bulk := strings.Repeat(`{"manager":"kubelet","fieldsV1":{"f:status":{"f:phase":{},"f:podIP":{}}}},`, 25) + "{}"
	for n := range nodes {
		a := agent{node: fmt.Sprintf("node-%04d", n), before: func() { time.Sleep(100 * time.Millisecond) }}
		for p := range podsEach {
			name := fmt.Sprintf("checkout-7d9f6b5c4d-%04d%02d", n, p)
			w.Add("pods", fmt.Sprintf(`{"metadata":{"name":%q,"namespace":"shop","uid":%[1]q,"managedFields":[%s],`+
				`"labels":{"app":"checkout","pod-template-hash":"7d9f6b5c4d"},`+
				`"annotations":{"ambient.istio.io/redirection":"enabled"}},`+
				`"spec":{"nodeName":%q,"containers":[{"name":"app"}]},`+
				`"status":{"phase":"Running","podIPs":[{"ip":"10.0.0.1"}]}}`, name, bulk, a.node))
			a.pods = append(a.pods, captured(name))
		}
		w.addNode(a.node, a)
		if n%100 == 99 {
			w.serve(a.node, silent)
		}
	}

	var peakKiB int
	var cpu time.Duration
	for b.Loop() {
		var stderr strings.Builder
		plugin := exec.CommandContext(b.Context(), os.Args[0], "status", "-o", "json", "--kubeconfig", w.Kubeconfig)
		plugin.Env, plugin.Stderr = []string{asPluginVariable + "=1"}, &stderr
		// It exits with 1, for the unknown nodes.
		out, _ := plugin.Output()
		var status cluster.Status
		var kib int
		_, err := fmt.Sscan(stderr.String(), &kib)
		if err != nil || json.Unmarshal(out, &status) != nil {
			b.Fatalf("the plugin failed: %s", stderr.String())
		}
		if answered := len(answering(status)); answered != 990 || len(status.Nodes) != nodes {
			b.Fatalf("%d of %d nodes answered", answered, len(status.Nodes))
		}
		peakKiB = max(peakKiB, kib)
		cpu += plugin.ProcessState.UserTime() + plugin.ProcessState.SystemTime()
	}
	b.ReportMetric(float64(peakKiB)/1024, "peak-MiB")
	b.ReportMetric(cpu.Seconds()/float64(b.N), "cpu-s/op")
}

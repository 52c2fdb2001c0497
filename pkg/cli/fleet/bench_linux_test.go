package fleet

import (
	"bytes"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"istio-cni/pkg/agentapi"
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

// BenchmarkThousandAgents runs status, with its default flags, on thousands of nodes of 30 pods. Each agent takes
// 100 ms, and every hundredth never answers. The last is one of those, which is the worst order.
func BenchmarkThousandAgents(b *testing.B) {
	for _, nodes := range []int{1000, 5000} {
		b.Run(fmt.Sprint(nodes), func(b *testing.B) { benchmarkStatus(b, nodes) })
	}
}

func benchmarkStatus(b *testing.B, nodes int) {
	const podsEach = 30
	w := newWorld(b)
	for n := range nodes {
		a := agent{node: fmt.Sprintf("node-%04d", n), before: func() { time.Sleep(100 * time.Millisecond) }}
		for p := range podsEach {
			name := fmt.Sprintf("checkout-7d9f6b5c4d-%04d%02d", n, p)
			w.addBulkyPod(name, a.node)
			a.pods = append(a.pods, captured(name))
		}
		w.addNode(a.node, a)
		if n%100 == 99 {
			w.serve(a.node, silent)
		}
	}

	measure(b, w, "status -o json", func(out []byte) bool {
		var status cluster.Status
		return json.Unmarshal(out, &status) == nil && len(answering(status)) == nodes*99/100 &&
			len(status.Nodes) == nodes
	})
}

// BenchmarkWeekOfThousandNodes runs report on a week of 300,000 pod lives in 50 namespaces. 1,000 nodes run 30 pods
// each, and 200 more have gone. One life in a hundred had a gap. Each agent takes 100 ms.
func BenchmarkWeekOfThousandNodes(b *testing.B) {
	w := newWorld(b)
	now := time.Now()
	for n := range 1200 {
		history := weekOf(n, now)
		if n < 1000 {
			for p := range 30 {
				name := fmt.Sprintf("checkout-7d9f6b5c4d-%04d%02d", n, p)
				w.addBulkyPod(name, history.Node)
				outage := agentapi.Span{From: now.Add(-time.Hour), Until: now.Add(-time.Hour + time.Second)}
				history.Pods = append(history.Pods, podWith(name, outage, agentapi.Condition{Unserved: true}))
			}
			answer := remembering(history)
			w.addNode(history.Node, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				time.Sleep(100 * time.Millisecond)
				answer.ServeHTTP(w, r)
			}))
		}
		w.store(history)
	}
	for format, total := range map[string]string{
		"table": "3000 of 300600", "csv": "3000 of 300600", "html": "3000 of 300600", "json": `"meshPods": 300600`,
	} {
		b.Run(format, func(b *testing.B) {
			measure(b, w, "report --since 1w -o "+format, func(out []byte) bool { return bytes.Contains(out, []byte(total)) })
		})
	}
}

// weekOf returns a node's ended pods, nearly each in a count of its own, which is the worst case.
func weekOf(n int, now time.Time) agentapi.History {
	history := agentapi.History{Node: fmt.Sprintf("node-%04d", n), Since: noon, Until: now}
	for i := range 223 {
		from := now.Add(-time.Duration(1+i%160)*time.Hour - time.Duration(n)*time.Second)
		history.Counts = append(history.Counts, agentapi.Count{
			Namespace: fmt.Sprint("team-", i%49), Span: agentapi.Span{From: from, Until: from.Add(time.Minute)}, Captured: 1,
		})
	}
	for i := range 2 + n%2 {
		pod := podWith(fmt.Sprint("job-", n, "-", i), history.Counts[i].Span, agentapi.Condition{Cause: "missing"})
		pod.Namespace, pod.Left = fmt.Sprint("team-", n%49), now.Add(-time.Minute)
		history.Pods = append(history.Pods, pod)
	}
	return history
}

func (w world) addBulkyPod(name, node string) {
	// This stands for the fields of a real pod that the plugin reads past.
	bulk := strings.Repeat(`{"manager":"kubelet","fieldsV1":{"f:status":{"f:phase":{},"f:podIP":{}}}},`, 25) + "{}"
	w.Add("pods", fmt.Sprintf(`{"metadata":{"name":%q,"namespace":"shop","uid":%[1]q,"managedFields":[%s],`+
		`"labels":{"app":"checkout","pod-template-hash":"7d9f6b5c4d"},`+
		`"annotations":{"ambient.istio.io/redirection":"enabled"}},`+
		`"spec":{"nodeName":%q,"containers":[{"name":"app"}]},`+
		`"status":{"phase":"Running","podIPs":[{"ip":"10.0.0.1"}]}}`, name, bulk, node))
}

// measure runs the plugin as a process, and checks what it prints.
func measure(b *testing.B, w world, line string, isRight func(out []byte) bool) {
	var peakKiB int
	var cpu time.Duration
	before := ownCPU(b)
	for b.Loop() {
		var stderr strings.Builder
		plugin := exec.CommandContext(b.Context(), os.Args[0], append(strings.Fields(line), "--kubeconfig", w.Kubeconfig)...)
		plugin.Env, plugin.Stderr = []string{asPluginVariable + "=1"}, &stderr
		// It exits with 1, for what it finds.
		out, _ := plugin.Output()
		var kib int
		if _, err := fmt.Sscan(stderr.String(), &kib); err != nil || !isRight(out) {
			b.Fatalf("the plugin printed %.300s and %.300s", out, stderr.String())
		}
		peakKiB = max(peakKiB, kib)
		cpu += plugin.ProcessState.UserTime() + plugin.ProcessState.SystemTime()
	}
	b.ReportMetric(float64(peakKiB)/1024, "peak-MiB")
	b.ReportMetric(cpu.Seconds()/float64(b.N), "cpu-s/op")
	b.ReportMetric((ownCPU(b)-before).Seconds()/float64(b.N), "cluster-cpu-s/op")
}

// ownCPU is that of the simulated cluster, which shares the machine with the plugin.
func ownCPU(b *testing.B) time.Duration {
	var usage syscall.Rusage
	if err := syscall.Getrusage(syscall.RUSAGE_SELF, &usage); err != nil {
		b.Fatal(err)
	}
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

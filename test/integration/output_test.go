package integration

import (
	"flag"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"

	. "istio-cni/test/internal/fixture"
)

var update = flag.Bool("update", false, "rewrite testdata/output with what the commands print now")

// varying matches what differs between runs. Column widths vary with it, so runs of spaces count as two.
var varying = []struct {
	pattern *regexp.Regexp
	name    string
}{
	{regexp.MustCompile(`[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}`), "UID"},
	{regexp.MustCompile(`\d{4}-\d\d-\d\dT[\d:.]+Z`), "TIME"},
	{regexp.MustCompile(`\b10\.\d+\.\d+\.\d+\b`), "ADDRESS"},
	{regexp.MustCompile(`\b(node|ns)\d+\b`), "$1"},
	{regexp.MustCompile(`\b[\d.]+(µs|ms|s)\b`), "DURATION"},
	{regexp.MustCompile(`(Seconds": )[\d.e-]+`), "${1}N"},
	{regexp.MustCompile(`(\S)  +`), "$1  "},
}

// pinned compares a text with the file of that name in testdata/output.
func pinned(t *testing.T, name, text string) {
	t.Helper()
	version := strings.Fields(Run(t, nil, "", Current().Agent(), "--version"))
	text = strings.ReplaceAll(text, version[len(version)-1], "VERSION")
	text = strings.ReplaceAll(text, Repo("deploy"), "deploy")
	for _, v := range varying {
		text = v.pattern.ReplaceAllString(text, v.name)
	}
	path := Repo("test/integration/testdata/output/" + name + ".txt")
	if *update {
		Write(t, path, text)
	}
	if want := Read(path); text != want {
		t.Errorf("%s differs. If users should see that, run this test with -update. It is now:\n%s", path, text)
	}
}

// What users see is an interface, so a change to it must be made on purpose.
func TestWhatUsersSeeIsPinned(t *testing.T) {
	n := newNode(t)
	v := newViewer(n)
	agent, z := n.StartAgent(Backends["nftables"]), n.StartZtunnel()
	namespace := n.Namespace(true)
	healed := n.NewPod(namespace, Spec{Name: "healed"}).Add().Run()
	Eventually(t, soon, enrolled(healed, z))
	flush(t, healed.NS)
	missed := n.NewPod(namespace, Spec{Name: "missed"}).Run()
	excluded := Object{traffic + "excludeOutboundPorts": "3306"}
	sidecar := n.NewPod(namespace, Spec{Name: "sidecar", Sidecar: true, Annotations: excluded}).Add().Run()
	n.NewPod(namespace, Spec{Name: "outside", Labels: Object{AmbientLabel: "none"}}).Add().Run()
	n.NewPod(namespace, Spec{Name: "misspelt", Labels: Object{AmbientLabel: "ambeint"}}).Add().Run()
	Eventually(t, afterSweep, hasEvent(healed, "Healed"))
	Eventually(t, afterSweep, hasEvent(missed, "Repaired"))
	Eventually(t, soon, enrolled(missed, z))
	expose(n, "shop", healed)
	n.API(t, "POST", "/api/v1/namespaces/"+n.System+"/configmaps",
		Object{"metadata": Object{"name": "istio"}, "data": Object{"mesh": "rootNamespace: istio-system"}})

	show := func(name string, run func(format string) Output) {
		var text strings.Builder
		for _, format := range []string{"", " -o json"} {
			out := run(format)
			fmt.Fprintf(&text, "# %s%s exits with %d\n%s%s", name, format, out.Status, out.Stdout, out.Stderr)
		}
		pinned(t, name, text.String())
	}
	onNode := func(line string) func(string) Output {
		return func(format string) Output { return n.Operator(strings.Fields(line + format)...) }
	}
	for _, command := range []string{"status", "doctor", "report"} {
		show("node-"+command, onNode(command))
		show("kubectl-"+command, func(format string) Output { return v.survey(command+format, namespace) })
	}
	show("node-explain", onNode("explain "+sidecar.String()+" --to 192.0.2.7:3306"))
	show("kubectl-explain", func(format string) Output { return v.run("explain %s%s", healed, format) })
	show("kubectl-explain-to", func(format string) Output {
		return v.run("explain %s --to shop.%s:80%s", sidecar, namespace, format)
	})
	show("explain-file", onNode("explain -f "+Repo("deploy/examples/excluded.yaml")))
	pinned(t, "events", strings.Join(slices.Concat(healed.Events(), missed.Events(), sidecar.Events()), "\n")+"\n")
	pinned(t, "metrics", strings.Join(agent.MetricTypes(), "\n")+"\n")
}

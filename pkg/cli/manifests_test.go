package cli

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"golang.org/x/text/encoding/unicode"
	"sigs.k8s.io/yaml"
)

func run(stdin string, args ...string) (string, error) {
	var out strings.Builder
	root := &cobra.Command{SilenceUsage: true, SilenceErrors: true}
	root.AddCommand(NodeCommands(nil)...)
	root.SetArgs(append(args, "-f", "-"))
	root.SetIn(strings.NewReader(stdin))
	root.SetOut(&out)
	err := root.Execute()
	return out.String(), err
}

const deployment = `apiVersion: apps/v1
kind: Deployment
metadata:
  name: cart  # naïve comment
spec:
  template:
    metadata:
      annotations:
        k8s.v1.cni.cncf.io/networks: macvlan-conf
        sidecar.istio.io/status: "{}"
        traffic.sidecar.istio.io/excludeOutboundPorts: "5432"
    spec:
      containers:
      - name: istio-proxy
`

// forms returns the deployment in each way that kubectl reads it.
func forms() map[string]string {
	asJSON, _ := yaml.YAMLToJSON([]byte(deployment))
	return map[string]string{
		"YAML":      deployment,
		"CRLF":      strings.ReplaceAll(deployment, "\n", "\r\n"),
		"CR":        strings.ReplaceAll("kind: Service\n---\n"+deployment, "\n", "\r"),
		"1337.0":    strings.Replace(string(asJSON), `proxy"`, `proxy","securityContext":{"runAsUser":1337.0}`, 1),
		"indented":  strings.ReplaceAll(strings.ReplaceAll(deployment, "  ", "    "), "- name", "-   name"),
		"documents": "---\n# Source: chart\n---\nkind: Service\n--- # the workload\n" + deployment + "---\n",
		"List":      "kind: List\nitems:\n- " + strings.ReplaceAll(deployment, "\n", "\n  "),
		"JSON":      string(asJSON),
		"JSON List": "{\n\t\"kind\": \"List\",\n\t\"items\": [" + string(asJSON) + "]\n}\n",
		"escapes":   strings.Replace(string(asJSON), `"kind"`, `"note":"a\/b \ud83d\ude00","kind"`, 1),
		"Template":  "kind: Template\nobjects:\n- " + strings.ReplaceAll(deployment, "\n", "\n  "),
		"JSON, two": `{"kind":"Service"}` + "\n" + string(asJSON),
	}
}

func TestExplainReadsWhatKubectlReads(t *testing.T) {
	all := forms()
	all["BOM"] = "\ufeff" + deployment
	all["UTF-16"], _ = unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(deployment)
	for name, text := range all {
		out, err := run(text, "explain", "--to", "10.0.0.1:5432")
		if err != nil {
			t.Errorf("%s: %v", name, err)
		}
		expectWords(t, out, "default/cart", `excludeOutboundPorts: "5432"`, "its target")
	}
}

const (
	job = "kind: CronJob\nmetadata: {name: j, namespace: shop}\n" +
		"spec: {jobTemplate: {spec: {template: {spec: {containers: []}}}}}\n"
	ambientShop = "kind: Namespace\nmetadata: {name: shop, labels: {istio.io/dataplane-mode: ambient}}\n"
)

func TestExplainTakesTheNamespaceFromTheFileOrAFlag(t *testing.T) {
	outside, _ := run(job, "explain", "--inbound", "80", "-o", "json")
	byFile, _ := run(job+"---\n"+ambientShop, "explain", "--inbound", "80", "-o", "json")
	byFlag, _ := run(job, "explain", "--inbound=80", "-ojson", "--namespace-labels=istio.io/dataplane-mode=ambient")
	if !strings.Contains(outside, `"port": 0`) || !strings.Contains(byFile, `"port": 15006`) || byFlag != byFile {
		t.Errorf("got\n%s%s%s", outside, byFile, byFlag)
	}
}

func TestEachFileIsRead(t *testing.T) {
	dir := t.TempDir()
	asJSON, _ := yaml.YAMLToJSON([]byte(deployment))
	files := map[string]string{"job.yaml": job, "shop.yml": ambientShop, "cart.json": string(asJSON), "notes.txt": "["}
	for name, text := range files {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	piped := strings.ReplaceAll(job, "name: j", "name: piped")
	out, err := run(piped, "explain", "--rules", "-f", dir)
	if err != nil || strings.Count(out, "Mode:") != 3 {
		t.Errorf("%v\n%s", err, out)
	}
	expectWords(t, out, "Pod: default/cart", "Pod: shop/j Mode: ambient", "Pod: shop/piped Mode: ambient")

	out, err = run(piped, "annotate", "-f", dir)
	again, _ := run(out, "annotate")
	if err != nil || strings.Count(out, "default/istio-cni") != 3 || again != out {
		t.Errorf("%v\n%s\nbecame\n%s", err, out, again)
	}

	var list struct{ Items []any }
	out, _ = run(piped, "annotate", "-f", dir, "-o", "json")
	if err := json.Unmarshal([]byte(out), &list); err != nil || len(list.Items) != 4 {
		t.Errorf("%v\n%s", err, out)
	}

	if out, err := run("kind: [", "annotate", "-f", dir); err == nil || out != "" {
		t.Errorf("a bad last file gives %v\n%s", err, out)
	}
}

func TestExplainSaysWhatItAssumes(t *testing.T) {
	const unseen, injector = "has no mesh label", "injector runs"
	const team = "--ambient-enablement-selector=[namespaceSelector: {matchLabels: {team: sales}}]"
	const out = "{istio.io/dataplane-mode: none, sidecar.istio.io/inject: 'false'}"
	tests := []struct{ labels, spec, flag, mode, assumes string }{
		{"{}", "{}", "", "none", unseen},
		{"{}", "{}", "--namespace-labels=team=sales", "none", ""},
		{"{}", "{hostNetwork: true}", "", "none", ""},
		{"{}", "{}", "--namespace=kube-system", "none", ""},
		{out, "{}", "", "none", ""},
		{out, "{}", team, "none", unseen},
		{"{istio.io/dataplane-mode: ambient}", "{}", "", "ambient", unseen},
		{"{}", "{}", "--namespace-labels=istio.io/rev=canary", "sidecar", injector},
		{"{}", "{}", "--namespace-labels=istio-injection=enabled,istio.io/dataplane-mode=ambient", "sidecar", injector},
		{"{istio.io/rev: canary}", "{}", "--namespace-labels=team=sales", "sidecar", injector},
		{"{sidecar.istio.io/inject: 'true'}", "{}", "--namespace-labels=istio-injection=disabled", "none", ""},
	}
	for _, test := range tests {
		pod := "kind: Pod\nmetadata: {name: p, labels: " + test.labels + "}\nspec: " + test.spec
		text, err := run(pod, "explain", "--to=10.0.0.1:80", cmp.Or(test.flag, "--uid=0"))
		sure := !strings.Contains(text, "Assuming:") && strings.Contains(text, "Lands on")
		if err != nil || sure != (test.assumes == "") {
			t.Errorf("%+v: %v\n%s", test, err, text)
		}
		expectWords(t, text, "Mode: "+test.mode, test.assumes)
	}
}

func TestBadManifestsAreNamed(t *testing.T) {
	for text, cause := range map[string]string{
		"kind: Pod\n\tspec: {}": "line 2",
		"- a list":              "not a Kubernetes object",
		"kind: namespace":       `the kind "namespace"`,
		"kind: Pod.":            `the kind "Pod."`,
		"spec: {}":              "no kind",
		strings.Replace(deployment, `"5432"`, "5432", 1):    "put it in quotes",
		deployment + "#" + strings.Repeat("padding", 5<<20): "larger than the limit",
	} {
		for _, command := range []string{"explain", "annotate"} {
			if out, err := run(text, command); err == nil || !strings.Contains(err.Error(), cause) || out != "" {
				t.Errorf("%s of %.30q: %v, want %q\n%s", command, text, err, cause, out)
			}
		}
	}
	out, err := run(strings.Replace(deployment, "5432", "70000", 1), "explain")
	if !errors.Is(err, ErrUnhealthy) || !strings.Contains(out, "would not start") {
		t.Errorf("a bad annotation gives %v\n%s", err, out)
	}
}

func TestAnnotateChangesNothingElse(t *testing.T) {
	for name, text := range forms() {
		want := strings.Replace(text, "macvlan-conf", "macvlan-conf,default/istio-cni", 1)
		for _, input := range []string{text, want} {
			if got, err := run(input, "annotate"); got != want || err != nil {
				t.Errorf("%s: %v\n%s", name, err, got)
			}
		}
	}
}

func TestAnnotateMakesWhatIsMissing(t *testing.T) {
	const key = "k8s.v1.cni.cncf.io/networks"
	const block, flow = "annotations:\n    " + key + ": ", `annotations: {"` + key + `": "default/istio-cni"}`
	for before, want := range map[string]string{
		"name: p":                block + "default/istio-cni\n  name: p",
		"annotations:\n    a: b": block + "default/istio-cni\n    a: b",
		"annotations: {}":        flow,
		"annotations:":           flow,
		block + "'[]'":           block + `'[{"name":"istio-cni","namespace":"default"}]'`,
	} {
		const head = "kind: Pod\nmetadata:\n  "
		if got, err := run(head+before+"\n", "annotate"); got != head+want+"\n" || err != nil {
			t.Errorf("%q became %q, %v", before, got, err)
		}
	}
	shared := "kind: Deployment\nmetadata: &m {name: d}\nspec: {template: {metadata: *m, spec: {containers: []}}}\n"
	if out, err := run(shared, "annotate"); err == nil || !strings.Contains(err.Error(), "anchor") {
		t.Errorf("shared metadata gives %v\n%s", err, out)
	}
}

func TestExplainIsNotSureOfWhatCannotWork(t *testing.T) {
	const pod = "kind: Pod\nmetadata: {name: p, annotations: {%s}}\nspec: {containers: [], %s}\n"
	for _, c := range []struct{ label, annotations, spec, want string }{
		{"istio.io/dataplane-mode=ambient", "", "runtimeClassName: gvisor", "no rule reaches"},
		{"istio-injection=enabled", "traffic.sidecar.istio.io/excludeOutboundPorts: 80-90", "", "injector refuses"},
		{"istio-injection=enabled", "proxy.istio.io/config: x", "", "proxy.istio.io/config changes nothing"},
	} {
		out, _ := run(fmt.Sprintf(pod, c.annotations, c.spec), "explain", "--inbound=80", "--namespace-labels="+c.label)
		expectWords(t, out, c.want, "Would land on")
	}
	_, err := run("kind: Pod\nmetadata:\n  name: {{ .Release.Name }}\n", "explain")
	expectWords(t, fmt.Sprint(err), "Line 3", "render it first")
}

func TestExplainSeesAWayAroundTheProxy(t *testing.T) {
	for _, spec := range []string{"{runAsUser: 1337}", "{runAsGroup: 1337}"} {
		text := deployment + "      - name: app\n      securityContext: " + spec + "\n"
		out, err := run(text, "explain", "--to", "10.0.0.1:80")
		expectWords(t, out, "State: bypassed", "its container app runs as the proxy's", "its target, directly")
		if !errors.Is(err, ErrUnhealthy) {
			t.Errorf("with %s it returns %v", spec, err)
		}
	}
}

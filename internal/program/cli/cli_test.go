package cli

import (
	"errors"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"golang.org/x/text/encoding/unicode"
	"sigs.k8s.io/yaml"
)

func run(stdin string, args ...string) (string, error) {
	var out strings.Builder
	root := &cobra.Command{SilenceUsage: true, SilenceErrors: true}
	root.AddCommand(Commands()...)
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
		"indented":  strings.ReplaceAll(strings.ReplaceAll(deployment, "  ", "    "), "- name", "-   name"),
		"documents": "---\n# Source: chart\n---\nkind: Service\nmetadata: {name: cart}\n--- # the workload\n" + deployment + "---\n",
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
		if err != nil || !strings.Contains(out, "default/cart") || !strings.Contains(out, `excludeOutboundPorts: "5432"`) || !strings.Contains(out, "its target") {
			t.Errorf("%s: %v\n%s", name, err, out)
		}
	}
}

func TestExplainTakesTheNamespaceFromTheFileOrAFlag(t *testing.T) {
	const job = "kind: CronJob\nmetadata: {name: j, namespace: shop}\nspec: {jobTemplate: {spec: {template: {spec: {containers: []}}}}}\n"
	const namespace = "---\nkind: Namespace\nmetadata: {name: shop, labels: {istio.io/dataplane-mode: ambient}}\n"
	outside, _ := run(job, "explain", "--inbound", "80", "-o", "json")
	byFile, _ := run(job+namespace, "explain", "--inbound", "80", "-o", "json")
	byFlag, _ := run(job, "explain", "--inbound", "80", "-o", "json", "--namespace-labels", "istio.io/dataplane-mode=ambient")
	if !strings.Contains(outside, `"port": 0`) || !strings.Contains(byFile, `"port": 15006`) || byFlag != byFile {
		t.Errorf("got\n%s%s%s", outside, byFile, byFlag)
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
	if out, err := run(strings.Replace(deployment, "5432", "70000", 1), "explain"); !errors.Is(err, ErrUnhealthy) || !strings.Contains(out, "would not start") {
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
	for before, want := range map[string]string{
		"metadata:\n  name: p\n":                             "metadata:\n  annotations:\n    " + key + ": default/istio-cni\n  name: p\n",
		"metadata:\n  annotations:\n    a: b\n":              "metadata:\n  annotations:\n    " + key + ": default/istio-cni\n    a: b\n",
		"metadata:\n  annotations: {}\n":                     "metadata:\n  annotations: {\"" + key + "\": \"default/istio-cni\"}\n",
		"metadata:\n  annotations:\n":                        "metadata:\n  annotations: {\"" + key + "\": \"default/istio-cni\"}\n",
		"metadata:\n  annotations:\n    " + key + ": '[]'\n": "metadata:\n  annotations:\n    " + key + `: '[{"name":"istio-cni","namespace":"default"}]'` + "\n",
	} {
		if got, err := run("kind: Pod\n"+before, "annotate"); got != "kind: Pod\n"+want || err != nil {
			t.Errorf("%q became %q, %v", before, got, err)
		}
	}
	shared := "kind: Deployment\nmetadata: &m {name: d}\nspec: {template: {metadata: *m, spec: {containers: []}}}\n"
	if out, err := run(shared, "annotate"); err == nil || !strings.Contains(err.Error(), "anchor") {
		t.Errorf("shared metadata gives %v\n%s", err, out)
	}
}

package cli

import (
	"cmp"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/spf13/cobra"
)

// An app is a Namespace and a Deployment. Each field holds the inside of a YAML mapping.
type app struct{ namespace, namespaceAnnotations, workload, labels, annotations, spec string }

func (a app) String() string {
	return fmt.Sprintf(`kind: Namespace
metadata: {name: shop, labels: {%s}, annotations: {%s}}
---
kind: Deployment
metadata: {name: cart, namespace: shop, labels: {%s}}
spec:
  template:
    metadata: {labels: {%s}, annotations: {%s}}
    spec: {containers: [{name: app}], %s}
`, a.namespace, a.namespaceAnnotations, a.workload, a.labels, a.annotations, a.spec)
}

// gateOn returns the exit status of explain, and all that it prints.
func gateOn(stdin string, args ...string) (int, string) {
	var out strings.Builder
	root := &cobra.Command{}
	root.AddCommand(NodeCommands(nil)...)
	root.SetArgs(append([]string{"explain"}, args...))
	root.SetIn(strings.NewReader(stdin))
	root.SetOut(&out)
	root.SetErr(&out)
	return Execute(root), out.String()
}

func TestGateOnEachMistake(t *testing.T) {
	const (
		ambient, none = "istio.io/dataplane-mode: ambient", "istio.io/dataplane-mode: none"
		injected      = "istio-injection: enabled"
		inject        = "sidecar.istio.io/inject: "
		ports         = "traffic.sidecar.istio.io/excludeOutboundPorts: "
		istios        = `sidecar.istio.io/proxyCPU: 1m, sidecar.istio.io/logLevel: info, istio.io/rev: default,
			status.sidecar.istio.io/port: "15020", sidecar.istio.io/nativeSidecar: "true", inject.istio.io/templates: sidecar`
	)
	for _, c := range []struct {
		app app
		// statuses are those with no flag, with --expect and with --strict.
		statuses, expect, says string
	}{
		{app{namespace: ambient}, "000", "", "Mode: ambient"},
		{app{namespace: injected}, "000", "sidecar", "Mode: sidecar"},
		{app{namespace: injected, annotations: strings.ReplaceAll(istios, "\t", "  ")}, "000", "sidecar", "Mode: sidecar"},
		{app{namespace: injected}, "010", "", "Mode: sidecar"},
		{app{workload: ambient, labels: ambient}, "000", "", "Mode: ambient"},
		{app{namespace: ambient, workload: ambient}, "000", "", "Mode: ambient"},
		{app{workload: ambient, labels: none}, "010", "", "Mode: none"},
		{app{namespace: "istio.io/dataplane-mode: ambeint"}, "111", "", `"ambeint", which means nothing`},
		{app{namespace: ambient, labels: "istio.io/dataplane-mode: None"}, "111", "", `"None", which means nothing`},
		{app{namespace: "istio_injection: enabled"}, "111", "sidecar", "Spell it istio-injection"},
		{app{namespaceAnnotations: ambient}, "111", "", "as an annotation"},
		{app{annotations: ambient}, "111", "", "as an annotation"},
		{app{annotations: `sidecar.istio.io/inject: "true"`}, "111", "sidecar", "Make it a label"},
		{app{workload: ambient}, "111", "", "not on its pod template"},
		{app{namespace: ambient, workload: none}, "111", "", "not on its pod template"},
		{app{workload: injected}, "111", "sidecar", "Put sidecar.istio.io/inject=true"},
		{app{namespace: ambient, labels: none}, "010", "", "keeps it out"},
		{app{namespace: ambient, spec: "hostNetwork: true"}, "011", "", "host's network"},
		{app{namespace: ambient, annotations: `ambient.istio.io/bypass-inbound-capture: "true"`}, "001", "", "Exempt:"},
		{app{namespace: ambient + ", " + injected}, "011", "", "has both"},
		{
			app{namespace: injected, annotations: `traffic.sidecar.istio.io/excludeOutboundPort: "80"`}, "001", "sidecar",
			"Spell it traffic.sidecar.istio.io/excludeOutboundPorts",
		},
		{
			app{namespace: injected, annotations: `sidecar.istio.io/includeInboundPorts: "80"`}, "001", "sidecar",
			"Spell it traffic.sidecar.istio.io/includeInboundPorts",
		},
		{app{namespace: injected, annotations: ports + `"80"`}, "001", "sidecar", "Exempt:"},
		{app{namespace: injected, annotations: ports + `"80,abc"`}, "111", "sidecar", "would not start"},
		{app{namespace: injected, annotations: ports + "80-90"}, "111", "sidecar", "would not start"},
		{app{namespace: injected, annotations: ports + "80"}, "222", "sidecar", "put it in quotes"},
		{app{namespace: injected, labels: inject + `"False"`}, "111", "sidecar", "gets a sidecar and no rules"},
		{app{namespace: injected, annotations: inject + `"0"`}, "111", "sidecar", "gets a sidecar and no rules"},
		{app{namespace: injected, labels: inject + `"false"`}, "010", "sidecar", "Mode: none"},
		{app{namespace: injected, labels: inject + `"true"`, annotations: inject + `"False"`}, "000", "sidecar", "sidecar"},
		{app{namespace: ambient, labels: inject + `"False"`}, "000", "", "Mode: ambient"},
		{app{labels: inject + "ture"}, "111", "sidecar", "Set it to true"},
		{app{labels: inject + `"1"`}, "111", "sidecar", "Set it to true"},
		{app{annotations: inject + `"True"`}, "111", "sidecar", "Make it a label"},
		{app{namespace: injected, labels: "istio-injection: disabled"}, "001", "sidecar", "sidecar.istio.io/inject=false"},
		{app{namespace: injected, labels: ambient}, "011", "", "a sidecar comes first"},
		{app{namespace: injected, labels: ambient + ", " + inject + `"false"`}, "000", "", "Mode: ambient"},
		{app{namespace: injected, labels: ports + `"80"`}, "001", "sidecar", "as a label"},
		{app{namespace: injected, namespaceAnnotations: ports + `"80"`}, "001", "sidecar", "only on a pod"},
		{app{namespace: injected, labels: ports + `"80"`, annotations: ports + `""`}, "000", "sidecar", "Mode: sidecar"},
		{
			app{namespace: injected, annotations: "traffic.sidecar.istio.io/excludeOutboundIPs: 10.0.0.0/8"}, "001", "sidecar",
			"excludeOutboundIPs, which means nothing",
		},
		{app{namespace: "istio.io/revision: canary"}, "111", "sidecar", "Use the label istio.io/rev"},
		{app{namespaceAnnotations: "istio.io/rev: canary"}, "111", "sidecar", "Use the label istio.io/rev"},
		{app{namespace: "istio.io/rev: a, istio.io/revision: a"}, "000", "sidecar", "Mode: sidecar"},
		{app{namespace: ambient, namespaceAnnotations: "istio.io/rev: a"}, "000", "", "Mode: ambient"},
		{app{namespace: ambient, spec: "runtimeClassName: gvisor"}, "111", "", "no rule reaches"},
	} {
		statuses := ""
		for _, flag := range []string{"--rules", "--expect=" + cmp.Or(c.expect, "ambient"), "--strict"} {
			status, out := gateOn(c.app.String(), "-f", "-", flag)
			statuses += fmt.Sprint(status)
			expectWords(t, out, c.says)
			if strings.Contains(out, "Run: ") || strings.Contains(out, "sidecar.istio.io/status") {
				t.Errorf("%#v is told:\n%s", c.app, out)
			}
		}
		if statuses != c.statuses {
			t.Errorf("%#v exits with %s, want %s", c.app, statuses, c.statuses)
		}
	}
}

func TestGateOnADirectory(t *testing.T) {
	dir := t.TempDir()
	bad := "kind: Pod\nmetadata: {name: bad, labels: {istio.io/dataplane-mode: ambeint}}\nspec: {containers: []}\n"
	for name, text := range map[string]string{"job.yaml": job + "---\n" + ambientShop, "sub/bad.yaml": bad} {
		path := filepath.Join(dir, name)
		if err := cmp.Or(os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, []byte(text), 0o600)); err != nil {
			t.Fatal(err)
		}
	}
	for _, c := range []struct {
		flags  string
		status int
		says   []string
	}{
		{"", 0, []string{"sub is passed over; add -R"}},
		{"--strict", 1, []string{"sub is passed over"}},
		{"-R", 1, []string{"shop/j CronJob ambient ok", "default/bad Pod none fails", "Failed: 1 of 2 workloads"}},
		{"-R --rules", 1, []string{"Pod: shop/j Mode: ambient", "15001"}},
		{"--expect=none", 2, []string{"neither ambient nor sidecar"}},
	} {
		status, out := gateOn("", append(strings.Fields(c.flags), "-f", dir)...)
		expectWords(t, out, c.says...)
		if status != c.status {
			t.Errorf("%q exits with %d, want %d\n%s", c.flags, status, c.status, out)
		}
	}

	var got []struct{ Name, Kind, File, Mode string }
	_, out := gateOn("", "-Rf", dir, "-o", "json")
	err := json.Unmarshal([]byte(out), &got)
	want := fmt.Sprintf("[{j CronJob %s ambient} {bad Pod %s none}]",
		filepath.Join(dir, "job.yaml"), filepath.Join(dir, "sub", "bad.yaml"))
	if err != nil || fmt.Sprint(got) != want {
		t.Errorf("got %v, %v, want %s", got, err, want)
	}
}

func TestGateChecksANamespaceWithNoPod(t *testing.T) {
	status, out := gateOn(deployment+"---\n"+strings.Replace(ambientShop, ": ambient", ": ambeint", 1), "-f", "-")
	if status != 1 || !strings.Contains(out, "ambeint") {
		t.Errorf("it exits with %d\n%s", status, out)
	}
}

func TestGateChecksEachOverlaysNamespace(t *testing.T) {
	later := filepath.Join(t.TempDir(), "prod.yaml")
	if err := os.WriteFile(later, []byte(job+"---\n"+ambientShop), 0o600); err != nil {
		t.Fatal(err)
	}
	misspelt := strings.Replace(ambientShop, ": ambient", ": ambeint", 1)
	for earlier, want := range map[string]int{ambientShop: 0, misspelt: 1} {
		if status, out := gateOn(earlier, "-f", "-", "-f", later); status != want {
			t.Errorf("it exits with %d after %s\n%s", status, earlier, out)
		}
	}
}

func TestGateOnWhatIsOnAWorkloadAndNotOnItsTemplate(t *testing.T) {
	const (
		ambient, injected = "istio.io/dataplane-mode=ambient", "istio-injection=enabled"
		label, inject     = "istio.io/dataplane-mode: ambient", "sidecar.istio.io/inject: "
		ports             = `traffic.sidecar.istio.io/excludeOutboundPorts: "80"`
		bypass            = "ambient.istio.io/bypass-inbound-capture: "
	)
	for _, c := range []struct{ kind, namespace, own, job, template, statuses string }{
		{"Deployment", injected, "annotations: {" + ports + "}", "", "", "01"},
		{"StatefulSet", ambient, "annotations: {" + bypass + `"true"}`, "", "", "01"},
		{"Deployment", injected, "annotations: {" + inject + `"false"}`, "", "", "11"},
		{"DaemonSet", "a=b", "annotations: {" + inject + `"true"}`, "", "", "11"},
		{"Job", "a=b", "annotations: {" + label + "}", "", "", "11"},
		{"Deployment", "a=b", "labels: {istio.io/dataplane_mode: Ambient}", "", "", "11"},
		{"Job", "a=b", "labels: {" + inject + `"true"}`, "", "annotations: {inject.istio.io/templates: gateway}", "11"},
		{"Rollout", "a=b", "labels: {" + label + "}", "", "", "11"},
		{"CronJob", "a=b", "", "labels: {" + label + "}", "", "11"},
		{"CronJob", injected, "", "annotations: {" + ports + "}", "", "01"},

		{"Deployment", ambient, "annotations: {" + ports + "}", "", "", "00"},
		{"Deployment", "a=b", "annotations: {" + ports + ", " + inject + `"false"}`, "", "", "00"},
		{"Deployment", injected, "annotations: {" + inject + `"true"}`, "", "", "00"},
		{"Deployment", injected, "annotations: {" + inject + `"true"}`, "", "annotations: {" + inject + `"false"}`, "00"},
		{"Deployment", ambient, "annotations: {" + bypass + `"1"}`, "", "annotations: {" + bypass + `"0"}`, "00"},
		{"Deployment", "a=b", "labels: {istio.io/rev: default, istio: pilot}", "", "", "00"},
		{"CronJob", "a=b", "", "labels: {" + label + "}", "labels: {" + label + "}", "00"},
		{"Database", "a=b", "labels: {" + label + "}", "", "", "00"},
	} {
		spec := "{template: {metadata: {" + c.template + "}, spec: {containers: [{name: app}]}}}"
		if c.kind == "CronJob" {
			spec = "{jobTemplate: {metadata: {" + c.job + "}, spec: " + spec + "}}"
		}
		text := "kind: " + c.kind + "\nmetadata: {name: cart, " + c.own + "}\nspec: " + spec
		status, out := gateOn(text, "-f", "-", "--namespace-labels", c.namespace)
		strict, _ := gateOn(text, "-f", "-", "--namespace-labels", c.namespace, "--strict")
		if fmt.Sprintf("%d%d", status, strict) != c.statuses || strings.Contains(out, "pod template") != (strict == 1) {
			t.Errorf("%+v exits with %d, and %d if strict:\n%s", c, status, strict, out)
		}
	}
}

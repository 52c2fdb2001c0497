package integration

import (
	"errors"
	"regexp"
	"slices"
	"strings"
	"testing"

	"sigs.k8s.io/yaml"

	. "istio-cni/test/internal/fixture"
)

var chart = Repo("deploy/charts/istio-cni")

// A chartCase is helm's flags, and words that its output must have. A word that starts with ! must be absent.
type chartCase struct {
	flags string
	words []string
}

func chartWith(flags string, words ...string) chartCase { return chartCase{flags, words} }

func (c chartCase) check(output string) (err error) {
	for _, word := range c.words {
		bare, absent := strings.CutPrefix(word, "!")
		err = errors.Join(err, Expect(strings.Contains(output, bare) != absent, "want %s", word))
	}
	return Expect(err == nil, "%q: %v\nin %s", c.flags, err, output)
}

// helmArgs installs into istio-system, unless the flags name another namespace.
func helmArgs(flags string, command ...string) []string {
	return slices.Concat([]string{"helm"}, command, []string{"-n", "istio-system"}, strings.Fields(flags))
}

// renderChart runs helm template. With the flag `-f -` it takes the values too.
func renderChart(flags, values string) Output {
	return Command(nil, nil, values, helmArgs(flags, "template", "istio-cni", chart)...)
}

// jsonLines turns YAML documents into a line of JSON each, whose keys are sorted.
func jsonLines(t *testing.T, documents string) string {
	t.Helper()
	var lines strings.Builder
	for document := range strings.SplitSeq(documents, "\n---\n") {
		text, err := yaml.YAMLToJSON([]byte(document))
		Must(t, err)
		lines.WriteString(string(text) + "\n")
	}
	return lines.String()
}

// checkRendered reports each case whose objects, as JSON, are not as it says.
func checkRendered(t *testing.T, values string, cases ...chartCase) {
	t.Helper()
	for _, c := range cases {
		out := renderChart(c.flags, values)
		Must(t, Expect(out.Status == 0, "%q: %s", c.flags, out.Stderr))
		if err := c.check(jsonLines(t, out.Stdout)); err != nil {
			t.Error(err)
		}
	}
}

// A foreignKind is a custom resource of another project.
type foreignKind struct{ group, version, plural, kind, scope string }

// define lets the API server take the kind with any content, and returns its path.
func (k foreignKind) define(t *testing.T) string {
	schema := Object{"openAPIV3Schema": Object{"type": "object", "x-kubernetes-preserve-unknown-fields": true}}
	cluster.API(t, "POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", Object{
		"metadata": Object{"name": k.plural + "." + k.group},
		"spec": Object{
			"group":    k.group,
			"names":    Object{"plural": k.plural, "kind": k.kind},
			"scope":    k.scope,
			"versions": []Object{{"name": k.version, "served": true, "storage": true, "schema": schema}},
		},
	})
	path := "/apis/" + k.group + "/" + k.version + "/" + k.plural
	Eventually(t, afterSweep, func() error { return cluster.Try("GET", path, nil, nil) })
	return path
}

// foreignKinds lets the API server take the kinds of Multus, Cilium and Prometheus, with any content.
func foreignKinds(t *testing.T) {
	for _, k := range []foreignKind{
		{"k8s.cni.cncf.io", "v1", "network-attachment-definitions", "NetworkAttachmentDefinition", "Namespaced"},
		{"cilium.io", "v2", "ciliumclusterwidenetworkpolicies", "CiliumClusterwideNetworkPolicy", "Cluster"},
		{"monitoring.coreos.com", "v1", "prometheusrules", "PrometheusRule", "Namespaced"},
		{"monitoring.coreos.com", "v1", "podmonitors", "PodMonitor", "Namespaced"},
	} {
		k.define(t)
	}
}

// TestChartOnEachPlatform looks for the words in what a real API server makes of the objects.
func TestChartOnEachPlatform(t *testing.T) {
	t.Parallel()
	foreignKinds(t)
	cluster.API(t, "POST", "/api/v1/namespaces", Object{"metadata": Object{"name": "istio-system"}})
	Write(t, "/run/proxy.yaml", "metrics: {host: 127.0.0.1, alerts: true}\r\n"+
		"extraContainers:\r\n- {name: kube-rbac-proxy, image: proxy}\r\n"+
		"resources: {limits: {cpu: null, memory: ''}}\r\n"+
		"ambient:\r\n  enablementSelectors: [{podSelector: {matchLabels: {mesh: 'true'}}}]\r\n")
	const ambient, k3s = "--set profile=ambient,global.platform=", "/var/lib/rancher/k3s/"
	for _, c := range []chartCase{
		chartWith("", `"AMBIENT_ENABLED":"false"`, `"path":"/etc/cni/net.d"`, `"path":"/opt/cni/bin"`,
			"!NATIVE_NFTABLES", "!ztunnel", "!NRI_ENABLED", "!pods/status", `!["delete"]`, "!ResourceQuota", "!viewer",
			`"kind":"CustomResourceDefinition"`, `"kind":"CronJob"`),
		chartWith(ambient+"k3s", `"AMBIENT_ENABLED":"true"`, k3s+"agent/etc/cni/net.d", k3s+"data/cni",
			"/var/run/ztunnel", "pods/status"),
		chartWith(ambient+"k3d", k3s+"agent/etc/cni/net.d", k3s+"data/cni"),
		chartWith(ambient+"microk8s",
			"/var/snap/microk8s/current/args/cni-network", "/var/snap/microk8s/current/opt/cni/bin"),
		chartWith(ambient+"minikube", `"path":"/var/run/docker/netns"`),
		chartWith(ambient+"eks", `"path":"/opt/cni/bin"`),
		chartWith(ambient+"gke", "/home/kubernetes/bin", "ResourceQuota", `"pods":"5k"`),
		chartWith(ambient+"gke -n kube-system", "!ResourceQuota"),
		chartWith(ambient+"openshift -n kube-system", "/var/lib/cni/bin", "/etc/cni/multus/net.d",
			`"CHAINED_CNI_PLUGIN":"false"`, `"CNI_CONF_NAME":"istio-cni.conf"`,
			"NetworkAttachmentDefinition", "securitycontextconstraints", "spc_t"),
		chartWith("--set provider=multus",
			"/etc/cni/multus/net.d", `"path":"/opt/cni/bin"`, "NetworkAttachmentDefinition", "spc_t"),
		chartWith("--set global.networkPolicy.enabled=true,cilium.probePolicy=true",
			`"kind":"NetworkPolicy"`, `"port":15014`,
			`"enableDefaultDeny":{"egress":false,"ingress":false}`, "169.254.7.127/32"),
		chartWith("-f /run/proxy.yaml", `"MONITORING_HOST":"127.0.0.1"`, "kube-rbac-proxy", "!prometheus.io/scrape",
			"IstioCNINoZtunnel", `mesh: \"true\"`, "!limits"),
		chartWith("--set viewer.enabled=true,viewer.subjects[0].kind=Group,viewer.subjects[0].name=platform",
			`"kind":"RoleBinding"`, `"kind":"Group","name":"platform"`),
		chartWith("--set metrics.podMonitor=true,metrics.podMonitorLabels.release=prom", `"release":"prom"`,
			`"sourceLabels":["__meta_kubernetes_pod_node_name"],"targetLabel":"node"`),
		chartWith("--set daemonSetAnnotations.wave=-2,env.HOST_PROBE_SNAT_IP.valueFrom.fieldRef.fieldPath=status.hostIP",
			`"wave":"-2"`, `"fieldPath":"status.hostIP"`),
		chartWith("--set uninstaller.enabled=true", `"command":["install-cni","uninstall","--wait"]`),
	} {
		Run(t, nil, "", helmArgs(c.flags, "lint", "--strict", chart)...)
		rendered := Run(t, nil, "", helmArgs(c.flags, "template", "istio-cni", chart)...)
		// Unlike create, this takes the definition that the cluster may have already.
		accepted := Run(t, nil, rendered, "kubectl", "apply", "--server-side", "--force-conflicts",
			"--dry-run=server", "--validate=strict", "-o", "yaml", "-f", "-")
		if err := c.check(jsonLines(t, accepted)); err != nil {
			t.Error(err)
		}
	}
}

func TestChartAsksOnlyForWhatItsSettingsNeed(t *testing.T) {
	t.Parallel()
	const gate, noGate, shared = `"NRI_ENABLED":"true"`, `"NRI_ENABLED":"false"`, "HostToContainer"
	checkRendered(t, "",
		chartWith("", "!"+shared, "!NRI_ENABLED", `"path":"/var/run/nri","type":"DirectoryOrCreate"`,
			"tolerate-missing-nri", `"resources":["runtimeclasses"],"verbs":["get"]`),
		chartWith("--set profile=ambient", shared, "!NRI_ENABLED", "/var/run/nri"),
		chartWith("--set nri.socketDir=", `"path":"/var/run/nri","type":"DirectoryOrCreate"`),
		chartWith("--set env.NRI_ENABLED=0", noGate, "!/var/run/nri", "!tolerate-missing-nri"),
		chartWith("--set repair.enabled=false", "/host/proc", "!"+shared),
		chartWith("--set repair.enabled=false,nri.enabled=false", "!/host/proc", "!SYS_PTRACE"),
		chartWith("--set repair.enabled=false,nri.enabled=true", shared),
		chartWith("--set repair.repairPods=false,repair.deletePods=true", `"verbs":["delete"]`),
		chartWith("", `"resources":["nodes"],"verbs":["get","patch"]`, "istio-cni-untaint"),
		chartWith("", `"resourceNames":["default"],"resources":["felixconfigurations"],"verbs":["get"]`),
		chartWith("--set untaintNode=false", `!"patch"`, "!istio-cni-untaint"),

		chartWith("--set profile=ambient,provider=multus", gate, `"path":"/var/run/nri"`, "tolerate-missing-nri"),
		chartWith("--set env.AMBIENT_ENABLED=true,env.CHAINED_CNI_PLUGIN=false", gate),
		chartWith("--set profile=ambient,provider=multus,nri.enabled=false", noGate, "!/var/run/nri"),
		chartWith("--set provider=multus", "!NRI_ENABLED"),
	)
}

func TestChartTaintsNewNodesWhereItCan(t *testing.T) {
	t.Parallel()
	const policy, mark, ambient = `"kind":"MutatingAdmissionPolicy"`, "startup-taint-image", "--set profile=ambient"
	const stable = "--api-versions admissionregistration.k8s.io/v1/MutatingAdmissionPolicy "
	checkRendered(t, "",
		chartWith(servesPolicy+ambient, `v1beta1",`+policy, mark, `"tolerations":[{"operator":"Exists"}]`),
		chartWith(servesPolicy+stable+ambient, `v1",`+policy, "!v1beta1"),
		chartWith(ambient, "!"+policy, "!"+mark),
		chartWith(stable, "!"+policy, "!"+mark),
		chartWith(stable+ambient+",env.UNTAINT_NODE=false", "!"+policy, "!"+mark),
		chartWith(stable+ambient+",uninstaller.enabled=true", "!"+policy),
		chartWith(stable+ambient+",hub=docker.io/istio", "!"+policy, "!"+mark),
		chartWith(ambient+",tolerations=null,untaintKey=a/b",
			`{"key":"`+startupTaint+`","operator":"Exists"}`, `{"key":"a/b","operator":"Exists"}`),
	)
}

func TestChartPassesOnItsSettings(t *testing.T) {
	t.Parallel()
	checkRendered(t, "",
		chartWith("", "!PROTECT_RULES", "!CNI_DROP_IN", "!UNTAINT_", "!HOST_PROBE_UIDS"),
		chartWith("--set dropIn=false,env.PROTECT_RULES=F,untaintKey=a/b,ambient.hostProbeUIDs={1000,4000000000}",
			`"CNI_DROP_IN":"false"`, `"PROTECT_RULES":"false"`, `"UNTAINT_KEY":"a/b"`, `_UIDS":"1000,4000000000"`),
		chartWith("", `"AMBIENT_POD_EXCLUSIONS":"false"`, `"INSPECT_PORT":"15016"`,
			`{"name":"POD_NAME","valueFrom":{"fieldRef":{"apiVersion":"v1","fieldPath":"metadata.name"}}}`,
			`"livenessProbe":{"failureThreshold":6,"httpGet":{"path":"/healthz","port":8000}`),
		chartWith("--set protectRules=true,ambient.podExclusions=true",
			`"PROTECT_RULES":"true"`, `"AMBIENT_POD_EXCLUSIONS":"true"`),
		chartWith("--set inspect.port=0", `"INSPECT_PORT":"0"`, `{"name":"INSPECT_PORT","value":"0"}`),
		chartWith("--set env.INSPECT_PORT=9000,env.HEALTH_PORT=9001",
			`{"name":"INSPECT_PORT","value":"9000"}`,
			`"path":"/healthz","port":9001`, `"path":"/readyz","port":9001`),
		chartWith("--set image=a/b,cni.hub=c,cni.image=hub/install-cni:1", `"hub/install-cni:1"`),
		chartWith("--set global.hub=hub,tag=1234567,env.MONITORING_PORT=999",
			`"hub/install-cni:1234567"`, `"containerPort":999`),
	)

	checksum := func(flags string) string {
		return regexp.MustCompile(`checksum/config: \w+`).FindString(renderChart(flags, "").Stdout)
	}
	Must(t, Expect(checksum("--set logging.level=debug") != checksum(""), "a changed config does not change the pod"))
}

func TestChartSetsOnlyVariablesThatTheAgentReads(t *testing.T) {
	t.Parallel()
	help := Command(nil, nil, "", Current().Agent(), "--help").Stdout
	rendered := renderChart("--set global.nativeNftables=true,cniConfFileName=a.conf", "").Stdout
	names := regexp.MustCompile(`(?m)^(?:  | +- name: )([A-Z][A-Z0-9_]+)\b`).FindAllStringSubmatch(rendered, -1)
	Must(t, Expect(len(names) > 20, "the chart sets only %q", names))
	for _, name := range names {
		flag := "--" + strings.ToLower(strings.ReplaceAll(name[1], "_", "-"))
		if !strings.Contains(strings.ReplaceAll(help, "_", "-"), flag+" ") {
			t.Errorf("the chart sets %s, and the agent has no %s", name[1], flag)
		}
	}
}

func TestChartStoresAndPrunesHistory(t *testing.T) {
	t.Parallel()
	const pruner = "-s templates/pruner.yaml "
	checkRendered(t, "",
		chartWith("", `"HISTORY_ENABLED":"true"`, `"HISTORY_RETENTION_DAYS":"30"`, "--history-retention-days=30",
			"--history-max-total-mib=256", `"resources":["nodehistories"],"verbs":["get","create","update"]`),
		chartWith("--set history.retentionDays=90,history.maxTotalMiB=64",
			`"HISTORY_RETENTION_DAYS":"90"`, "--history-retention-days=90", "--history-max-total-mib=64"),
		chartWith("--set env.HISTORY_RETENTION_DAYS=7", "--history-retention-days=7"),
		chartWith("--set history.enabled=false", `"HISTORY_ENABLED":"false"`, "!nodehistories", "!pruner"),
		chartWith("--set env.HISTORY_ENABLED=0", "!nodehistories", "!pruner"),
		chartWith("--set uninstaller.enabled=true", "!CronJob"),
		chartWith("--set global.resourceScope=cluster", "CustomResourceDefinition", "!CronJob"),
		chartWith("--set global.resourceScope=namespace", "!CustomResourceDefinition", "CronJob"),

		chartWith(pruner, `"runAsNonRoot":true`, `"capabilities":{"drop":["ALL"]}`, "!hostPath", "!hostNetwork",
			`"labels":{"istio.io/dataplane-mode":"none","k8s-app":"istio-cni-pruner","sidecar.istio.io/inject":"false"}`,
			"tolerate-missing-nri", "!tolerations", "!priorityClassName"),
		chartWith(pruner+"--set tolerations[0].key=pool,global.imagePullSecrets={hub},global.networkPolicy.enabled=true",
			`"tolerations":[{"key":"pool"}]`, `"imagePullSecrets":[{"name":"hub"}]`, `"kind":"NetworkPolicy"`),
	)
}

func TestChartsViewerOnlyReads(t *testing.T) {
	t.Parallel()
	checkRendered(t, "", chartWith("--set viewer.enabled=true -s templates/viewer.yaml",
		`"resources":["*/portforward"],"verbs":["get","create"]`, `"resources":["nodehistories"],"verbs":["get","list"]`,
		"!pods/exec", "!secrets", `!"*"`, `!"patch"`, `!"update"`, `!"delete"`, "!RoleBinding"))
}

func TestChartsUninstallerTakesTheAgentsPlace(t *testing.T) {
	t.Parallel()
	checkRendered(t, "", chartWith("--set uninstaller.enabled=true,global.platform=k3s,nodeSelector.pool=mesh",
		`"name":"istio-cni-uninstall"`, `!"k8s-app":"istio-cni-node"`, `"hostNetwork":true`,
		`"automountServiceAccountToken":false`, `"pool":"mesh"`, "/var/lib/rancher/k3s/data/cni", "/host/proc",
		`{"name":"HEALTH_PORT","value":"15017"}`, `"path":"/readyz","port":15017`))
}

func TestChartsAlertsLinkToTheDocs(t *testing.T) {
	t.Parallel()
	links := strings.Count(Read(chart+"/files/alerts.yaml"), "runbook_url:")
	rendered := renderChart("--set metrics.alerts=true,docsURL=https://docs.example/cni/", "").Stdout
	linked := strings.Count(rendered, "runbook_url: https://docs.example/cni/troubleshooting.md#")
	Must(t, Expect(linked == links, "%d of %d links lead to docsURL:\n%s", linked, links, rendered))
	Must(t, contains(rendered, "$labels.instance"))
}

package integration

import (
	"errors"
	"regexp"
	"strings"
	"testing"

	"sigs.k8s.io/yaml"

	. "istio-cni/test/internal/fixture"
)

var chart = Repo("deploy/charts/istio-cni")

// foreignKinds lets the API server take the kinds of Multus, Cilium and Prometheus, with any content.
func foreignKinds(t *testing.T) {
	for name, kind := range map[string][2]string{"network-attachment-definitions.k8s.cni.cncf.io": {"NetworkAttachmentDefinition", "v1"},
		"ciliumclusterwidenetworkpolicies.cilium.io": {"CiliumClusterwideNetworkPolicy", "v2"}, "prometheusrules.monitoring.coreos.com": {"PrometheusRule", "v1"}} {
		plural, group, _ := strings.Cut(name, ".")
		cluster.API(t, "POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", Object{"metadata": Object{"name": name}, "spec": Object{
			"group": group, "names": Object{"plural": plural, "kind": kind[0]}, "scope": map[bool]string{true: "Cluster", false: "Namespaced"}[group == "cilium.io"],
			"versions": []Object{{"name": kind[1], "served": true, "storage": true,
				"schema": Object{"openAPIV3Schema": Object{"type": "object", "x-kubernetes-preserve-unknown-fields": true}}}}}})
		Eventually(t, afterSweep, func() error { return cluster.Try("GET", "/apis/"+group+"/"+kind[1]+"/"+plural, nil, nil) })
	}
}

func TestChartOnEachPlatform(t *testing.T) {
	t.Parallel()
	foreignKinds(t)
	cluster.API(t, "POST", "/api/v1/namespaces", Object{"metadata": Object{"name": "istio-system"}})
	Write(t, "/run/proxy.yaml", "metrics: {host: 127.0.0.1, alerts: true}\r\nextraContainers:\r\n- {name: kube-rbac-proxy, image: proxy}\r\n"+
		"ambient:\r\n  enablementSelectors: [{podSelector: {matchLabels: {mesh: 'true'}}}]\r\n")
	const ambient, k3s = "--set profile=ambient --set global.platform=", "/var/lib/rancher/k3s/"
	// The words are looked for in what the API server answers. One that starts with ! must be absent.
	for flags, words := range map[string][]string{
		"":                   {`"AMBIENT_ENABLED":"false"`, `"path":"/etc/cni/net.d"`, `"path":"/opt/cni/bin"`, "!NATIVE_NFTABLES", "!ztunnel", "!nri-socket", `!"patch"`, `!"delete"`, "!ResourceQuota"},
		ambient + "k3s":      {`"AMBIENT_ENABLED":"true"`, k3s + "agent/etc/cni/net.d", k3s + "data/cni", "/var/run/ztunnel", "pods/status"},
		ambient + "k3d":      {k3s + "agent/etc/cni/net.d", `"path":"/bin"`},
		ambient + "microk8s": {"/var/snap/microk8s/current/args/cni-network", "/var/snap/microk8s/current/opt/cni/bin"},
		ambient + "minikube": {`"path":"/var/run/docker/netns"`},
		ambient + "eks":      {`"path":"/opt/cni/bin"`},
		ambient + "gke":      {"/home/kubernetes/bin", "ResourceQuota", `"pods":"5k"`},

		ambient + "gke -n kube-system": {"!ResourceQuota"},
		ambient + "openshift -n kube-system": {"/var/lib/cni/bin", "/etc/cni/multus/net.d", `"CHAINED_CNI_PLUGIN":"false"`, `"CNI_CONF_NAME":"istio-cni.conf"`,
			"NetworkAttachmentDefinition", "securitycontextconstraints", "spc_t"},
		"--set profile=openshift-ambient": {`"AMBIENT_ENABLED":"true"`, "NetworkAttachmentDefinition"},
		"--set provider=multus":           {"/etc/cni/multus/net.d", `"path":"/opt/cni/bin"`, "NetworkAttachmentDefinition", "spc_t"},

		ambient + "k3s --set cniConfDir=/etc/cni/net.d --set cniBinDir=" + k3s + "data/current/bin/": {`"path":"/etc/cni/net.d"`, k3s + "data/current/bin/", "!agent/etc"},
		ambient + "openshift --set cni.chained=true --set cni.ambient.enabled=false":                 {`"CHAINED_CNI_PLUGIN":"true"`, `"AMBIENT_ENABLED":"false"`},
		"--set cni.cniConfDir=/etc/cni/multus/net.d --set cni.chained=false --set cni.cniConfFileName=istio-cni.conf": {
			"/etc/cni/multus/net.d", `"CHAINED_CNI_PLUGIN":"false"`, `"CNI_CONF_NAME":"istio-cni.conf"`},

		"--set repair.enabled=false":                               {"!/host/proc", "!SYS_PTRACE"},
		"--set repair.repairPods=false,repair.deletePods=true":     {`"verbs":["delete"]`},
		"--set untaintNode=true,nri.enabled=true":                  {`"resources":["nodes"],"verbs":["get","patch"]`, `"path":"/var/run/nri"`},
		"--set global.networkPolicy.enabled=true":                  {`"kind":"NetworkPolicy"`, `"port":15014`},
		"--set image=a/b,cni.hub=c,cni.image=hub/install-cni:1":    {`"hub/install-cni:1"`},
		"--set cilium.probePolicy=true":                            {`"enableDefaultDeny":{"egress":false,"ingress":false}`, "169.254.7.127/32"},
		"--set global.hub=hub,tag=1234567,env.MONITORING_PORT=999": {`"hub/install-cni:1234567"`, `"containerPort":999`},
		"-f /run/proxy.yaml":                                       {`"MONITORING_HOST":"127.0.0.1"`, "kube-rbac-proxy", "!prometheus.io/scrape", "IstioCNINoZtunnel", `mesh: \"true\"`},
	} {
		args := append([]string{chart, "-n", "istio-system"}, strings.Fields(flags)...)
		Run(t, nil, "", append([]string{"helm", "lint", "--strict"}, args...)...)
		rendered := Run(t, nil, "", append([]string{"helm", "template", "istio-cni"}, args...)...)
		var accepted string
		for document := range strings.SplitSeq(Run(t, nil, rendered, "kubectl", "create", "--dry-run=server", "--validate=strict", "-o", "yaml", "-f", "-"), "\n---\n") {
			text, err := yaml.YAMLToJSON([]byte(document))
			Must(t, err)
			accepted += string(text)
		}
		for _, word := range words {
			if bare, absent := strings.CutPrefix(word, "!"); strings.Contains(accepted, bare) == absent {
				t.Errorf("%q: want %s in\n%s", flags, word, accepted)
			}
		}
	}
}

func TestChartRefusesBadValuesAndRestartsOnAChange(t *testing.T) {
	t.Parallel()
	render := func(value string) Output { return Command(nil, nil, "", "helm", "template", chart, "--set", value) }
	for value, cause := range map[string]string{"global.platform=k4s": "microk8s", "cni.global.platform=k4s": "microk8s", "cni.chained=maybe": "chained", "cniBinDir=bin": "cniBinDir"} {
		Must(t, says(render(value), 1, cause))
	}
	checksum := func(value string) string {
		return regexp.MustCompile(`checksum/config: \w+`).FindString(render(value).Stdout)
	}
	Must(t, Expect(checksum("logging.level=debug") != checksum("logging.level=info"), "a changed config does not change the pod"))

	// Each variable that the chart sets is one that the agent reads.
	help := Command(nil, nil, "", Repo("bin/install-cni"), "--help").Stdout
	names := regexp.MustCompile(`(?m)^  ([A-Z_]+):`).FindAllStringSubmatch(render("global.nativeNftables=true,cniConfFileName=a.conf").Stdout, -1)
	err := Expect(len(names) > 20, "the chart sets only %q", names)
	for _, name := range names {
		err = errors.Join(err, contains(strings.ReplaceAll(help, "_", "-"), "--"+strings.ToLower(strings.ReplaceAll(name[1], "_", "-"))+" "))
	}
	Must(t, err)
}

func TestChartTakesANullForAnyValue(t *testing.T) {
	t.Parallel()
	var values Object
	Must(t, yaml.Unmarshal([]byte(Read(chart+"/values.yaml")), &values))
	var outer, inner []string
	for key, value := range values {
		outer = append(outer, key+"=null")
		nested, _ := value.(Object)
		for name := range nested {
			inner = append(inner, key+"."+name+"=null")
		}
	}
	for _, nulls := range []string{strings.Join(outer, ","), strings.Join(inner, ","), "cni." + strings.Join(outer, ",cni."), "cni=null"} {
		out := Command(nil, nil, "", "helm", "template", chart, "--set", nulls, "--set", "platform=gke")
		Must(t, says(out, 0, "localhost/install-cni:dev", "terminationGracePeriodSeconds: 30", `pods: "5000"`, "SYS_PTRACE", "EXCLUDE_NAMESPACES: kube-system"))
		Must(t, Expect(!strings.Contains(out.Stdout, "<nil>"), "a null was printed:\n%s", out.Stdout))
	}
}

package integration

import (
	"encoding/json"
	"maps"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"

	"sigs.k8s.io/yaml"

	. "istio-cni/test/internal/fixture"
)

func TestChartReadsIstiosValuesAsIstioDoes(t *testing.T) {
	t.Parallel()
	const ambient, sidecars = `"AMBIENT_ENABLED":"true"`, `"AMBIENT_ENABLED":"false"`
	checkRendered(t, "",
		chartWith("--set profile=platform-k3s", "/var/lib/rancher/k3s/data/cni"),
		chartWith("--set profile=demo", `"requests":{"cpu":"10m","memory":"40Mi"}`),
		chartWith("--set profile=openshift-ambient", ambient, "NetworkAttachmentDefinition"),
		chartWith("--set profile=ambient,cni.ambient.enabled=false", sidecars),
		chartWith("--set-string env.AMBIENT_ENABLED=True", ambient, "/var/run/ztunnel", "pods/status"),
		chartWith("--set ambient.enablementSelectors[0].PodSelector.matchLabels.a=b", "matchLabels"),
		chartWith("--set env.REPAIR_REPAIR_PODS=", "SYS_PTRACE"),
		chartWith("--set global.platform=openshift,cni.chained=true", `"CHAINED_CNI_PLUGIN":"true"`, "!multus/net.d"),
		chartWith("--set cni.cniConfDir=/srv/net.d,cni.chained=false,cni.cniConfFileName=istio-cni.conf",
			"/srv/net.d", `"CHAINED_CNI_PLUGIN":"false"`, `"CNI_CONF_NAME":"istio-cni.conf"`),

		chartWith("--set profile=ambient,compatibilityVersion=1.24", `"AMBIENT_DNS_CAPTURE":"false"`),
		chartWith("--set profile=ambient,compatibilityVersion=1.25", `"hostNetwork":true`, `_DNS_CAPTURE":"true"`),
		chartWith("--set profile=ambient,compatibilityVersion=1.26", "!hostNetwork"),
		chartWith("--set compatibilityVersion=1.25", "!hostNetwork"),

		chartWith("--set global.resourceScope=cluster,viewer.enabled=true", `"kind":"ClusterRoleBinding"`,
			"!DaemonSet", "!ConfigMap", `!"kind":"Role"`),
		chartWith("--set global.resourceScope=namespace,viewer.enabled=true", "DaemonSet", "!ClusterRole"),
		chartWith("--set resources=null,global.defaultResources.requests.cpu=7m", `"requests":{"cpu":"7m"}`),
		chartWith("--set seLinuxOptions.level=s0", `"seLinuxOptions":{"level":"s0","type":"spc_t"}`),
		chartWith("--set global.variant=distroless,tag=1.0.0", `"localhost/install-cni:1.0.0"`),
		chartWith("--kube-version v1.33.1-gke.1386000", "/home/kubernetes/bin"),
		chartWith("--kube-version v1.33.1-gke.100", "!/home/kubernetes/bin"),
	)

	const copied = "_internal_defaults_do_not_set:\r\n  cniBinDir: /srv/bin\r\n  ambient: {enabled: true}\r\n"
	checkRendered(t, copied,
		chartWith("-f -", `"path":"/srv/bin"`, ambient),
		chartWith("-f - --set cniBinDir=/mine,ambient.enabled=false", `"path":"/mine"`, "!/srv/bin", sidecars),
	)
}

func TestChartRefusesValuesThatCannotWork(t *testing.T) {
	t.Parallel()
	for values, cause := range map[string]string{
		"global.platform=k4s":            "microk8s",
		"cni.global.platform=k4s":        "microk8s",
		"cni.chained=maybe":              "chained",
		"cniBinDir=bin":                  "cniBinDir",
		"untaintKey=a/b/c":               "not the key of a taint",
		"ambient.hostProbeUIDs={me}":     "hostProbeUIDs",
		"env.CNI_DROP_IN=yes":            "neither true nor false",
		"history.retentionDays=0":        "retentionDays",
		"history.maxTotalMiB=1Gi":        "maxTotalMiB",
		"env.HISTORY_RETENTION_DAYS=30d": "not a number of days",
		"inspect.port=70000":             "port",
		"logging.level=cni:loud":         `logging.level: "cni:loud" is no log level`,
		"env.LOG_OUTPUT_LEVEL=loud":      "env.LOG_OUTPUT_LEVEL",
		"env.NATIVE_NFTABLES=yes":        "neither true nor false",
		"ambient.enablementSelectors[0].podSelector.matchLabel.a=b": "matchLabel",
		"env.AMBIENT_ENABLED.valueFrom.secretKeyRef.name=a":         "env.AMBIENT_ENABLED cannot have a valueFrom",
		"env.HISTORY_RETENTION_DAYS.valueFrom.secretKeyRef.name=a":  "cannot have a valueFrom",
		"env.HOST_PROBE_SNAT_IP.valuefrom.fieldRef.fieldPath=a":     "give a plain value, or a valueFrom",
		"env.HOST_PROBE_SNAT_IP.valueFrom=status.hostIP":            "give a plain value, or a valueFrom",
		"dropIn=true,chained=false":                                 "dropIn=true needs",
		"metrics.podMonitor=true,metrics.host=127.0.0.1":            "metrics.podMonitor needs",
		"profile=ambient,ambient.enabled=false":                     "set cni.ambient.enabled",
		"global.platform=openshift,chained=true":                    "set cni.chained",
		"platform=k3s,global.platform=gke":                          "contradicts global.platform",
		"profile=platform-k3s,global.platform=gke":                  "contradicts platform",
	} {
		if err := says(renderChart("--set "+values, ""), 1, cause); err != nil {
			t.Errorf("%s: %v", values, err)
		}
	}
}

func chartNotes(t *testing.T, flags string) string {
	t.Helper()
	var release struct{ Info struct{ Notes string } }
	out := Run(t, nil, "", helmArgs(flags, "install", "istio-cni", chart, "--dry-run=client", "-o", "json")...)
	Must(t, json.Unmarshal([]byte(out), &release))
	return release.Info.Notes
}

func TestChartsNotesNameDoubtfulValues(t *testing.T) {
	t.Parallel()
	for _, c := range []chartCase{
		// This also finds a key of values.yaml that files/keys.yaml lacks.
		chartWith("-f "+chart+"/values.yaml", "!Check your values", "kubectl istio-cni status"),
		chartWith("--set global.meshID=one,pilot.enabled=true,podLabels.any=thing", "!Check your values"),
		chartWith("--set ambient.enable=true,excludeNamespace=a,cni.repair.enable=true",
			"- ambient.enable is not", "- excludeNamespace is not", "- cni.repair.enable is not"),
		chartWith("--set logging.level=info,global.logging.level=loud", "global.logging.level"),
		chartWith("--set compatibilityVersion=old", "compatibilityVersion=old has no effect"),
		chartWith("--set global.platform=k3s,cniBinDir=/srv/bin", "cniBinDir=/srv/bin beats k3s's"),
		chartWith("--set provider=multus", "Set chained"),
		chartWith("--set uninstaller.enabled=true", "ds/istio-cni-uninstall"),
	} {
		if err := c.check(chartNotes(t, c.flags)); err != nil {
			t.Error(err)
		}
	}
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
	prefixed := "cni." + strings.Join(outer, ",cni.")
	for _, nulls := range []string{strings.Join(outer, ","), strings.Join(inner, ","), prefixed, "cni=null"} {
		checkRendered(t, "", chartWith("--set "+nulls+" --set platform=gke",
			"localhost/install-cni:dev", `"terminationGracePeriodSeconds":30`, `"pods":"5000"`, "SYS_PTRACE",
			`"EXCLUDE_NAMESPACES":"kube-system"`, `!\u003cnil\u003e`))
	}
}

// agentSetup is what a chart's values decide for the agent.
type agentSetup struct {
	Variables map[string]string
	Pod       struct {
		HostNetwork          bool
		Tolerations, Volumes []Object
		Containers           []struct {
			Image                      string
			Resources, SecurityContext Object
		}
	}
}

func renderedSetup(t *testing.T, chartDir, flags string) (setup agentSetup) {
	t.Helper()
	rendered := Run(t, nil, "", helmArgs(flags, "template", "istio-cni", chartDir)...)
	for line := range strings.Lines(jsonLines(t, rendered)) {
		var object struct {
			Data map[string]string
			Spec struct {
				Template struct{ Spec json.RawMessage }
			}
		}
		Must(t, json.Unmarshal([]byte(line), &object))
		if object.Data != nil {
			setup.Variables = object.Data
		}
		if pod := object.Spec.Template.Spec; pod != nil {
			Must(t, json.Unmarshal(pod, &setup.Pod))
		}
	}
	return setup
}

// TestChartReadsReleasedValuesAsTheReleaseDid gives both charts an edited copy of the release's values.yaml.
func TestChartReadsReleasedValuesAsTheReleaseDid(t *testing.T) {
	t.Parallel()
	releasedChart := Released(t, "9821cdd").Chart()
	for _, edits := range []string{
		"profile=ambient,hub=registry.example,tag=1",
		"profile=openshift-ambient",
		"global.platform=k3s,cniBinDir=/var/lib/rancher/k3s/data/current/bin/",
		"provider=multus,repair.repairPods=false,repair.labelPods=true",
		"provider=multus,chained=true,cniConfDir=/etc/cni/net.d",
		"ambient.enabled=true,ambient.shareHostNetworkNamespace=true,nri.enabled=true,dropIn=true",
		"cni.ambient.enabled=true,cni.resources.limits.memory=1Gi,global.nativeNftables=false",
	} {
		// The release's null turned the gate off, but for ambient mode under Multus.
		flags := "-f " + releasedChart + "/values.yaml --set nri.enabled=false," + edits
		was, is := renderedSetup(t, releasedChart, flags), renderedSetup(t, chart, flags)
		Must(t, Expect(len(was.Variables) > 0 && len(was.Pod.Containers) > 0, "%s: the release has no agent", edits))
		for _, name := range slices.Sorted(maps.Keys(was.Variables)) {
			if is.Variables[name] != was.Variables[name] {
				t.Errorf("%s: %s was %q, and is %q", edits, name, was.Variables[name], is.Variables[name])
			}
		}
		if !reflect.DeepEqual(was.Pod, is.Pod) {
			t.Errorf("%s: the pod was\n%s\nand is\n%s", edits, JSON(was.Pod), JSON(is.Pod))
		}
	}
}

func TestChartFollowsK3dsDirectoryOfPlugins(t *testing.T) {
	t.Parallel()
	const k3d, old, current = "--set global.platform=k3d --kube-version ", `"path":"/bin"`, "k3s/data/cni"
	for _, version := range []string{"v1.30.4+k3s1", "v1.31.6+k3s1", "v1.32.0+k3s1", "v1.32.2+k3s1"} {
		checkRendered(t, "", chartWith(k3d+version, old, "!"+current))
	}
	for _, version := range []string{"v1.31.7+k3s1", "v1.31.12+k3s1", "v1.32.3-rc1+k3s1", "v1.33.0+k3s1", "1.35.5"} {
		checkRendered(t, "", chartWith(k3d+version, current, "!"+old))
	}
	checkRendered(t, "",
		chartWith(k3d+"v1.35.5+k3s1 --set cniBinDir=/bin", old, "!"+current),
		chartWith(k3d+"v1.31.6+k3s1 --set cni.cniBinDir=/srv/bin", `"path":"/srv/bin"`, "!"+old),
	)
}

func TestChartPassesOnAValueFrom(t *testing.T) {
	t.Parallel()
	const values = `env:
  HOST_PROBE_SNAT_IP: {valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
  LOG_OUTPUT_LEVEL: {valueFrom: {configMapKeyRef: {name: mine, key: level}}}
  ISTIO_OWNED_CNI_CONFIG: {valueFrom: {configMapKeyRef: {name: mine, key: owned}}}
  NODE_NAME: {valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
`
	const address = `{"name":"HOST_PROBE_SNAT_IP","valueFrom":{"fieldRef":{"fieldPath":"status.hostIP"}}}`
	checkRendered(t, values,
		chartWith("-f - --set dropIn=true", address, `"key":"level"`, `!"LOG_OUTPUT_LEVEL":`, `!"HOST_PROBE_SNAT_IP":`,
			`!{"fieldRef":{"fieldPath":"spec.nodeName"}}`),
		chartWith("-f - --set uninstaller.enabled=true", address, `"key":"owned"`),
		chartWith("-f - -s templates/pruner.yaml", "!valueFrom"),
		chartWith("-f - -s templates/cilium.yaml --set cilium.probePolicy=true", "!valueFrom"),
	)
}

func TestChartAnnotatesItsDaemonSets(t *testing.T) {
	t.Parallel()
	const wave = "--set daemonSetAnnotations.wave=-2,daemonSetAnnotations.gone=null"
	checkRendered(t, "",
		chartWith(wave, `"kind":"DaemonSet","metadata":{"annotations":{"wave":"-2"}`),
		chartWith(wave+",uninstaller.enabled=true", `"kind":"DaemonSet","metadata":{"annotations":{"wave":"-2"}`),
		chartWith(servesPolicy+wave+",profile=ambient", `startup-taint-image":"localhost/install-cni:dev","wave":"-2"}`),
	)
}

// istioctl analyze warns of each key under istio.io that Istio does not define.
func TestChartUsesOnlyIstiosOwnKeysUnderItsDomain(t *testing.T) {
	t.Parallel()
	known := []string{"istio.io/rev", "istio.io/dataplane-mode", "sidecar.istio.io/inject"}
	for _, values := range []string{"profile=default", "profile=ambient,inspect.port=9000", "uninstaller.enabled=true"} {
		rendered := jsonLines(t, renderChart(servesPolicy+"--set "+values, "").Stdout)
		keys := regexp.MustCompile(`"([\w.-]*istio\.io/[\w.-]+)":`).FindAllStringSubmatch(rendered, -1)
		Must(t, Expect(len(keys) > 0, "%s: nothing has a label of Istio's", values))
		for _, key := range keys {
			if !slices.Contains(known, key[1]) {
				t.Errorf("%s: Istio does not know %s", values, key[1])
			}
		}
	}
}

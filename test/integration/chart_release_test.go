package integration

import (
	"os"
	"strings"
	"testing"

	"sigs.k8s.io/yaml"

	. "istio-cni/test/internal/fixture"
)

// TestChartWithAHubNamesItsOwnImage sets the annotation that make dist HUB=... sets.
func TestChartWithAHubNamesItsOwnImage(t *testing.T) {
	t.Parallel()
	packaged := t.TempDir()
	Must(t, os.CopyFS(packaged, os.DirFS(chart)))
	Write(t, packaged+"/Chart.yaml",
		strings.Replace(Read(chart+"/Chart.yaml"), `istio-cni/hub: ""`, "istio-cni/hub: ours.example/mesh", 1))
	const (
		own     = `image: "ours.example/mesh/install-cni:dev"`
		ignored = "global.hub and global.tag do not choose"
		copied  = "_internal_defaults_do_not_set.global."
	)
	for _, c := range []chartCase{
		chartWith("", own, "!localhost/", "!Check your values"),
		chartWith("--set global.hub=docker.io/istio,global.tag=1.30.0", own, "!docker.io", ignored),
		chartWith("--set global.hub=mirror.example/istio,global.tag=1.30.0", own, "!mirror.example", ignored),
		chartWith("--set "+copied+"hub=docker.io/istio,"+copied+"tag=1.30.0", own, "!docker.io", ignored),
		chartWith("--set hub=mirror.example", `"mirror.example/install-cni:dev"`, "!Check your values"),
		chartWith("--set cni.tag=2,global.tag=1.30.0", `"ours.example/mesh/install-cni:2"`),
		chartWith("--set cni.image=a.example/b:1,hub=docker.io/istio", `"a.example/b:1"`, "!is Istio's image"),
		chartWith("--set hub=docker.io/istio,tag=1.30.0", "docker.io/istio/install-cni:1.30.0 is Istio's image"),
	} {
		output := Run(t, nil, "", helmArgs(c.flags, "install", "packaged", packaged, "--dry-run=client")...)
		if err := c.check(output); err != nil {
			t.Error(err)
		}
	}
}

// TestAgentsPodNeedsThePrivilegedLevel holds what docs/install.md says of Pod Security.
func TestAgentsPodNeedsThePrivilegedLevel(t *testing.T) {
	t.Parallel()
	const namespace = "pod-security"
	cluster.API(t, "POST", "/api/v1/namespaces", Object{"metadata": Object{"name": namespace}})
	cluster.API(t, "POST", "/api/v1/namespaces/"+namespace+"/serviceaccounts",
		Object{"metadata": Object{"name": "istio-cni"}})
	for _, level := range []string{"baseline", "privileged"} {
		Run(t, nil, "", "kubectl", "label", "--overwrite", "namespace", namespace,
			"pod-security.kubernetes.io/enforce="+level)
		for _, flags := range []string{"", "--set profile=ambient"} {
			manifest := Run(t, nil, "", helmArgs(flags, "template", "istio-cni", chart, "-s", "templates/daemonset.yaml")...)
			var daemonSet struct {
				Spec struct{ Template Object }
			}
			Must(t, yaml.Unmarshal([]byte(manifest), &daemonSet))
			pod := Object{"metadata": Object{"name": "agent"}, "spec": daemonSet.Spec.Template["spec"]}
			// The API server reads the namespace's labels from a cache.
			Eventually(t, afterSweep, func() error {
				err := cluster.Try("POST", "/api/v1/namespaces/"+namespace+"/pods?dryRun=All", pod, nil)
				if level == "privileged" {
					return err
				}
				return Expect(err != nil && strings.Contains(err.Error(), "violates PodSecurity"),
					"%q under %s: %v", flags, level, err)
			})
		}
	}
}

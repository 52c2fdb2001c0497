package integration

import (
	"errors"
	"os"
	"strings"
	"testing"
	"time"

	. "istio-cni/test/internal/fixture"
	"istio-cni/test/internal/ztunnel"
)

const (
	readersRegistry = "registry.example/mesh"
	readersImage    = readersRegistry + "/install-cni:0.1.0"
)

// A manualReader follows the README and the migration guide, on a cluster of one node.
type manualReader struct {
	t             *testing.T
	readme, guide *manualPage
	node          *daemonSetPlayer
	ztunnel       *ztunnel.Ztunnel
	// env holds the variables that the pages tell the reader to set, beside those of our own process.
	env Env
}

// TestTheManualWorksWordForWord fails for a block of either page that it does not run, unless notRun has a reason.
func TestTheManualWorksWordForWord(t *testing.T) {
	t.Parallel()
	readme, guide := readManualPage("README.md"), readManualPage("docs/migration.md")
	goInstall, demo := readme.next(t, "Install"), readme.next(t, "Build and test")
	t.Run("the kubectl plugin", func(t *testing.T) {
		t.Parallel()
		env := readersEnv(t)
		env["GOBIN"] = t.TempDir()
		// Linking takes half as long without debug information.
		env["GOFLAGS"] += " -ldflags=-s"
		Must(t, says(runBlock(env, goInstall), 0))
		Run(t, nil, "", env["GOBIN"]+"/kubectl-istio_cni", "version", "--client")
	})
	t.Run("the demo", func(t *testing.T) {
		t.Parallel()
		env := readersEnv(t)
		// With another version, make would replace the programs that the other tests are running.
		version := strings.Fields(Run(t, nil, "", Current().Agent(), "--version"))
		env["VERSION"] = version[len(version)-1]
		Must(t, says(runBlock(env, demo), 0, "sidecar", "ambient"))
	})
	t.Run("the cluster", func(t *testing.T) {
		t.Parallel()
		r := newManualReader(t, readme, guide)
		pod := r.install()
		r.askAboutPods()
		r.returnToIstio()
		r.switchWithHelm(pod)
		r.goBackWithHelm(pod)
		r.switchAsIstioctlDoes(pod)
		r.switchWithSail()
		Must(t, errors.Join(readme.allTaken(), guide.allTaken()))
	})
}

// readersEnv is the environment of a shell that stands in the repository, and keeps the variables that a block sets.
func readersEnv(t *testing.T) Env {
	env := Env{}
	for _, variable := range os.Environ() {
		name, value, _ := strings.Cut(variable, "=")
		env[name] = value
	}
	// The demo makes namespaces of its own.
	delete(env, "FIXTURE_STAGE")
	home := t.TempDir()
	env["PATH"] = Repo("bin") + ":" + env["PATH"]
	env["REPOSITORY"], env["KEPT"], env["BASH_ENV"] = Repo(""), home+"/kept", home+"/start"
	Write(t, env["KEPT"], "")
	Write(t, env["BASH_ENV"], `unset BASH_ENV; cd "$REPOSITORY"; . "$KEPT"; trap 'export -p >"$KEPT"' EXIT`)
	return env
}

// runBlock stops at the first command that fails, and at a variable that the reader was not told to set.
// Its deadline also ends the commands that the block started, such as a status --wait that would take five minutes.
func runBlock(env Env, block string) Output {
	return Command(nil, env, "", "timeout", "2m", "bash", "-aeu", "-o", "pipefail", "-c", block)
}

// newManualReader has a cluster of its own, because the pages' commands name istio-system and ask every node.
func newManualReader(t *testing.T, readme, guide *manualPage) *manualReader {
	n := cluster.StartAnother(t).NewNodeWithIstiosRole(t)
	n.ServePortForwards()
	// The releases bring these objects themselves.
	n.API(t, "DELETE", "/api/v1/namespaces/"+n.System+"/pods/istio-cni-node-"+n.Name+"?gracePeriodSeconds=0", nil)
	n.API(t, "DELETE", n.DaemonSet(), nil)
	n.API(t, "DELETE", HistoryDefinition, nil)
	n.System = "istio-system"
	// Pod Security refuses the agent's pod until the reader has labelled the namespace.
	n.API(t, "POST", "/api/v1/namespaces", Object{"metadata": Object{
		"name": n.System, "labels": Object{"pod-security.kubernetes.io/enforce": "baseline"},
	}})
	env := readersEnv(t)
	env["KUBECONFIG"], env["REGISTRY"], env["NODE"] = n.WriteKubeconfig(t), readersRegistry, n.Name
	return &manualReader{t, readme, guide, &daemonSetPlayer{Node: n}, n.ConnectZtunnel(nil), env}
}

// run runs a block that must succeed, and plays the cluster's part meanwhile. It returns what the block printed.
func (r *manualReader) run(block string) string {
	r.t.Helper()
	done := make(chan Output, 1)
	go func() { done <- runBlock(r.env, block) }()
	for {
		select {
		case out := <-done:
			r.t.Logf("%v: %s", out.Took.Round(time.Millisecond), spaced(block))
			Must(r.t, Expect(out.Status == 0, "status %d:\n%s%s", out.Status, out.Stdout, out.Stderr))
			r.node.reconcile()
			return out.Stdout
		case <-time.After(200 * time.Millisecond):
			r.node.reconcile()
		}
	}
}

// follow runs the next block under a heading, which must print these words.
func (r *manualReader) follow(page *manualPage, heading string, words ...string) {
	r.t.Helper()
	Must(r.t, contains(spaced(r.run(page.next(r.t, heading))), words...))
}

func (r *manualReader) nodeRuns(image string) {
	r.t.Helper()
	Must(r.t, Expect(r.node.image() == image, "the node runs %s, want %s", r.node.image(), image))
}

// install returns an ambient pod that the new agent has captured.
func (r *manualReader) install() *Pod {
	r.follow(r.readme, "Install", "labeled")
	r.follow(r.readme, "Install", r.node.Name+" healthy")
	r.nodeRuns(readersImage)
	pod := ambientPod(r.node.Node).Add().Run()
	Eventually(r.t, soon, enrolled(pod, r.ztunnel))
	return pod
}

// askAboutPods compares the README's samples with what their commands print.
func (r *manualReader) askAboutPods() {
	n := r.node
	n.API(r.t, "POST", "/api/v1/namespaces",
		Object{"metadata": Object{"name": "team", "labels": Object{AmbientLabel: "Ambient"}}})
	excluded := Object{traffic + "excludeOutboundPorts": "3306,5432"}
	for _, pod := range []*Pod{
		n.NewPod("team", Spec{Name: "web"}),
		n.NewPod("default", Spec{Name: "cart", Sidecar: true, Annotations: excluded}),
	} {
		pod.Add().Run()
		command, sample, _ := strings.Cut(r.readme.next(r.t, "Why is this pod not in the mesh?"), "\n")
		Eventually(r.t, soon, func() error {
			return matchesSample(runBlock(r.env, strings.TrimPrefix(command, "$ ")).Stdout, sample)
		})
	}
	// The mistake would fail the guide's checks.
	n.Label("team", false)
}

// returnToIstio leaves the cluster as the guide finds it, with the stand-in for Istio's release as revision 1.
func (r *manualReader) returnToIstio() {
	r.run("helm uninstall istio-cni -n istio-system")
	r.run("helm install istio-cni test/e2e/testdata/istio -n istio-system --set profile=ambient")
	r.nodeRuns(standinImage)
	r.env["REVISION"], r.env["ISTIO_CHART"] = "1", "test/e2e/testdata/istio"
	r.env["SAVED_VALUES"] = r.t.TempDir() + "/values.yaml"
}

// precheckPrints checks that a block of the guide starts with the command that precheck ends with.
func (r *manualReader) precheckPrints(precheck, block string) {
	r.t.Helper()
	lines := strings.Split(strings.TrimSpace(r.run(precheck)), "\n")
	printed := spaced(lines[len(lines)-1])
	Must(r.t, Expect(strings.HasPrefix(printed, "helm upgrade") &&
		strings.HasPrefix(strings.ReplaceAll(spaced(block), "$IMAGE", readersImage), printed),
		"precheck prints\n%s\nbut the guide has\n%s", printed, block))
}

func (r *manualReader) switchWithHelm(pod *Pod) {
	const prepare, try = "Prepare", "Try it on a few nodes"
	r.follow(r.guide, prepare)
	precheck := r.guide.next(r.t, prepare)
	Must(r.t, says(runBlock(r.env, r.guide.next(r.t, prepare)), 1, r.node.Name+" unknown"))
	r.follow(r.guide, prepare, "clusterrolebinding", "created")
	r.follow(r.guide, try, "deployed")

	trial := r.guide.next(r.t, try)
	r.precheckPrints(precheck, trial)
	r.run(trial)
	r.nodeRuns(standinImage)
	r.follow(r.guide, try, pod.String()+" "+r.node.Name+" ambient captured", "No problems found")
	r.nodeRuns(readersImage)
	// With one node the trial is the whole switch, but its update strategy is still to be ended.
	rest := r.guide.next(r.t, "Switch")
	Must(r.t, contains(r.run(precheck), "A trial is on"))
	r.precheckPrints(precheck, rest)
	Must(r.t, contains(r.run(rest), "successfully rolled out", "nftables", "No problems found"))
	r.follow(r.guide, "Switch", "successfully rolled out")
	Must(r.t, enrolled(pod, r.ztunnel)())
}

// isHandedBack checks that the pod's rules are where Istio's agent looks for them.
func (r *manualReader) isHandedBack(pod *Pod) {
	r.t.Helper()
	r.nodeRuns(standinImage)
	rules := netState(r.t, pod.NS)
	Must(r.t, errors.Join(contains(rules, "ISTIO_PRERT"), pod.Is(Ambient),
		Expect(!strings.Contains(rules, "inet istio-cni"), "our table remains:\n%s", rules)))
}

func (r *manualReader) goBackWithHelm(pod *Pod) {
	const heading = "Go back"
	r.follow(r.guide, heading, r.node.Name+" healthy", "iptables")
	r.follow(r.guide, heading, "successfully rolled out")
	r.isHandedBack(pod)

	// The second time, the reader is in a hurry, and Helm has lost the revision.
	r.run("helm upgrade istio-cni deploy/charts/istio-cni -n istio-system --set profile=ambient,cni.image=$IMAGE")
	r.run("kubectl istio-cni status --wait")
	r.follow(r.guide, heading, "deployed")
	r.follow(r.guide, heading, standinImage, r.node.Name)
	r.isHandedBack(pod)
}

// switchAsIstioctlDoes keeps Istio's objects, and changes only the image.
func (r *manualReader) switchAsIstioctlDoes(pod *Pod) {
	const heading = "With istioctl, or Istio's chart"
	const setImage = "kubectl set image -n istio-system ds/istio-cni-node install-cni="
	r.run(setImage + readersImage)
	r.follow(r.guide, heading, r.node.Name+" healthy", "No problems found")
	r.run(setImage + standinImage)
	r.follow(r.guide, heading, "successfully rolled out", standinImage)
	r.isHandedBack(pod)
}

// switchWithSail patches a resource that takes any content, and that no operator reads.
func (r *manualReader) switchWithSail() {
	const path, heading = "/apis/sailoperator.io/v1/istiocnis", "With the Sail operator"
	schema := Object{"openAPIV3Schema": Object{"type": "object", "x-kubernetes-preserve-unknown-fields": true}}
	r.node.API(r.t, "POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", Object{
		"metadata": Object{"name": "istiocnis.sailoperator.io"},
		"spec": Object{
			"group": "sailoperator.io", "scope": "Cluster", "names": Object{"plural": "istiocnis", "kind": "IstioCNI"},
			"versions": []Object{{"name": "v1", "served": true, "storage": true, "schema": schema}},
		},
	})
	object := Object{"apiVersion": "sailoperator.io/v1", "kind": "IstioCNI", "metadata": Object{"name": "default"}}
	Eventually(r.t, afterSweep, func() error { return r.node.Try("POST", path, object, nil) })
	for _, want := range []string{readersImage, ""} {
		r.follow(r.guide, heading, "patched")
		var got struct {
			Spec struct {
				Values struct{ CNI struct{ Image string } }
			}
		}
		Must(r.t, r.node.Try("GET", path+"/default", nil, &got))
		Must(r.t, Expect(got.Spec.Values.CNI.Image == want, "the IstioCNI has %+v, want the image %q", got, want))
	}
}

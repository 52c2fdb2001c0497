package e2e

import (
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	. "istio-cni/test/internal/fixture"
)

var chart = Repo("deploy/charts/istio-cni")

func kubectl(t T, args ...string) string {
	t.Helper()
	return strings.TrimSpace(Run(t, nil, "", append([]string{"kubectl"}, args...)...))
}

// startUpgrade installs or upgrades the chart in ambient mode, with these values and no others.
func startUpgrade(t *testing.T, values ...string) {
	t.Helper()
	// The rollback goes to the first revision, which Helm would forget after ten.
	argv := []string{"helm", "upgrade", "--install", "istio-cni", chart, "-n", "istio-system", "--history-max=0",
		"--reset-values", "--set", "profile=ambient,pullPolicy=Never,image=" + live.image}
	for _, value := range values {
		argv = append(argv, "--set", value)
	}
	Run(t, nil, "", argv...)
}

// install installs the checkout's chart with a hub, a tag and these values, and waits for the agent.
func install(t *testing.T, values ...string) {
	t.Helper()
	hub, tag, _ := strings.Cut(live.image, "/install-cni:")
	argv := []string{"helm", "upgrade", "--install", "istio-cni", chart, "-n", "istio-system", "--create-namespace",
		"--set", "hub=" + hub, "--set", "tag=" + tag, "--set", "profile=ambient"}
	for _, value := range values {
		argv = append(argv, "--set", value)
	}
	Run(t, nil, "", argv...)
	awaitRollout(t, "istio-cni-node")
}

// installPackaged installs the release's own chart, which must find the release's image with no hub or tag given.
func installPackaged(t *testing.T) {
	t.Helper()
	charts, err := filepath.Glob(Repo("dist/istio-cni-*.tgz"))
	Must(t, Expect(len(charts) == 1, "dist/ holds the charts %q (%v), and make dist writes one", charts, err))
	Run(t, nil, "", "helm", "upgrade", "--install", "istio-cni", charts[0], "-n", "istio-system",
		"--set", "profile=ambient")
	awaitRollout(t, "istio-cni-node")
}

// helm is startUpgrade, and waits for the new agent.
func helm(t *testing.T, values ...string) {
	t.Helper()
	startUpgrade(t, values...)
	awaitRollout(t, "istio-cni-node")
}

func awaitRollout(t *testing.T, daemonSet string) {
	t.Helper()
	kubectl(t, "rollout", "status", "-n", "istio-system", "ds/"+daemonSet, "--timeout="+patience.String())
}

// agentPods lists the pods with this k8s-app label, as a table.
func agentPods(t *testing.T, label string) string {
	return kubectl(t, "get", "pods", "-n", "istio-system", "-l", "k8s-app="+label, "--no-headers")
}

// breakAgent upgrades to a tag that does not exist, and waits until the node has no agent.
func breakAgent(t *testing.T, values ...string) {
	t.Helper()
	startUpgrade(t, append(values, "image="+live.image+"-missing")...)
	Eventually(t, patience, func() error {
		pods := agentPods(t, "istio-cni-node")
		return Expect(strings.Contains(pods, "ErrImageNeverPull"), "the agent has not stopped:\n%s", pods)
	})
}

// removeRelease uninstalls the chart, and waits until the pods of its DaemonSet have gone.
func removeRelease(t *testing.T, daemonSet string) {
	t.Helper()
	Run(t, nil, "", "helm", "uninstall", "istio-cni", "-n", "istio-system")
	Eventually(t, patience, func() error {
		pods := agentPods(t, daemonSet)
		return Expect(pods == "", "these pods remain:\n%s", pods)
	})
}

// untilStatus runs a command until it exits with this status, and returns its output with single spaces.
func untilStatus(t *testing.T, status int, env Env, stdin string, argv ...string) (text string) {
	t.Helper()
	Eventually(t, 30*time.Second, func() error {
		out := Command(nil, env, stdin, argv...)
		text = strings.Join(strings.Fields(out.Stdout), " ")
		return Expect(out.Status == status, "%q: status %d: %s%s", argv, out.Status, out.Stdout, out.Stderr)
	})
	return text
}

// operator runs a subcommand in the agent's pod, until it succeeds.
func operator(t *testing.T, args ...string) string {
	t.Helper()
	inAgent := []string{"kubectl", "exec", "-n", "istio-system", "ds/istio-cni-node", "--", "install-cni"}
	return untilStatus(t, 0, nil, "", append(inAgent, args...)...)
}

func says(t *testing.T, text string, words ...string) {
	t.Helper()
	for _, word := range words {
		Must(t, Expect(strings.Contains(text, word), "%q is not in: %s", word, text))
	}
}

// logCluster shows what helps to explain a failure.
func logCluster(t *testing.T) {
	for _, command := range []string{
		"kubectl get pods -A -o wide",
		"kubectl logs -n istio-system -l app.kubernetes.io/name=istio-cni --tail=40 --prefix --ignore-errors",
	} {
		t.Log(Command(nil, nil, "", strings.Fields(command)...).Stdout)
	}
	t.Log(Tail(Read(logs+"/kubelet"), 10), Tail(Read(logs+"/containerd"), 10))
}

// followAgent keeps the log of the present agent, which goes with its pod, and shows it if the test fails.
func followAgent(t *testing.T) {
	file := logs + "/agent"
	Write(t, file, "")
	Start(t, nil, file, exec.Command("kubectl", "logs", "-f", "-n", "istio-system", "ds/istio-cni-node"))
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("the earlier agent's log ends:\n%s", Tail(Read(file), 30))
		}
	})
}

package integration

import (
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"k8s.io/client-go/rest"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/agentapi/nodehistory"
	"istio-cni/pkg/nodeagent/history"
	"istio-cni/pkg/nodeagent/kube"
	. "istio-cni/test/internal/fixture"
)

const oneDay = 24 * time.Hour

// pastHistory returns the object of a node that ran for a day. Its data is padded to the most that is allowed.
func pastHistory(t *testing.T, node string, until time.Time, gaps int) *nodehistory.Object {
	object, err := nodehistory.New(agentapi.History{Node: node, Since: until.Add(-oneDay), Until: until})
	Must(t, err)
	padding := make([]byte, nodehistory.MaxData-len(object.Data))
	_, _ = rand.Read(padding)
	object.Gaps, object.Data = gaps, append(object.Data, padding...)
	return object
}

func storedNames(t *testing.T) (names []string) {
	var list struct{ Items []struct{ Metadata Metadata } }
	Must(t, cluster.Try("GET", nodehistory.Path, nil, &list))
	for _, item := range list.Items {
		names = append(names, item.Metadata.Name)
	}
	return names
}

func removeDefinition(t *testing.T) {
	cluster.API(t, "DELETE", HistoryDefinition, nil)
	Eventually(t, afterSweep, func() error {
		return Expect(cluster.Try("GET", HistoryDefinition, nil, nil) != nil, "the definition remains")
	})
}

// A historyRelease is a real release of the chart, in a namespace of its own. No controller runs its pods.
type historyRelease struct {
	*Node
	namespace string
}

func (r historyRelease) helm(t *testing.T, command string, args ...string) {
	t.Helper()
	Run(t, nil, "", slices.Concat([]string{"helm", command, "istio-cni", "-n", r.namespace}, args)...)
}

// TestHistoryUnderTheChart is not parallel, since the definition and the pruner concern the whole cluster.
func TestHistoryUnderTheChart(t *testing.T) {
	r := historyRelease{Node: cluster.NewNode(t)}
	r.namespace = r.Namespace(false)
	removeDefinition(t)
	t.Cleanup(func() {
		r.helm(t, "uninstall")
		Must(t, cluster.Try("GET", HistoryDefinition, nil, nil))
		cluster.API(t, "DELETE", nodehistory.Path, nil)
	})
	r.helm(t, "install", Repo("test/e2e/testdata/istio"))

	t.Run("an agent is ready without the definition", func(t *testing.T) {
		agent, _, _ := meshNode(r.Node)
		Eventually(t, afterSweep, isNotStored(agent))
		Must(t, agent.Ready())
		agent.Stop()
	})
	t.Run("a switch, a rollback and a second switch", r.switchTwice)
	t.Run("an agent writes only its own", r.writeAsAgent)
	t.Run("the pruner", r.prune)
	t.Run("a node outlives its agent", r.outliveAgent)
	t.Run("the pruner races with an agent", pruneDuringAWrite)
}

func isNotStored(agent *Agent) func() error {
	return func() error {
		reply, err := agent.Ask(agentapi.Report)
		return errors.Join(err, Expect(reply.History != nil && reply.History.NotStored != "", "it says %s", JSON(reply)))
	}
}

func TestUnderIstiosRoleTheHistoryStaysOnTheNode(t *testing.T) {
	t.Parallel()
	n := cluster.NewNodeWithIstiosRole(t)
	agent, z, pod := meshNode(n)
	flush(t, pod.NS)
	Eventually(t, afterSweep, enrolled(pod, z))
	Eventually(t, afterSweep, isNotStored(agent))
	_, err := n.StoredHistory(n.Name)
	Must(t, errors.Join(
		agent.Ready(), Expect(err != nil, "the history is stored"), says(n.Operator("report"), 1, pod.String())))
}

func (r historyRelease) switchTwice(t *testing.T) {
	r.helm(t, "upgrade", chart)
	Eventually(t, soon, func() error {
		return r.Try("POST", nodehistory.Path, pastHistory(t, "gone", time.Now(), 3), nil)
	})
	definition := r.API(t, "GET", HistoryDefinition, nil).UID
	isKept := func() {
		t.Helper()
		Must(t, Expect(r.API(t, "GET", HistoryDefinition, nil).UID == definition, "the definition was replaced"))
		Must(t, says(Command(nil, nil, "", "kubectl", "get", "nodehistories"), 0, "NAME GAPS UNTIL AGE", "gone 3"))
	}
	r.helm(t, "rollback", "1")
	isKept()
	Must(t, says(Command(nil, nil, "", "kubectl", "get", "cronjobs", "-n", r.namespace), 0, "No resources"))
	r.helm(t, "upgrade", chart, "--set", "history.maxTotalMiB=1")
	isKept()
}

// writeAs runs a verb of kubectl on an object.
func writeAs(token, verb string, object *nodehistory.Object, flags ...string) Output {
	return Command(nil, nil, JSON(object),
		append([]string{"kubectl", "--token", token, verb, "--validate=false", "-f", "-"}, flags...)...)
}

func (r historyRelease) token(t *testing.T, account string, flags ...string) string {
	command := append([]string{"kubectl", "create", "token", account, "-n", r.namespace}, flags...)
	return strings.TrimSpace(Run(t, nil, "", command...))
}

func (r historyRelease) writeAsAgent(t *testing.T) {
	manifest := Spec{Fields: Object{"serviceAccountName": "istio-cni"}}.Manifest()
	manifest["metadata"].(Object)["name"] = "agent"
	r.Schedule(r.namespace, manifest)
	agent := r.token(t, "istio-cni", "--bound-object-kind=Pod", "--bound-object-name=agent")
	pruner := r.token(t, "istio-cni-pruner")
	of := func(node string) *nodehistory.Object { return pastHistory(t, node, time.Now(), 0) }
	tooLarge := of(r.Name)
	tooLarge.Data = append(tooLarge.Data, 0)

	const notOwn, noNodes = "only the history of the node that its token names", "no node's history"
	Eventually(t, afterSweep, func() error {
		return says(writeAs(agent, "create", of("other"), "--dry-run=server"), 1, notOwn)
	})
	Must(t, errors.Join(
		says(writeAs(agent, "create", of(r.Name)), 0),
		says(writeAs(agent, "replace", of(r.Name)), 0),
		says(writeAs(agent, "replace", tooLarge), 1, "Too long"),
		says(writeAs(agent, "replace", of("gone")), 1, notOwn),
		says(writeAs(agent, "create", of(nodehistory.PrunedName)), 1, notOwn),
		says(Command(nil, nil, "", "kubectl", "--token", agent, "delete", "nodehistory", r.Name), 1, "forbidden"),
		// This token names no node.
		says(writeAs(r.token(t, "istio-cni"), "replace", of(r.Name)), 1, notOwn),
		says(writeAs(pruner, "create", of("other")), 1, noNodes),
	))
	rewritten, err := r.StoredHistory(r.Name)
	Must(t, err)
	rewritten.Data = of(r.Name).Data
	Must(t, says(writeAs(pruner, "replace", rewritten), 1, noNodes))
}

func prunedRecord(t *testing.T) agentapi.History {
	t.Helper()
	object, err := cluster.StoredHistory(nodehistory.PrunedName)
	Must(t, err)
	record, err := object.History()
	Must(t, err)
	return record
}

// runPruner runs the CronJob's own command, with its role.
func (r historyRelease) runPruner(t *testing.T) {
	t.Helper()
	command := strings.Fields(Run(t, nil, "", "kubectl", "get", "cronjobs", "-n", r.namespace,
		"-o", "jsonpath={..containers[0].command[*]}"))
	r.UseAccount(r.namespace, "istio-cni-pruner")
	Must(t, Expect(r.LaunchCommand(command[1:]).Wait() == 0, "the pruner failed:\n%s", Tail(r.Log(), 5)))
}

func (r historyRelease) outliveAgent(t *testing.T) {
	silences := map[string]time.Duration{"dead": 3 * oneDay, "long-dead": 40 * oneDay, "draining": 20 * time.Minute}
	r.API(t, "DELETE", nodehistory.Path, nil)
	for node, silence := range silences {
		r.API(t, "POST", "/api/v1/nodes", Object{"metadata": Object{"name": node}})
		r.API(t, "POST", nodehistory.Path, pastHistory(t, node, time.Now().Add(-silence), 0))
	}
	r.runPruner(t)
	for node := range silences {
		r.API(t, "DELETE", "/api/v1/nodes/"+node, nil)
	}
	r.runPruner(t)
	report := func(node string) Output {
		return Command(nil, Env{"KUBECONFIG": Kubeconfig}, "", Repo("bin/kubectl-istio_cni"), "report",
			"--since", "5m", "--node", node, "--istio-namespace", r.System)
	}
	const outlived = "its agent stored nothing"
	Must(t, errors.Join(
		says(report("dead"), 1, outlived), says(report("long-dead"), 1, outlived), says(report("draining"), 0, "removal")))
}

// prune counts on the release's total of 1 MiB, which holds 15 full objects.
func (r historyRelease) prune(t *testing.T) {
	run := func(want []string) {
		t.Helper()
		r.runPruner(t)
		got := storedNames(t)
		Must(t, Expect(slices.Equal(got, slices.Sorted(slices.Values(want))), "the histories are %q, want %q", got, want))
	}
	now := time.Now()
	ago := func(days int) time.Time { return now.Add(-time.Duration(days) * oneDay) }
	store := func(node string, days, gaps int) string {
		return r.API(t, "POST", nodehistory.Path, pastHistory(t, node, ago(days), gaps)).Name
	}
	r.API(t, "DELETE", nodehistory.Path, nil)

	kept := []string{store(r.Name, 29, 0), store("gap", 28, 1)}
	run(kept)

	// These fill more than a page.
	for i := range 105 {
		object, err := nodehistory.New(agentapi.History{Node: fmt.Sprint("expired", i), Until: ago(31 + i)})
		Must(t, err)
		r.API(t, "POST", nodehistory.Path, object)
	}
	kept = append(kept, nodehistory.PrunedName)
	run(kept)
	record := prunedRecord(t)
	Must(t, Expect(record.Since.Equal(ago(31)) && record.Dropped == agentapi.Span{}, "the record is %+v", record))

	for days := 1; days <= 16; days++ {
		if name := store(fmt.Sprint("clean", days), days, 0); days <= 13 {
			kept = append(kept, name)
		}
	}
	run(kept)
	record = prunedRecord(t)
	spansLoss := record.Dropped.From.Equal(ago(17)) && record.Dropped.Until.Equal(ago(14).Add(90*time.Minute))
	Must(t, Expect(spansLoss && record.Since.Equal(ago(31)), "the record is %+v", record))
}

// A requestHook sees each request before the API server does, and may fail it.
type requestHook struct {
	next   http.RoundTripper
	before func(*http.Request) error
}

func (h requestHook) RoundTrip(req *http.Request) (*http.Response, error) {
	if err := h.before(req); err != nil {
		return nil, err
	}
	return h.next.RoundTrip(req)
}

func pruneDuringAWrite(t *testing.T) {
	prune := func(before func(*http.Request) error) error {
		config := &rest.Config{Host: "https://localhost:6443", BearerToken: "admin"}
		config.CAFile = CAFile
		config.Wrap(func(next http.RoundTripper) http.RoundTripper { return requestHook{next, before} })
		api, err := kube.New(config, "")
		Must(t, err)
		limits := history.ClusterLimits{Retention: oneDay, TotalBytes: 1 << 20}
		return history.Prune(t.Context(), api, limits, slog.New(slog.DiscardHandler))
	}
	cluster.API(t, "DELETE", nodehistory.Path, nil)
	cluster.API(t, "POST", nodehistory.Path, pastHistory(t, "back", time.Now().Add(-2*oneDay), 0))

	err := prune(func(req *http.Request) error { return Expect(req.Method != http.MethodPost, "the server is away") })
	Must(t, Expect(err != nil && slices.Contains(storedNames(t), "back"), "it deleted with no record: %v", err))

	var write sync.Once
	Must(t, prune(func(req *http.Request) error {
		if req.Method == http.MethodDelete {
			write.Do(func() { cluster.API(t, "PATCH", nodehistory.Path+"/back", Object{"until": time.Now(), "gaps": 1}) })
		}
		return nil
	}))
	object, err := cluster.StoredHistory("back")
	Must(t, errors.Join(err, Expect(object.Gaps == 1, "the agent's write is lost")))
}

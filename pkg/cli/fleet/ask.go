package fleet

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sync/errgroup"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/cli/cluster"
)

const (
	// atOnce is how many requests are under way at a time. Each answer can be large.
	atOnce = 64
	// statusAtOnce is that for an agent's status, which is small. A silent agent holds its place until the timeout.
	statusAtOnce = 256
)

// A question is for one node's agent.
type question struct {
	node string
	op   agentapi.Op
	// about is the pod to explain.
	about *cluster.Pod
}

func (q question) path() string {
	path := agentapi.InspectPath + string(q.op)
	if q.about == nil {
		return path
	}
	return path + "?" + url.Values{"namespace": {q.about.Namespace}, "name": {q.about.Name}}.Encode()
}

func questionsFor(nodes []string, op agentapi.Op) []question {
	questions := make([]question, len(nodes))
	for i, node := range nodes {
		questions[i] = question{node: node, op: op}
	}
	return questions
}

// askAll returns an answer for each question, in their order.
func (s *session) askAll(questions []question) ([]cluster.Answer, error) {
	answers := make([]cluster.Answer, len(questions))
	err := s.askEach(questions, keepIn(answers))
	return answers, err
}

func keepIn(answers []cluster.Answer) func(int, cluster.Answer) error {
	return func(i int, answer cluster.Answer) error {
		answers[i] = answer
		return nil
	}
}

// askEach hands each answer to take, from several goroutines. An agent's failure is an answer too.
// It fails only if take does, if the user interrupts, or if the user may port-forward to no agent.
func (s *session) askEach(questions []question, take func(i int, answer cluster.Answer) error) error {
	return s.startAsking(questions, take)()
}

// startAsking is askEach, but returns as soon as the last question is under way. wait must be called.
func (s *session) startAsking(questions []question, take func(int, cluster.Answer) error) (wait func() error) {
	bar := startProgress(s.cmd.ErrOrStderr(), len(questions))
	failures := make([]error, len(questions))
	group, ctx := errgroup.WithContext(s.ctx)
	group.SetLimit(atOnce)
	if len(questions) > 0 && questions[0].op == agentapi.Status {
		group.SetLimit(statusAtOnce)
	}
	for i, q := range questions {
		group.Go(func() error {
			defer bar.advance()
			if ctx.Err() != nil {
				return context.Cause(ctx)
			}
			reply, err := s.ask(ctx, q)
			if ctx.Err() != nil {
				return context.Cause(ctx)
			}
			failures[i] = err
			s.keepSelected(&reply)
			return take(i, cluster.Answer{Node: q.node, Reply: reply, Err: err})
		})
	}
	return func() error {
		defer bar.erase()
		if err := group.Wait(); err != nil {
			return err
		}
		return refusalOfAll(failures)
	}
}

func refusalOfAll(failures []error) error {
	// A refusal beside answers comes from that node's kubelet, and is that node's trouble alone.
	refused := slices.IndexFunc(failures, func(err error) bool { return errors.Is(err, errForbidden) })
	if refused >= 0 && !slices.Contains(failures, nil) {
		return withRemedy(failures[refused])
	}
	return nil
}

// ask puts one question to one agent.
func (s *session) ask(ctx context.Context, q question) (agentapi.Reply, error) {
	agent := s.snapshot.Agents[q.node]
	port, err := inspectPort(agent, s.snapshot.Install.Settings.InspectPort)
	if err != nil {
		return agentapi.Reply{}, err
	}
	timeout := s.agentTimeout
	if q.op == agentapi.Doctor || q.op == agentapi.Bundle {
		// For these the agent probes its pods, and dumps their rules.
		timeout *= 4
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	got, err := s.api.fetch(ctx, agent, port, q.path())
	switch {
	case err == nil:
		return parseReply(got, q.op)
	case ctx.Err() != nil:
		return agentapi.Reply{}, fmt.Errorf("the agent did not answer in %s", timeout)
	case errors.Is(err, errNotForwarded):
		return agentapi.Reply{}, notListening(port, err)
	}
	return agentapi.Reply{}, err
}

// inspectPort prefers what the pod says to the DaemonSet's setting, which in a rollout is not yet every pod's.
func inspectPort(agent *cluster.Pod, setting uint16) (uint16, error) {
	switch {
	case agent == nil:
		return 0, errors.New("the node has no agent")
	case agent.Phase != "Running":
		return 0, fmt.Errorf("the agent's pod is %s", cmp.Or(agent.Phase, "Pending"))
	}
	port, err := strconv.ParseUint(cmp.Or(agent.InspectPort, strconv.Itoa(int(setting))), 10, 16)
	switch {
	case err != nil:
		return 0, fmt.Errorf("the agent's pod names %.20q as its read-only port, which is not a port", agent.InspectPort)
	case port == 0:
		return 0, errors.New("the agent's read-only port is turned off")
	}
	return uint16(port), nil
}

// notListening drops the runtime's message for a refused connection. They name the sandbox, and so would
// keep like nodes from being folded.
func notListening(port uint16, reason error) error {
	if strings.Contains(strings.ToLower(reason.Error()), "connection refused") {
		return fmt.Errorf("the agent does not listen on port %d, so it is too old, is Istio's, or is starting", port)
	}
	return reason
}

func parseReply(got response, op agentapi.Op) (agentapi.Reply, error) {
	var reply agentapi.Reply
	err := json.Unmarshal(got.body, &reply)
	switch {
	case err == nil && reply.Error != "":
		return agentapi.Reply{}, fmt.Errorf("the agent says: %.500s", reply.Error)
	case got.status == http.StatusNotFound:
		return agentapi.Reply{}, fmt.Errorf("the agent is too old to answer %s", op)
	case got.status != http.StatusOK:
		return agentapi.Reply{}, fmt.Errorf("the agent answers with status %d: %.200s", got.status, bytes.TrimSpace(got.body))
	case err != nil:
		return agentapi.Reply{}, fmt.Errorf("the agent's answer cannot be read: %.200s", err.Error())
	}
	if reply.Node != nil {
		shareTexts(reply.Node.Pods)
	}
	return reply, nil
}

// shareTexts keeps one copy of the texts that most of a node's pods have in common.
func shareTexts(pods []agentapi.PodStatus) {
	seen := map[string]string{}
	for i := range pods {
		pod := &pods[i]
		for _, text := range []*string{&pod.Namespace, &pod.Reason, (*string)(&pod.Mode), (*string)(&pod.State)} {
			seen[*text] = cmp.Or(seen[*text], *text)
			*text = seen[*text]
		}
	}
}

// askAndCompare asks each node's agent about all of its pods, and meanwhile reads those pods from the API.
//
// In a busy cluster the two always disagree about some pod. mismatched names the nodes where they do. Those
// are asked again, for the pods that have come, and then their pods are read again, for those that have gone.
// A pod that still differs was in the API both before and after its agent's answer.
func (s *session) askAndCompare(
	op agentapi.Op, mismatched func([]cluster.Answer) []string,
) ([]cluster.Answer, error) {
	answers := make([]cluster.Answer, len(s.snapshot.Nodes))
	// The pods are read last. With them in memory, collecting the port-forwards' garbage would cost far more.
	wait := s.startAsking(questionsFor(s.snapshot.Nodes, op), keepIn(answers))
	if err := cmp.Or(s.readPods(), wait()); err != nil {
		return nil, err
	}

	nodes := slices.Compact(slices.Sorted(slices.Values(mismatched(answers))))
	again, err := s.askAll(questionsFor(nodes, op))
	if err != nil {
		return nil, err
	}
	for i, answer := range answers {
		if at, found := slices.BinarySearch(nodes, answer.Node); found {
			answers[i] = again[at]
		}
	}
	return answers, s.dropDeparted(nodes)
}

// dropDeparted takes out of the snapshot the pods that have left these nodes since it was read.
// The nodes are sorted.
func (s *session) dropDeparted(nodes []string) error {
	current := make([][]*cluster.Pod, len(nodes))
	var group errgroup.Group
	group.SetLimit(atOnce)
	for i, node := range nodes {
		group.Go(func() (err error) {
			current[i], err = s.podsOn(node)
			return err
		})
	}
	if err := group.Wait(); err != nil {
		return err
	}
	s.snapshot.Pods = slices.DeleteFunc(s.snapshot.Pods, func(pod *cluster.Pod) bool {
		at, reread := slices.BinarySearch(nodes, pod.Spec.NodeName)
		return reread && !slices.ContainsFunc(current[at], func(other *cluster.Pod) bool { return other.UID == pod.UID })
	})
	return nil
}

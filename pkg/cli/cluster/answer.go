package cluster

import (
	"errors"
	"fmt"

	"istio-cni/pkg/agentapi"
)

// Answer is one node's agent's reply, or the reason why there is none.
type Answer struct {
	Node  string
	Reply agentapi.Reply
	Err   error
}

// validate refuses an answer that failed, lacks the part that was asked for, or is about another node.
func (a Answer) validate(hasPart bool) error {
	const otherNode = "the agent answers for another node, %.100q"
	switch {
	case a.Err != nil:
		return a.Err
	case !hasPart:
		return errors.New("the agent gave an empty answer")
	case a.Reply.Node != nil && a.Reply.Node.Name != a.Node:
		return fmt.Errorf(otherNode, a.Reply.Node.Name)
	case a.Reply.History != nil && a.Reply.History.Node != a.Node:
		return fmt.Errorf(otherNode, a.Reply.History.Node)
	}
	return nil
}

func (a Answer) status() (*agentapi.NodeStatus, error) {
	return a.Reply.Node, a.validate(a.Reply.Node != nil)
}

// predatesGuards reports whether the agent lists no guards, not even as off.
func (a Answer) predatesGuards() bool {
	node, err := a.status()
	return err == nil && len(node.Guards) == 0
}

func (a Answer) history() (*agentapi.History, error) {
	return a.Reply.History, a.validate(a.Reply.History != nil && !a.Reply.History.Since.IsZero())
}

// Files returns the node's files for a bundle.
func (a Answer) Files() (map[string]string, error) {
	return a.Reply.Files, a.validate(len(a.Reply.Files) > 0)
}

func (a Answer) explanation(pod *Pod) (*agentapi.Explanation, error) {
	reported := a.Reply.Pod
	switch err := a.validate(reported != nil && reported.State != ""); {
	case err != nil:
		return nil, err
	case reported.Namespace != pod.Namespace || reported.Name != pod.Name:
		return nil, fmt.Errorf("the agent answers for another pod, %.100q", reported.Namespace+"/"+reported.Name)
	case !pod.Is(reported.UID):
		return nil, errors.New("the agent answers for another pod of the same name")
	}
	return reported, nil
}

package cluster

import (
	"encoding/json"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"istio-cni/pkg/annotation"
)

// This file spells the kubectl commands that fixes end with. They are only printed, for the user to run.

// Owner is the controller of a pod. It is zero for a pod that has none.
type Owner struct{ Kind, Name string }

// ownerReference is an entry of an object's ownerReferences.
type ownerReference struct {
	Owner
	Controller bool
}

// controllerOf picks the one owner that makes the object.
func controllerOf(references []ownerReference) Owner {
	if at := slices.IndexFunc(references, func(r ownerReference) bool { return r.Controller }); at >= 0 {
		return references[at].Owner
	}
	return Owner{}
}

// An objectRef names a namespace, a workload or a pod.
type objectRef struct {
	Owner
	namespace string
}

// templatePaths leads to the pod template of each kind of workload in which that can be changed.
var templatePaths = map[string][]string{
	"Deployment":  {"spec", "template"},
	"StatefulSet": {"spec", "template"},
	"DaemonSet":   {"spec", "template"},
	"CronJob":     {"spec", "jobTemplate", "spec", "template"},
}

// targetOf returns the workload that a pod comes from, or else the pod. Kubernetes names a Deployment's ReplicaSets
// and a CronJob's Jobs after them, so neither of those has to be read.
func targetOf(pod *Pod) objectRef {
	owner := pod.Owner
	cut := strings.LastIndex(owner.Name, "-")
	switch suffix := owner.Name[cut+1:]; {
	case owner.Kind == "":
		owner = Owner{"Pod", pod.Name}
	case owner.Kind == "ReplicaSet" && cut > 0 && suffix == pod.Labels["pod-template-hash"]:
		owner = Owner{"Deployment", owner.Name[:cut]}
	case owner.Kind == "Job" && cut > 0 && isScheduledTime(suffix, pod.Created):
		owner = Owner{"CronJob", owner.Name[:cut]}
	}
	return objectRef{owner, pod.Namespace}
}

// isScheduledTime reports whether the end of a Job's name counts the minutes from 1970 to about a pod's creation.
func isScheduledTime(suffix string, created time.Time) bool {
	minutes, err := strconv.ParseInt(suffix, 10, 32)
	return err == nil && created.Sub(time.Unix(minutes*60, 0)).Abs() < 31*24*time.Hour
}

// kubectl spells a command about the target.
func (t objectRef) kubectl(verb string, args ...string) string {
	words := []string{strings.ToLower(t.Kind) + "/" + t.Name}
	if t.namespace != "" {
		words = append(words, "-n", t.namespace)
	}
	words = append(words, args...)
	for i, word := range words {
		words[i] = shellQuote(word)
	}
	return "kubectl " + verb + " " + strings.Join(words, " ")
}

var plainWord = regexp.MustCompile(`^[\w./=,-]+$`)

func shellQuote(word string) string {
	if plainWord.MatchString(word) {
		return word
	}
	return "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
}

// changes holds the new values of some labels or annotations. A nil one is removed.
type changes map[string]*string

// An edit changes the metadata of a namespace or a pod, or of a workload's pod template.
type edit struct {
	Labels      changes `json:"labels,omitempty"`
	Annotations changes `json:"annotations,omitempty"`
}

func setLabel(key, value string) edit  { return edit{Labels: changes{key: &value}} }
func removeLabel(key string) edit      { return edit{Labels: changes{key: nil}} }
func removeAnnotation(key string) edit { return edit{Annotations: changes{key: nil}} }

// command spells the edit for a target, or returns "" if kubectl cannot make it there.
func (e edit) command(t objectRef) string {
	path, isWorkload := templatePaths[t.Kind]
	switch {
	case !isWorkload && t.Kind != "Namespace" && t.Kind != "Pod":
		return ""
	case !isWorkload && len(e.Annotations) == 0:
		args := []string{"--overwrite"}
		for _, key := range slices.Sorted(maps.Keys(e.Labels)) {
			if value := e.Labels[key]; value != nil {
				args = append(args, key+"="+*value)
			} else {
				args = append(args, key+"-")
			}
		}
		return t.kubectl("label", args...)
	}
	// Maps of strings always marshal.
	metadata, _ := json.Marshal(e)
	patch := `{"metadata":` + string(metadata) + "}"
	for _, key := range slices.Backward(path) {
		patch = `{"` + key + `":` + patch + "}"
	}
	return t.kubectl("patch", "--type=merge", "-p", patch)
}

// restart spells a command that has the suspect's pod made again.
func (s *suspect) restart() string {
	pod := objectRef{Owner{"Pod", s.Name}, s.Namespace}
	switch s.target.Kind {
	case "Deployment", "StatefulSet", "DaemonSet":
		return s.target.kubectl("rollout restart")
	case "Pod":
		return pod.kubectl("get", "-o", "yaml") + " | kubectl replace --force -f -"
	}
	return pod.kubectl("delete")
}

// run ends advice with the commands that carry it out. A manifest is edited instead.
func (c *labelChecker) run(advice string, commands ...string) string {
	if c.inFile {
		return advice
	}
	return advice + " Run: " + strings.Join(commands, " && ")
}

// fix ends advice with the command that makes an edit.
func (c *labelChecker) fix(s *suspect, advice string, e edit) string {
	command := e.command(s.target)
	switch {
	case c.inFile:
		return advice
	case command == "":
		return c.run(advice+" Do so in the pod template of its "+s.target.Kind+", or of what makes that.",
			s.target.kubectl("get", "-o", "yaml"))
	case s.target.Kind == "Pod" && e.needsNewPod():
		return c.run(advice, command, s.restart())
	}
	return c.run(advice, command)
}

// describePod is the fix for a pod that is not as planned, when no check knows more than the pod's state does.
func describePod(key string) string {
	namespace, name, _ := strings.Cut(key, "/")
	return "Remove the cause that is named. The pod's Events say when it began. Run: " +
		objectRef{Owner{"Pod", name}, namespace}.kubectl("describe")
}

// needsNewPod reports whether the edit sets what is read only when a pod is made.
func (e edit) needsNewPod() bool {
	for key, value := range e.Annotations {
		if value != nil && !strings.HasPrefix(key, "ambient.") {
			return true
		}
	}
	return e.Labels[annotation.Inject] != nil
}

package cluster

import (
	"io"
	"maps"
	"slices"
	"strings"

	"github.com/spf13/pflag"

	"istio-cni/pkg/settings"
)

// ConfigMap is the name of the ConfigMap that holds the agent's variables, in Istio's chart and ours.
const ConfigMap = "istio-cni-config"

// Install is how the agent is set up in a cluster.
type Install struct {
	Namespace string
	// DaemonSet is nil if there is none.
	DaemonSet *DaemonSet
	// Variables are the container's, but for those that differ from pod to pod.
	Variables map[string]string
	// Settings are what our agent makes of them.
	Settings settings.Settings
	// Unread names the sources of variables that could not be read.
	Unread []string
	// Refused holds the reason for each value that our agent would refuse.
	Refused []string
	// Unused names the variables that are no setting of our agent.
	Unused []string
}

// Known reports whether Settings are sure to be what the DaemonSet gives its agents.
func (i *Install) Known() bool { return i.DaemonSet != nil && len(i.Unread) == 0 }

// NewInstall works out the settings. The DaemonSet and the data of its ConfigMap may be nil.
func NewInstall(namespace string, daemonSet *DaemonSet, config map[string]string) Install {
	i := Install{Namespace: namespace, DaemonSet: daemonSet, Variables: map[string]string{}}
	flags := pflag.NewFlagSet("", pflag.ContinueOnError)
	flags.SetOutput(io.Discard)
	i.Settings.Flags(flags)
	var container AgentContainer
	if daemonSet != nil {
		container = daemonSet.Container()
	}
	i.collect(container, config, flags)
	if !i.Known() {
		// Taking a labelled pod for a mesh pod can only make it unknown, never healthy.
		i.Settings.Mesh.Ambient = true
	}
	if err := flags.Parse(slices.Concat(container.Command, container.Args)); err != nil {
		i.Refused = append(i.Refused, "the container's arguments: "+err.Error())
	}
	for _, err := range settings.FromVariables(flags, i.lookup) {
		i.Refused = append(i.Refused, err.Error())
	}
	for _, name := range slices.Sorted(maps.Keys(i.Variables)) {
		if !settings.IsVariable(flags, name) {
			i.Unused = append(i.Unused, name)
		}
	}
	i.Settings.Node = "any"
	i.Settings.Mesh.OwnNamespace = namespace
	if err := i.Settings.Validate(); err != nil {
		i.Refused = append(i.Refused, err.Error())
	}
	return i
}

// collect gathers the variables in the kubelet's order, in which later ones win.
func (i *Install) collect(container AgentContainer, config map[string]string, flags *pflag.FlagSet) {
	readable := func(ref *Reference) bool {
		if ref.Name != ConfigMap || config == nil {
			i.Unread = append(i.Unread, "the ConfigMap "+ref.Name)
			return false
		}
		return true
	}
	for _, from := range container.EnvFrom {
		if from.SecretRef != nil {
			i.Unread = append(i.Unread, "the Secret "+from.SecretRef.Name)
		}
		if from.ConfigMapRef != nil && readable(from.ConfigMapRef) {
			for name, value := range config {
				i.Variables[from.Prefix+name] = value
			}
		}
	}
	for _, v := range container.Env {
		switch from := v.ValueFrom; {
		case from == nil:
			i.Variables[v.Name] = v.Value
		case !settings.IsVariable(flags, v.Name):
			// Whatever its value is, the settings are the same.
		case from.FieldRef != nil:
			delete(i.Variables, v.Name)
			// Only a label or an annotation can hold more than the pod's own names and addresses.
			if strings.Contains(from.FieldRef.FieldPath, "[") {
				i.Unread = append(i.Unread, "the pod's "+from.FieldRef.FieldPath)
			}
		case from.SecretKeyRef != nil:
			i.Unread = append(i.Unread, "the Secret "+from.SecretKeyRef.Name)
		case from.ConfigMapKeyRef != nil && readable(from.ConfigMapKeyRef):
			if value, isSet := config[from.ConfigMapKeyRef.Key]; isSet {
				i.Variables[v.Name] = value
			}
		}
	}
}

func (i *Install) lookup(name string) (string, bool) {
	value, isSet := i.Variables[name]
	return value, isSet
}

// TaintsNewNodes reports whether the chart installed the policy that adds the start-up taint, for the
// image that the DaemonSet has now.
func (i *Install) TaintsNewNodes() bool {
	if i.DaemonSet == nil {
		return false
	}
	image := i.DaemonSet.Annotations[settings.TaintImageAnnotation]
	return image != "" && image == i.DaemonSet.Container().Image
}

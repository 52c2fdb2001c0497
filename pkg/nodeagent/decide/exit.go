package decide

import (
	"fmt"

	"istio-cni/pkg/agentapi"
)

// DaemonSet is what the API server says of the agent's DaemonSet.
type DaemonSet struct {
	State DaemonSetState
	// Image is the one that its next pod would run.
	Image string
	// Generation changes with its pod template. Each pod has that of its own template in a label.
	Generation string
}

// DaemonSetState says whether the DaemonSet would put a pod on this node.
type DaemonSetState uint8

// The states.
const (
	Unreachable DaemonSetState = iota
	RunsHere
	Gone
	Deleting
	Deselected
	Evicted
	// Forbidden says that the agent has lost a permission that it had.
	Forbidden
	// Unreadable says that its role never let it read the DaemonSet, as with istioctl and sidecars only.
	Unreadable
	// TokenRefused follows the deletion of the service account, and also that of the agent's pod.
	TokenRefused
)

// IsRefusal reports an answer that counts only if it lasts. An API server that has just started refuses everybody for
// a moment, and an uninstall takes the role away a moment after it has deleted the DaemonSet.
func (s DaemonSetState) IsRefusal() bool {
	return s == Forbidden || s == Unreadable || s == TokenRefused
}

// OwnPod is what the agent's watch has seen of its own pod.
type OwnPod uint8

// What became of the pod.
const (
	NeverSeen OwnPod = iota
	// Terminating is a pod that is being deleted gracefully, so that its token is still bound to something.
	Terminating
	// NotTerminating is any other: one that nobody has deleted, one that was force-deleted, or one out of sight.
	NotTerminating
)

// ExitFacts are what the agent knows when it is told to stop.
type ExitFacts struct {
	// Now is the answer at this moment, and Earlier the last one that told anything.
	Now, Earlier DaemonSet
	OwnPod       OwnPod
	OwnImage     string
	// AlwaysUninstall is AMBIENT_DISABLE_SAFE_UPGRADE.
	AlwaysUninstall bool
	// Displaced says that another agent is already serving the node.
	Displaced bool
}

// Departure is how the agent leaves the node.
type Departure uint8

// The departures.
const (
	// Stay leaves everything in place, so that an upgrade opens no gap.
	Stay Departure = iota
	// HandBack leaves everything in the form that Istio knows.
	HandBack
	Uninstall
)

// Exit uninstalls only on evidence. In doubt the plugin stays, where it fails closed.
func Exit(f ExitFacts) (departure Departure, why string) {
	daemonSet := f.Now
	// A token also dies by a force-delete, and when its service account is made anew. Only an uninstall deletes the
	// pod gracefully as well. Without POD_NAME there is no pod to go by, but then the token must have worked once.
	accountIsGone := f.OwnPod == Terminating || f.OwnPod == NeverSeen && f.Earlier.State != Unreachable
	if daemonSet.State == Unreachable || daemonSet.State == TokenRefused && !accountIsGone {
		daemonSet = f.Earlier
	}
	whyNoSuccessor := map[DaemonSetState]string{
		Gone:         "the DaemonSet is gone",
		Deleting:     "the DaemonSet is being deleted",
		Deselected:   "the DaemonSet no longer selects this node",
		Evicted:      "the node has a taint that the DaemonSet does not tolerate",
		Forbidden:    "the agent has lost its permissions",
		TokenRefused: "the agent's service account is gone",
	}[daemonSet.State]

	next, own := agentapi.ImageRepository(daemonSet.Image), agentapi.ImageRepository(f.OwnImage)
	switch {
	case f.Displaced:
		return Stay, "another agent has taken over"
	case whyNoSuccessor != "":
		return Uninstall, whyNoSuccessor
	case next != "" && own != "" && next != own:
		return HandBack, fmt.Sprintf("the DaemonSet now runs %s, and this agent is from %s", next, own)
	case f.AlwaysUninstall:
		return Uninstall, "AMBIENT_DISABLE_SAFE_UPGRADE is true"
	case daemonSet.State != RunsHere:
		return Stay, "nothing shows that the DaemonSet has gone"
	}
	return Stay, "another agent will follow"
}

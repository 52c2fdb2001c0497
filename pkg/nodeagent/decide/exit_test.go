package decide

import "testing"

func TestExit(t *testing.T) {
	const ours = "hub:5000/mesh/install-cni"
	runs := func(image string) DaemonSet { return DaemonSet{State: RunsHere, Image: image} }
	is := func(state DaemonSetState) DaemonSet { return DaemonSet{State: state} }
	for name, c := range map[string]struct {
		facts ExitFacts
		want  Departure
	}{
		"a new tag":              {ExitFacts{Now: runs(ours + ":2"), OwnImage: ours + ":1"}, Stay},
		"a digest":               {ExitFacts{Now: runs(ours + ":2@sha256:ab"), OwnImage: ours}, Stay},
		"another repository":     {ExitFacts{Now: runs("hub:5000/istio/install-cni:1"), OwnImage: ours + ":1"}, HandBack},
		"another port":           {ExitFacts{Now: runs("hub:5001/cni"), OwnImage: "hub:5000/cni"}, HandBack},
		"our image unknown":      {ExitFacts{Now: runs("istio")}, Stay},
		"gone":                   {ExitFacts{Now: is(Gone)}, Uninstall},
		"evicted":                {ExitFacts{Now: is(Evicted)}, Uninstall},
		"permissions gone":       {ExitFacts{Now: is(Forbidden), Earlier: runs(ours)}, Uninstall},
		"nothing known":          {ExitFacts{}, Stay},
		"away, gone before":      {ExitFacts{Earlier: is(Gone)}, Uninstall},
		"account deleted":        {ExitFacts{Now: is(TokenRefused), Earlier: runs(ours), OwnPod: Terminating}, Uninstall},
		"account made anew":      {ExitFacts{Now: is(TokenRefused), Earlier: runs(ours), OwnPod: NotTerminating}, Stay},
		"never allowed to read":  {ExitFacts{Now: is(Unreadable), OwnPod: Terminating}, Stay},
		"deleted, never read":    {ExitFacts{Now: is(TokenRefused), OwnPod: Terminating}, Uninstall},
		"refused from the start": {ExitFacts{Now: is(TokenRefused)}, Stay},
		"always uninstalling":    {ExitFacts{Now: runs(ours), AlwaysUninstall: true}, Uninstall},
		"another has the node":   {ExitFacts{Now: is(Gone), Displaced: true}, Stay},
	} {
		if got, why := Exit(c.facts); got != c.want || why == "" {
			t.Errorf("%s: got %d because %q, want %d", name, got, why, c.want)
		}
	}
}

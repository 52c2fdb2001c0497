package nodeagent

import "testing"

// The kubelet reports this version while the runtime is down, as in a reboot, which is what the drop-in file is for.
func TestARuntimeThatIsDownKeepsItsLastVersion(t *testing.T) {
	r := makeRig(t, newCluster(t), t.TempDir())
	for _, step := range []struct{ reported, want string }{
		{"containerd://Unknown", ""},
		{"containerd://2.1.4", "containerd://2.1.4"},
		{"containerd://Unknown", "containerd://2.1.4"},
		{"containerd://1.7.0", "containerd://1.7.0"},
	} {
		r.cluster.Put("/api/v1/nodes/node", object{"status": object{
			"nodeInfo": object{"containerRuntimeVersion": step.reported},
		}})
		r.daemonSet.poll(t.Context())
		if host := r.daemonSet.installHost(); host.Runtime != step.want || (host.Err != nil) != (step.want == "") {
			t.Errorf("after %s the installer is told %+v", step.reported, host)
		}
	}
}

package install

import (
	"path/filepath"
	"testing"
)

// A link is one way to make a config sort first.
func TestAConfigWithTwoNamesKeepsOurEntry(t *testing.T) {
	for _, name := range []string{"00-first.conflist", "99-last.conflist"} {
		t.Run(name, func(t *testing.T) {
			h := newHost(t, files{"10-pods.conflist": list})
			h.link(h.set.ConfDir+"/"+name, "10-pods.conflist")
			before := h.files()
			h.install()
			h.wantChain("bridge istio-cni")
			h.must(h.HandBack())
			h.wantChain("bridge istio-cni")

			h.runs(modern, nil)
			h.install()
			h.wantChain("bridge istio-cni")
			h.must(h.HandBack())
			h.wantChain("bridge istio-cni")
			h.must(h.Uninstall())
			h.wantFiles(before)
		})
	}
}

func TestALinkToTheDropInDirectoryStays(t *testing.T) {
	for _, target := range []string{"../elsewhere", "beside"} {
		t.Run(filepath.Base(target), func(t *testing.T) {
			h := newHost(t, files{"10-pods.conflist": list, target + "/portmap.conf": `{"type": "portmap"}`})
			h.link(h.set.ConfDir+"/pods", target)
			h.runs(modern, nil)
			h.install()
			h.wantChain("bridge portmap istio-cni")
			h.must(h.Uninstall())
			h.wantChain("bridge portmap")
		})
	}
}

// A link to a path of the node's leads nowhere in the agent's container.
func TestTheEntryIsAppendedIfTheDropInDirectoryLeadsNowhere(t *testing.T) {
	h := newHost(t, files{"10-pods.conflist": list})
	h.link(h.set.ConfDir+"/pods", "/nowhere")
	h.runs(modern, nil)
	h.install()
	h.wantChain("bridge istio-cni")
}

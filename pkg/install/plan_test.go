package install

import (
	"maps"
	"strings"
	"testing"

	"istio-cni/pkg/settings"
)

type layout struct {
	before files
	option func(*settings.Install)
	// config is the file that gets our entry, and handedBack is all that HandBack leaves.
	config     string
	handedBack []string
}

var layouts = map[string]layout{
	"list": {files{"10-pods.conflist": list}, func(*settings.Install) {},
		"10-pods.conflist", []string{"10-pods.conflist"}},
	"single conf": {files{"10-pods.conf": single}, func(*settings.Install) {},
		shadow, []string{"10-pods.conflist"}},
	"single json": {files{"10-pods.json": single}, func(*settings.Install) {},
		shadow, []string{"10-pods.conflist", "10-pods.json"}},
	"pinned by the other spelling": {files{"10-pods.conf": single},
		func(s *settings.Install) { s.ConfName = "10-pods.conflist" }, shadow, []string{"10-pods.conflist"}},
	"copy under Istio's name": {files{"10-pods.conflist": list}, owned(istioCopyName),
		istioCopyName, []string{istioCopyName, "10-pods.conflist"}},
	"copy under another name": {files{"10-pods.conflist": list}, owned("01-mesh.conflist"),
		"01-mesh.conflist", []string{"10-pods.conflist"}},
	"drop-in": {files{"10-pods.conflist": list}, dropIn,
		"pods/" + dropInName, []string{"10-pods.conflist"}},
}

func TestEachLayoutIsInstalledAndUndone(t *testing.T) {
	for name, l := range layouts {
		t.Run(name, func(t *testing.T) {
			h := newHost(t, l.before, l.option)
			h.install()
			h.wantChain("bridge istio-cni")
			want := maps.Clone(l.before)
			want[l.config] = h.files()[l.config]
			h.wantFiles(want)
			if found := h.Inspect(); len(found) > 0 {
				t.Errorf("Inspect finds %v", found)
			}
			h.must(h.Uninstall())
			h.wantFiles(l.before)
		})
	}
}

func TestHandBackAndReturn(t *testing.T) {
	for name, l := range layouts {
		t.Run(name, func(t *testing.T) {
			h := newHost(t, l.before, l.option)
			h.install()
			installed := h.files()
			for range 2 {
				h.must(h.HandBack())
				h.wantChain("bridge istio-cni")
				h.wantNames(l.handedBack...)
			}
			// The other repository may hold our image too.
			h.install()
			h.wantFiles(installed)
		})
	}
}

// The agent can be killed after any edit, and the runtime can load the directory at any moment.
func TestEachMoveKeepsThePluginInTheChain(t *testing.T) {
	istioCopy := strings.Replace(list, "}\r\n]", "},"+testEntry+"]", 1)
	for name, move := range map[string]struct {
		before, restored files
		option           func(*settings.Install)
	}{
		"renamed by an earlier release": {
			files{"10-pods.conf.conflist": renamed}, files{"10-pods.conf": single}, func(*settings.Install) {}},
		"renamed json": {
			files{"10-pods.json.conflist": renamed}, files{"10-pods.json": single}, func(*settings.Install) {}},
		"renamed, and pinned by that name": {files{"10-pods.conf.conflist": renamed}, files{"10-pods.conf": single},
			func(s *settings.Install) { s.ConfName = "10-pods.conf.conflist" }},
		"renamed, to a copy": {
			files{"10-pods.conf.conflist": renamed}, files{"10-pods.conf": single}, owned(istioCopyName)},
		"inline to drop-in": {files{"10-pods.conflist": istioCopy},
			files{"10-pods.conflist": strings.Replace(list, "}\r\n]", "}]", 1)}, dropIn},
		"drop-in to inline": {files{"10-pods.conflist": list, "pods/" + dropInName: testEntry},
			files{"10-pods.conflist": list}, func(*settings.Install) {}},
		"Istio's copy to inline": {files{"10-pods.conflist": list, istioCopyName: istioCopy},
			files{"10-pods.conflist": list}, func(*settings.Install) {}},
		"Istio's copy to ours": {files{"10-pods.conflist": list, istioCopyName: istioCopy},
			files{"10-pods.conflist": list}, owned("01-mesh.conflist")},
	} {
		t.Run(name, func(t *testing.T) {
			h := newHost(t, move.before, move.option)
			for step := 0; ; step++ {
				d, err := h.readDirectory()
				h.must(err)
				plan := h.planEdits(*h.host, d)
				h.must(plan.err)
				edits := needed(plan.edits)
				if len(edits) == 0 {
					break
				}
				h.must(edits[0].apply())
				if !strings.HasPrefix(h.chain(), "bridge istio-cni") || step > 5 {
					t.Fatalf("after edit %d the chain is %q, of %q", step, h.chain(), h.files())
				}
			}
			h.wantChain("bridge istio-cni")
			h.must(h.Uninstall())
			h.wantFiles(move.restored)
		})
	}
}

func TestRenamedConfigYieldsToItsOwnersNewOne(t *testing.T) {
	newer := strings.Replace(single, "bridge", "ptp", 1)
	h := newHost(t, files{"10-pods.conf.conflist": renamed, "10-pods.conf": newer})
	h.install()
	h.wantChain("ptp istio-cni")
	h.wantFiles(files{shadow: h.files()[shadow], "10-pods.conf": newer})
}

func TestShadowFollowsItsOriginal(t *testing.T) {
	h := newHost(t, files{"10-pods.conf": single, "20-next.conflist": strings.Replace(list, "bridge", "next", 1)})
	h.install()
	h.put(files{"10-pods.conf": strings.Replace(single, "bridge", "ptp", 1)})
	h.install()
	h.wantChain("ptp istio-cni")

	h.put(files{"10-pods.conf": "{"})
	h.wantError(h.pass(), "10-pods.conf is not a usable")
	h.wantChain("ptp istio-cni")

	h.remove("10-pods.conf")
	h.install()
	h.wantChain("next istio-cni")

	h.put(files{"10-pods.conf": single})
	h.install()
	h.remove("10-pods.conf")
	h.remove("20-next.conflist")
	h.wantError(h.pass(), "waiting for the primary CNI")
	h.wantNames()
}

func TestAnotherInstallerMayBeLast(t *testing.T) {
	for name, l := range layouts {
		if name == "drop-in" {
			continue
		}
		t.Run(name, func(t *testing.T) {
			h := newHost(t, l.before, l.option)
			h.install()
			h.appendPlugin(l.config, ` {"type": "other"}`)
			before := h.files()
			h.install()
			h.wantFiles(before)
			h.wantChain("bridge istio-cni other")
		})
	}
}

func TestOwnedCopyLosesAPluginThatThePrimaryDrops(t *testing.T) {
	h := newHost(t, files{"10-pods.conflist": list}, owned(istioCopyName))
	h.appendPlugin("10-pods.conflist", `{"type":"portmap"}`)
	h.install()
	h.wantChain("bridge portmap istio-cni")
	h.put(files{"10-pods.conflist": list})
	h.install()
	h.wantChain("bridge istio-cni")
}

func TestConfigBuiltFromOurCopyIsNotOurs(t *testing.T) {
	h := newHost(t, files{"10-pods.conf": single})
	h.install()
	h.put(files{"05-cilium.conflist": h.files()[shadow]})
	h.appendPlugin("05-cilium.conflist", `{"type":"cilium-cni"}`)
	h.install()
	h.wantNames("05-cilium.conflist", "10-pods.conf")
	h.wantChain("bridge cilium-cni istio-cni")
}

func multusNaming(name string) files {
	return files{"00-multus.conf": `{"cniVersion":"1.0.0","name":"multus","type":"multus",` +
		`"clusterNetwork":"/host/etc/cni/net.d/` + name + `"}`}
}

func TestCopyThatMultusNamesStays(t *testing.T) {
	for named, before := range map[string]files{
		shadow:                  {"10-pods.conf": single},
		"10-pods.conf.conflist": {"10-pods.conf.conflist": renamed},
		istioCopyName:           {"10-pods.conf": single, istioCopyName: renamed},
	} {
		t.Run(named, func(t *testing.T) {
			h := newHost(t, before)
			wantDelegate := func(primary string) {
				t.Helper()
				if text := h.files()[named]; !strings.Contains(text, primary) || strings.Contains(text, "istio-cni") {
					t.Fatalf("Multus's delegate is %q, want %s alone", text, primary)
				}
			}
			h.put(multusNaming(named))
			h.install()
			h.wantChain("multus istio-cni")
			wantDelegate("bridge")

			h.put(files{"10-pods.conf": strings.Replace(single, "bridge", "ptp", 1)})
			h.install()
			wantDelegate("ptp")

			h.must(h.Uninstall())
			h.wantChain("multus")
			wantDelegate("ptp")
		})
	}
}

func TestMultusThatEmbedsOurEntryRunsItOnce(t *testing.T) {
	h := newHost(t, files{"10-pods.conflist": list})
	h.install()
	delegate := h.files()["10-pods.conflist"]
	multus := `{"cniVersion":"0.3.1","name":"multus","type":"multus","delegates":[` + delegate + `]}`
	h.put(files{"00-multus.conf": multus})
	h.install()
	h.wantFiles(files{"00-multus.conf": multus, "10-pods.conflist": delegate})
	if found := h.Inspect(); len(found) > 0 {
		t.Errorf("Inspect finds %v", found)
	}

	// The embedded entry would now let ambient pods through while the agent is away.
	h.entry.Ambient = true
	h.install()
	h.wantChain("multus istio-cni")
}

func TestUnusableConfigIsNamedAndLeftAlone(t *testing.T) {
	for cause, text := range map[string]string{
		"byte-order mark":  "\xef\xbb\xbf" + list,
		"unexpected end":   list[:20],
		"line 2 is not":    strings.Replace(list, `"bridge"}`, `"bridge",}`, 1),
		"line 1 is not":    "",
		"at most":          list + strings.Repeat(" ", 1<<20),
		"lists no plugins": `{"cniVersion":"1.0.0","name":"pods"}`,
		"besides":          `{"cniVersion":"1.0.0","name":"pods","plugins":[` + testEntry + `]}`,
	} {
		h := newHost(t, files{"10-pods.conflist": text})
		h.wantError(h.pass(), cause)
		h.wantFiles(files{"10-pods.conflist": text})
	}
	h := newHost(t, files{"10-pods.conf": `{"cniVersion":"1.0.0","type":"bridge"}`})
	h.wantError(h.pass(), "has no name")
}

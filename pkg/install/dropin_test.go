package install

import (
	"errors"
	"strings"
	"testing"

	"istio-cni/pkg/settings"
)

const dropInFile = "pods/" + dropInName

var modern = Host{Runtime: "containerd://2.1.4-k3s1", ReadsDaemonSet: true}

func TestTheDropInFileIsUsedOnlyWhereItIsSafe(t *testing.T) {
	const multus = `{"cniVersion": "1.0.0", "name": "multus", "plugins": [{"type": "multus-shim"}]}`
	inlineOnly := strings.Replace(list, `"name"`, `"loadOnlyInlinedPlugins": true, "name"`, 1)
	plain := files{"10-pods.conflist": list}
	for name, c := range map[string]struct {
		configs files
		host    Host
		choice  settings.Choice
		needs   string
	}{
		"containerd 2.1":   {plain, modern, settings.Auto, ""},
		"containerd 2.0":   {plain, Host{"containerd://2.0.5", true, nil}, settings.Auto, "containerd 2.1"},
		"CRI-O":            {plain, Host{"cri-o://1.34.0", true, nil}, settings.Auto, "containerd 2.1"},
		"CRI-O, forced":    {plain, Host{"cri-o://1.34.0", false, nil}, settings.On, ""},
		"no version":       {plain, Host{"", true, nil}, settings.Auto, "containerd 2.1"},
		"no DaemonSet":     {plain, Host{modern.Runtime, false, nil}, settings.Auto, "DaemonSet"},
		"switched off":     {plain, modern, settings.Off, "CNI_DROP_IN=false"},
		"a single config":  {files{"10-pods.conf": single}, modern, settings.Auto, ".conflist"},
		"inline only":      {files{"10-pods.conflist": inlineOnly}, modern, settings.Auto, ".conflist"},
		"its name is used": {files{"10-pods.conflist": list, "pods": "text"}, modern, settings.Auto, ".conflist"},
		"Multus":           {files{"00-multus.conflist": multus, "10-pods.conflist": list}, modern, settings.Auto, "Multus"},
	} {
		t.Run(name, func(t *testing.T) {
			h := newHost(t, c.configs, func(s *settings.Install) { s.DropIn = c.choice })
			h.runs(c.host, nil)
			result := h.sync(*h.host)
			h.must(result.err())
			h.publish(result)
			guard := h.DropIn()
			_, hasFile := h.files()[dropInFile]
			if guard.On != hasFile || guard.On != (c.needs == "") || !strings.Contains(guard.Detail, c.needs) {
				t.Errorf("the guard is %+v, and the directory holds %q", guard, h.files())
			}
			h.must(h.Uninstall())
			h.wantFiles(c.configs)
		})
	}
}

func TestThePluginStaysInTheChainWhileItsEntryMoves(t *testing.T) {
	h := newHost(t, files{"10-pods.conflist": list})
	for _, step := range []struct {
		host     Host
		err      error
		byDropIn bool
	}{
		{Host{}, errors.New("away"), false},
		{modern, nil, true},
		{Host{}, errors.New("away"), true},
		{Host{"containerd://1.7.0", true, nil}, nil, false},
	} {
		h.runs(step.host, step.err)
		d, err := h.readDirectory()
		h.must(err)
		var inline, byDropIn bool
		for _, e := range h.planEdits(*h.host, d).edits {
			h.must(e.apply())
			now := h.files()
			inline, byDropIn = strings.Contains(now["10-pods.conflist"], "istio-cni"), now[dropInFile] != ""
			if !inline && !byDropIn {
				t.Fatalf("with %+v the plugin is out of the chain: %q", step, now)
			}
		}
		if byDropIn != step.byDropIn || inline == byDropIn {
			t.Fatalf("with %+v the directory holds %q", step, h.files())
		}
	}
}

func TestAHandBackLeavesNoDropInFileEvenWithoutAPrimaryConfig(t *testing.T) {
	h := newHost(t, files{"10-pods.conflist": list})
	h.runs(modern, nil)
	h.must(h.sync(*h.host).err())
	h.remove("10-pods.conflist")
	if err := h.HandBack(); err == nil {
		t.Error("the missing config is not reported")
	}
	h.wantFiles(files{})
}

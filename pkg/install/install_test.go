package install

import (
	"context"
	"fmt"
	"os"
	"strings"
	"sync"
	"syscall"
	"testing"
	"testing/iotest"
	"time"

	"istio-cni/pkg/settings"
)

func TestChainIsNotJoinedWithoutAKubeconfig(t *testing.T) {
	// A file where the run directory should be stops root too.
	h := newHost(t, files{"10-pods.conflist": list, "../run": ""})
	h.wantError(h.pass(), h.entry.RunDir)
	h.wantChain("bridge")
	h.remove("../run")
	h.install()

	// Once we serve the node, staying out would let pods start uncaptured.
	h.remove("../sa/token")
	h.put(files{"10-pods.conflist": list})
	h.wantError(h.pass(), "kubeconfig")
	h.wantChain("bridge istio-cni")
}

func TestUninstallMark(t *testing.T) {
	h := newHost(t, files{"10-pods.conf.conflist": renamed, "../run/istio-cni-kubeconfig": "token"})
	for range 2 {
		h.must(h.Uninstall())
		h.wantFiles(files{"10-pods.conf": single})
	}
	if !exists(h.markPath()) || exists(h.kubeconfigPath()) {
		t.Fatal("an uninstall must leave the mark, and no kubeconfig")
	}
	h.remove("10-pods.conf")
	h.wantError(h.pass(), "waiting for the primary CNI")
	if exists(h.markPath()) {
		t.Fatal("the mark outlives the first pass")
	}
}

func TestStandaloneConfig(t *testing.T) {
	h := newHost(t, files{"macvlan.conf": single}, func(s *settings.Install) {
		s.Chained, s.ConfName = false, "macvlan.conf"
	})
	h.wantError(h.pass(), "another plugin's config")
	h.set.ConfName = "istio-cni.conf"
	h.install()
	h.must(h.HandBack())
	h.wantNames("istio-cni.conf", "macvlan.conf")
	h.must(h.Uninstall())
	h.wantFiles(files{"macvlan.conf": single})
}

func TestCiliumsRenamedFileCountsOnlyInAConflict(t *testing.T) {
	h := newHost(t, files{"05-cilium.conflist": list, "10-old.conflist.cilium_bak": list})
	h.install()
	if found := h.Inspect(); len(found) > 0 {
		t.Fatalf("Inspect finds %v", found)
	}
	h.conflict = conflict{lastWrite: time.Now().Add(time.Hour), rounds: conflictRounds - 1}
	h.put(files{"05-cilium.conflist": list})
	h.wantError(h.pass(), "keeps undoing")
	if found := fmt.Sprint(h.Inspect()); !strings.Contains(found, "cilium-exclusive") {
		t.Fatalf("Inspect finds %v", found)
	}
}

func TestConflictSlowsDownAndEnds(t *testing.T) {
	var f conflict
	now, writes := time.Now(), 0
	for range 1000 {
		now = now.Add(10 * time.Millisecond)
		if f.allows(true, now) {
			f.wrote(now)
			writes++
		}
	}
	if !f.active() || writes < conflictRounds || writes > conflictRounds+5 {
		t.Fatalf("in 10 s there were %d writes, and the state is %+v", writes, f)
	}
	f.wrote(now)
	f.allows(false, now.Add(conflictWindow))
	if f.active() {
		t.Fatal("the conflict goes on after an edit has lasted")
	}
}

func TestConfigsHoldNoSecret(t *testing.T) {
	calico := strings.Replace(list, `"bridge"`, `"calico", "policy": {"k8s_auth_token" : "secret-\"token"}`, 1)
	h := newHost(t, files{"10-pods.conflist": calico, "kubeconfig.conf": "token: secret-token"}, dropIn)
	h.install()
	configs := h.Configs()
	if len(configs) != 3 || strings.Contains(fmt.Sprint(configs), "secret") ||
		!strings.Contains(configs["10-pods.conflist"], "calico") ||
		!strings.Contains(configs["pods/"+dropInName], "istio-cni") {
		t.Fatalf("the configs are %q", configs)
	}
}

// Each change here is one that only a watch can bring to light before the idle pass.
func TestWaitHearsOfChanges(t *testing.T) {
	h := newHost(t, files{"../elsewhere/pods": list, "README": ""})
	h.must(os.Symlink("../elsewhere/pods", h.set.ConfDir+"/10-pods.conflist"))
	ctx, stop := context.WithCancel(t.Context())
	var running sync.WaitGroup
	running.Go(func() {
		defer h.Close()
		for ctx.Err() == nil {
			h.Sync(*h.host)
			h.Wait(ctx)
		}
	})
	defer running.Wait()
	defer stop()

	token := "secret-token"
	for _, change := range []func(){
		func() {},
		func() { h.put(files{"../elsewhere/pods": list}) },
		func() { h.must(os.Remove(h.kubeconfigPath())) },
		func() { h.must(os.Remove(h.kubeconfigPath())) },
		func() { h.must(os.Remove(h.binaryPath())) },
		func() {
			token = "new-token"
			h.put(files{"../sa/token": token})
		},
	} {
		change()
		deadline := time.Now().Add(idleInterval / 2)
		for {
			time.Sleep(50 * time.Millisecond)
			kubeconfig, _ := os.ReadFile(h.kubeconfigPath())
			if h.chain() == "bridge istio-cni" && exists(h.binaryPath()) && strings.Contains(string(kubeconfig), token) {
				break
			}
			if time.Now().After(deadline) {
				t.Fatalf("the chain is %q, and the kubeconfig %q", h.chain(), kubeconfig)
			}
		}
	}
}

func TestAFailedWriteDoesNotWakeTheWatcher(t *testing.T) {
	h := newHost(t, files{"10-pods.conflist": list})
	w, err := newWatcher()
	h.must(err)
	defer w.close()
	w.add([]string{h.set.ConfDir})
	err = replaceFile(h.set.ConfDir+"/10-pods.conflist", iotest.ErrReader(syscall.ENOSPC), 0o644, nil)
	h.wantError(err, "no space")

	const limit = 100 * time.Millisecond
	began := time.Now()
	w.wait(t.Context(), limit)
	if time.Since(began) < limit {
		t.Fatal("our own temporary file counts as a change")
	}
}

// An entry that names a missing plugin would keep every pod from starting, and Istio's agent too.
func TestAHandBackAddsNoEntryWhereThereIsNoPlugin(t *testing.T) {
	for name, l := range layouts {
		t.Run(name, func(t *testing.T) {
			h := newHost(t, l.before, l.option)
			h.must(h.HandBack())
			h.wantFiles(l.before)
		})
	}
}

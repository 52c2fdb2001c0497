package plugin

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/containernetworking/cni/pkg/skel"
	"github.com/containernetworking/cni/pkg/types"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/netns"
	"istio-cni/pkg/rules"
	"istio-cni/pkg/sandbox/record"
)

const (
	podArgs    = "IgnoreUnknown=1;K8S_POD_NAMESPACE=shop;K8S_POD_NAME=cart;K8S_POD_UID=uid"
	plainPod   = `{"metadata": {"namespace": "shop", "name": "cart", "uid": "uid"}}`
	sidecarPod = `{"metadata": {"namespace": "shop", "name": "cart", "uid": "uid",
		"annotations": {"sidecar.istio.io/status": "{}"}}, "spec": {"containers": [{"name": "istio-proxy"}]}}`
	ambientNamespace = `{"metadata": {"labels": {"istio.io/dataplane-mode": "ambient"}}}`
)

var errNoAgent = errors.New("no agent")

func codeOf(err error) uint {
	var failure *types.Error
	if errors.As(err, &failure) {
		return failure.Code
	}
	return 0
}

// aloneCall returns a call that has no agent, and this API server.
func aloneCall(t *testing.T, server http.HandlerFunc) (*call, *netns.NS) {
	api := httptest.NewServer(server)
	t.Cleanup(api.Close)
	dir := t.TempDir()
	kubeconfig := "current-context: c\r\ncontexts: [{name: c, context: {cluster: c, user: u}}]\r\n" +
		"clusters: [{name: c, cluster: {server: '" + api.URL + "/'}}]\r\n" +
		"users: [{name: u, user: {tokenFile: token}}]\r\n"
	config := fmt.Sprintf(`{"cni_agent_run_dir": %q, "ambient_enabled": true, "log_level": "none"}`, dir)
	c, parseErr := parse(&skel.CmdArgs{Args: podArgs, StdinData: []byte(config)})
	ns, nsErr := netns.Current()
	t.Cleanup(ns.Close)
	err := errors.Join(parseErr, nsErr,
		os.WriteFile(filepath.Join(dir, agentapi.KubeconfigFile), []byte(kubeconfig), 0o600),
		os.WriteFile(filepath.Join(dir, "token"), []byte("secret\n"), 0o600))
	if err != nil {
		t.Fatal(err)
	}
	return c, ns
}

func serving(pod, namespace string) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		switch {
		case r.Header.Get("Authorization") != "Bearer secret":
			w.WriteHeader(http.StatusUnauthorized)
		case pod == "":
			w.WriteHeader(http.StatusNotFound)
		case strings.HasSuffix(r.URL.Path, "/pods/cart"):
			_, _ = w.Write([]byte(pod))
		default:
			_, _ = w.Write([]byte(namespace))
		}
	}
}

func forbidding(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusForbidden) }

func TestAloneThePluginNeverGuessesThatAPodIsOutside(t *testing.T) {
	badSidecar := strings.Replace(sidecarPod, `"{}"`, `"{}", "sidecar.istio.io/interceptionMode": "BPF"`, 1)
	laterPod := strings.ReplaceAll(plainPod, `"uid"}`, `"new"}`)
	for name, c := range map[string]struct {
		server http.HandlerFunc
		code   uint
		words  string
	}{
		"outside":          {serving(plainPod, "{}"), 0, "<nil>"},
		"ambient":          {serving(plainPod, ambientNamespace), types.ErrTryAgainLater, "needs the agent"},
		"no such pod":      {serving("", ""), types.ErrTryAgainLater, "has no pod"},
		"a later pod":      {serving(laterPod, "{}"), types.ErrTryAgainLater, "has no pod"},
		"no permission":    {forbidding, types.ErrTryAgainLater, "cannot tell"},
		"a bad annotation": {serving(badSidecar, "{}"), types.ErrInvalidNetworkConfig, "BPF"},
	} {
		call, ns := aloneCall(t, c.server)
		err := call.addAlone(ns, errNoAgent)
		if codeOf(err) != c.code || !strings.Contains(fmt.Sprint(err), c.words) {
			t.Errorf("%s: got code %d and %v", name, codeOf(err), err)
		}
		if isRecorded := call.recordOf("uid", ns) != nil; isRecorded != (err == nil) {
			t.Errorf("%s: recorded: %t", name, isRecorded)
		}
	}
}

func TestABusyServerIsGivenTheTimeThatItAsksFor(t *testing.T) {
	var free atomic.Pointer[time.Time]
	call, ns := aloneCall(t, func(w http.ResponseWriter, r *http.Request) {
		if free.CompareAndSwap(nil, new(time.Now().Add(time.Second))) {
			w.Header().Set("Retry-After", "1")
			w.WriteHeader(http.StatusTooManyRequests)
			return
		}
		if time.Now().Before(*free.Load()) {
			t.Error("the plugin came back too soon")
		}
		serving(plainPod, "{}")(w, r)
	})
	if err := call.addAlone(ns, errNoAgent); err != nil {
		t.Error(err)
	}
}

func TestCheckExpectsWhatTheSandboxWasAddedWith(t *testing.T) {
	call, ns := aloneCall(t, serving(sidecarPod, "{}"))
	expect := func(recorded *record.Record, wantUID uint32) {
		t.Helper()
		if recorded != nil {
			if err := record.In(call.RunDir).Save("uid", *recorded); err != nil {
				t.Fatal(err)
			}
		}
		capture, err := call.expectedCapture(ns, errNoAgent)
		var got uint32
		if capture.Sidecar != nil {
			got = capture.Sidecar.UID
		}
		if err != nil || got != wantUID {
			t.Errorf("with the record %+v it expects the proxy %d (%v), want %d", recorded, got, err, wantUID)
		}
	}
	expect(nil, 1337)
	expect(&record.Record{NS: ns.ID, Sidecar: &rules.Sidecar{UID: 7}}, 7)
	expect(&record.Record{Sidecar: &rules.Sidecar{UID: 7}}, 1337)
	expect(&record.Record{NS: ns.ID}, 0)
}

func TestCheckPassesWhenItCannotTell(t *testing.T) {
	call, ns := aloneCall(t, forbidding)
	if err := call.checkAlone(ns, errNoAgent); err != nil {
		t.Error(err)
	}
}

func TestNoFailureTellsTheRuntimeToSkipDel(t *testing.T) {
	err := failureOf(agentapi.Reply{Code: types.ErrUnknownContainer, Error: "no pod"})
	if codeOf(err) != types.ErrTryAgainLater {
		t.Errorf("got code %d", codeOf(err))
	}
}

func TestParse(t *testing.T) {
	const config = `{"cniVersion": "0.4.0", "kubernetes": {"exclude_namespaces": ["shop"]}, "prevResult": {
		"cniVersion": "1.0.0",
		"ips": [{"address": "10.0.0.2/24"}, {"address": "fe80::1/64"}, {"address": "10.0.0.2/32"}]}}`
	c, err := parse(&skel.CmdArgs{Args: ";;K8S_POD_NAME=; " + podArgs + " ;K8S_POD_UID=", StdinData: []byte(config)})
	if err != nil {
		t.Fatal(err)
	}
	if got := fmt.Sprint(c.podName(), c.sandbox.IPs, c.sandbox.UID, c.ignored()); got != "shop/cart[10.0.0.2]uidtrue" {
		t.Errorf("got %s", got)
	}
	var result struct {
		CNIVersion string
		IPs        []struct{ Version string }
	}
	err = json.Unmarshal(c.result, &result)
	if err != nil || result.CNIVersion != "0.4.0" || result.IPs[0].Version != "4" {
		t.Errorf("the result is not in the config's version: %s", c.result)
	}
}

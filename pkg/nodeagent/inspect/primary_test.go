package inspect

import (
	"fmt"
	"net/netip"
	"os"
	"strings"
	"testing"

	"istio-cni/pkg/rules"
)

// underCilium is a healthy node with these settings of Cilium's, as key=value, of which later ones win.
func underCilium(pairs string) evidence {
	found := healthy()
	found.settings.Mesh.Probe = rules.DefaultProbeSource()
	found.cilium = ciliumConfig{"bpf-lb-sock-hostns-only": "true"}
	for pair := range strings.FieldsSeq(pairs) {
		key, value, _ := strings.Cut(pair, "=")
		found.cilium[key] = value
	}
	return found
}

const (
	bpfHostRouting = "enable-bpf-masquerade=true kube-proxy-replacement=true "
	noConntrack    = "install-no-conntrack-iptables-rules=true "
)

func TestCiliumIsFaultedOnlyWhereProbesFail(t *testing.T) {
	for pairs, want := range map[string]string{
		"enable-bpf-masquerade=true":                        "",
		"kube-proxy-replacement=true":                       "",
		bpfHostRouting:                                      "cilium-masquerade",
		bpfHostRouting + "kube-proxy-replacement=strict":    "cilium-masquerade",
		bpfHostRouting + "enable-host-legacy-routing=false": "cilium-masquerade",
		bpfHostRouting + "enable-host-legacy-routing=True":  "",
		bpfHostRouting + "kube-proxy-replacement=false":     "",
		bpfHostRouting + "enable-ipsec=true":                "",
		noConntrack:                                         "cilium-no-conntrack",
	} {
		found := underCilium(pairs)
		var checks []string
		for _, finding := range runChecks(found) {
			checks = append(checks, finding.Check)
		}
		if got := strings.Join(checks, " "); got != want {
			t.Errorf("%s: the findings are %q, want %q", pairs, got, want)
		}
		found.settings.Mesh.Ambient = false
		if findings := runChecks(found); len(findings) > 0 {
			t.Errorf("%s: with sidecars alone the findings are %v", pairs, findings)
		}
	}

	found := underCilium(bpfHostRouting)
	found.settings.Mesh.Probe.IPv4 = netip.MustParseAddr("10.0.0.5")
	if findings := runChecks(found); len(findings) > 0 {
		t.Errorf("with probes from the node's address the findings are %v", findings)
	}
}

func TestAFailedProbeIsPutDownToItsCause(t *testing.T) {
	captured := fmt.Errorf("it was captured, since %w", errUntranslated)
	for _, c := range []struct {
		cilium string
		err    error
		fix    string
	}{
		{"", os.ErrDeadlineExceeded, "network policies"},
		{"", captured, "connection tracking"},
		{noConntrack, captured, "installNoConntrackIptablesRules=false"},
		{bpfHostRouting, os.ErrDeadlineExceeded, "bpf.hostLegacyRouting=true"},
	} {
		found := underCilium(c.cilium)
		found.probes = []*probe{{err: c.err}}
		findings := runChecks(found)
		if last := findings[len(findings)-1]; last.Check != "probe" || !strings.Contains(last.Fix, c.fix) {
			t.Errorf("%q, %v: the finding is %+v, want %q", c.cilium, c.err, last, c.fix)
		}
	}
}

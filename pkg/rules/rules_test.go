package rules

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"testing"
)

func prefixes(texts ...string) (list []netip.Prefix) {
	for _, text := range texts {
		list = append(list, netip.MustParsePrefix(text))
	}
	return list
}

// test/integration compares traces with real packets. These are the reasons that they give.
func TestATraceNamesItsReason(t *testing.T) {
	captures := sampleCaptures(t)
	captures["exclusions"] = Capture{Ambient: &Ambient{
		ExcludeInboundPorts: []PortRange{{90, 99}}, ExcludeOutboundRanges: prefixes("192.0.2.0/24"),
		ExcludeInterfaces: []Interface{{"net+"}},
	}}
	to := netip.MustParseAddrPort
	const own, other = "10.2.0.9", "192.0.2.7"
	for _, c := range []struct {
		capture string
		conn    Connection
		port    uint16
		why     string
	}{
		{"none", Connection{To: to(other + ":80")}, 0, "not in the mesh"},
		{"ambient", Connection{To: to(other + ":80")}, 15001, whyAmbient},
		{"ambient", Connection{To: to(other + ":80"), Mark: ztunnelMark}, 0, whyProxy},
		{"ambient", Connection{To: to(other + ":53"), UDP: true}, 15053, "dns-capture"},
		{"ambient", Connection{To: to(other + ":80"), UDP: true}, 0, whyOnlyTCP},
		{"ambient", Connection{To: to(own + ":80")}, 0, whyOwnPod},
		{"ambient", Connection{To: to(own + ":80"), Inbound: true, From: DefaultProbeSource().IPv4}, 0, whyProbe},
		{"ambient with guests", Connection{To: to(own + ":80"), Inbound: true}, 0, "bypass-inbound"},
		{"ambient with guests", Connection{To: to(other + ":80"), Inbound: true, Interface: "virbr0"}, 15001, "reroute"},
		{"ambient with guests", Connection{To: to("[fd00::1]:80")}, 0, "AMBIENT_IPV6"},
		{"exclusions", Connection{To: to(own + ":99"), Inbound: true}, 0, "excludeInboundPorts"},
		{"exclusions", Connection{To: to(own + ":100"), Inbound: true}, 15006, whyAmbient},
		{"exclusions", Connection{To: to(other + ":80")}, 0, "excludeOutboundIPRanges"},
		{"exclusions", Connection{To: to("10.9.9.9:80"), Interface: "net7"}, 0, "excludeInterfaces"},
		{"sidecar", Connection{To: to("[fd00::1]:80")}, 0, "ISTIO_DUAL_STACK"},
		{"sidecar", Connection{To: to(own + ":80"), UID: 1337}, 15006, "its own pod"},
		{"sidecar", Connection{To: to(own + ":15021"), Inbound: true}, 0, "health and metrics"},
		{"sidecar with lists", Connection{To: to("10.1.2.3:1")}, 0, "excludeOutboundIPRanges"},
		{"sidecar with lists", Connection{To: to(other + ":15")}, 15001, "includeOutboundPorts"},
		{"sidecar with lists", Connection{To: to(other + ":16")}, 0, "includeOutboundIPRanges"},
		{"tproxy", Connection{To: to(own + ":80"), Inbound: true}, 15006, "includeInboundPorts"},
	} {
		got := captures[c.capture].Trace([]netip.Addr{netip.MustParseAddr(own)}, c.conn)
		if got.Port != c.port || !strings.Contains(got.Why, c.why) {
			t.Errorf("%s, %+v: got %+v, want port %d because of %q", c.capture, c.conn, got, c.port, c.why)
		}
	}
}

func TestExemptionsNameWhatIsNotCaptured(t *testing.T) {
	captures := sampleCaptures(t)
	captures["exclusions"] = Capture{Ambient: &Ambient{
		IPv6: true, ExcludeOutboundPorts: []PortRange{{1, 1}, {2, 3}, {4, 4}, {5, 5}, {6, 6}, {7, 7}},
	}}
	ipv4 := []netip.Addr{netip.MustParseAddr("10.2.0.9")}
	both := append([]netip.Addr{netip.MustParseAddr("fd00::9")}, ipv4...)
	for _, c := range []struct {
		capture string
		addrs   []netip.Addr
		want    []string
	}{
		{"ambient", both, nil},
		{"sidecar", ipv4, nil},
		{"sidecar", both, []string{"all IPv6 traffic"}},
		{"ambient with guests", both, []string{"all inbound traffic", "all IPv6 traffic"}},
		{"exclusions", both, []string{"outbound ports 1, 2-3, 4, 5 and 2 more (traffic.sidecar.istio.io/exclude"}},
		{"sidecar with lists", ipv4, []string{
			"inbound ports other than 80, 8000-8100", "outbound ranges 10.1.0.0/16", "outbound ranges other than 10.0.0.0/8",
			"interfaces net1, net2",
		}},
	} {
		got := captures[c.capture].Exemptions(c.addrs)
		if !slices.EqualFunc(got, c.want, strings.HasPrefix) {
			t.Errorf("%s: got %q, want %q", c.capture, got, c.want)
		}
	}
}

func TestListsKeepTheirMeaningWhenMergedOrComplemented(t *testing.T) {
	dice := rand.New(rand.NewPCG(1, 2))
	addrAt := func(i int) netip.Addr { return netip.AddrFrom4([4]byte{byte(i), 0, 0, 0}) }
	// Both ends of the range of ports are among these.
	portAt := func(i int) uint16 { return uint16(i * 257) }
	for range 300 {
		var ports []PortRange
		var ranges []netip.Prefix
		for range 1 + dice.IntN(12) {
			first := dice.IntN(256)
			ports = append(ports, PortRange{portAt(first), portAt(min(255, first+dice.IntN(20)))})
			ranges = append(ranges, netip.PrefixFrom(addrAt(first), 3+dice.IntN(6)))
		}
		tidyPorts, tidyRanges := merged(ports), disjoint(ranges)
		allPorts := slices.Concat(tidyPorts, otherPorts(tidyPorts))
		allRanges := slices.Concat(tidyRanges, otherRanges(IPv4.Everything(), tidyRanges))
		for i := range 256 {
			hasPort := func(r PortRange) bool { return r.contains(portAt(i)) }
			hasAddr := func(p netip.Prefix) bool { return p.Contains(addrAt(i)) }
			if slices.ContainsFunc(ports, hasPort) != slices.ContainsFunc(tidyPorts, hasPort) || count(allPorts, hasPort) != 1 {
				t.Fatalf("port %d: %v became %v, and with the others %v", portAt(i), ports, tidyPorts, allPorts)
			}
			if slices.ContainsFunc(ranges, hasAddr) != slices.ContainsFunc(tidyRanges, hasAddr) ||
				count(allRanges, hasAddr) != 1 {
				t.Fatalf("%s: %v became %v, and with the others %v", addrAt(i), ranges, tidyRanges, allRanges)
			}
		}
	}
}

func count[T any](list []T, holds func(T) bool) (n int) {
	for _, item := range list {
		if holds(item) {
			n++
		}
	}
	return n
}

func TestEachFamilyKeepsItsOrderOnNftables(t *testing.T) {
	for name, c := range sampleCaptures(t) {
		set := Build(c, DualStack, Current)
		for _, slot := range Slots {
			all := interleave(set.In(slot, IPv4), set.In(slot, IPv6), Current)
			for _, f := range DualStack.Families() {
				seen := slices.DeleteFunc(slices.Clone(all), func(r NftRule) bool { return r.Family != f && !r.BothFamilies })
				same := func(a NftRule, b Rule) bool { return a.words() == b.words() }
				if !slices.EqualFunc(seen, set.In(slot, f), same) {
					t.Errorf("%s: the %s rules in %v are not those of the model", name, f, slot)
				}
			}
		}
	}
}

func TestADigestCoversWhatTheKernelIsGiven(t *testing.T) {
	rule := Rule{Why: "a reason"}
	first := DigestOf(comment(rule, Current, "accept"))
	if first == "" || first == DigestOf(comment(rule, Current, "drop")) {
		t.Errorf("two renderings of a rule have the digest %q", first)
	}
	if reworded := DigestOf(comment(Rule{Why: "another"}, Current, "accept")); reworded != first {
		t.Errorf("a new reason changes the digest from %q to %q", first, reworded)
	}
}

func TestListsThatMultiplyPastTheLimitAreRefusedOnIptables(t *testing.T) {
	s := &Sidecar{}
	for i := range 300 {
		s.VirtualInterfaces = append(s.VirtualInterfaces, Interface{fmt.Sprint("br", i)})
		s.OutboundRanges = append(s.OutboundRanges, prefixes(fmt.Sprintf("10.%d.%d.0/24", i/256, i%256))...)
	}
	_, _, err := Capture{Sidecar: s}.Iptables(nil)
	if err == nil || !strings.Contains(err.Error(), "reroute-virtual-interfaces needs more than 65536") {
		t.Errorf("got %v", err)
	}
}

func TestInterfaceNames(t *testing.T) {
	for _, name := range []string{"eth0", "br+", "br-5f2a", "eth0.100", "fifteen-letters"} {
		if _, err := ParseInterface(name); err != nil {
			t.Error(err)
		}
	}
	for _, name := range []string{"", "+", "b+r", "br++", "br*", "-j", "a b", "a\nb", `a"`, "sixteen--letters", "é"} {
		if _, err := ParseInterface(name); err == nil {
			t.Errorf("%q passes", name)
		}
	}
}

package integration

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"istio-cni/pkg/netns"
	. "istio-cni/test/internal/fixture"
)

type captureCase struct {
	Name, Like, Namespace string
	AmbientNamespace      *bool `json:"ambient_namespace"`
	Families              []int
	UID, GID              *int
	Pod                   Spec
	Except                map[string]string
}

func TestConnectionsLandWhereTheyDoUnderIstio(t *testing.T) {
	var table struct {
		Verdicts map[string]map[string]string
		Cases    []captureCase
	}
	Must(t, json.Unmarshal([]byte(Read("testdata/cases.json")), &table))
	subtests(t, Backends, func(t *testing.T, n *Node, backend Env) {
		n.StartAgent(backend)
		n.StartZtunnel()
		for _, c := range table.Cases {
			want := maps.Clone(table.Verdicts[c.Like])
			maps.Copy(want, c.Except)
			c.check(t, n, want)
		}
	})
}

func (c captureCase) check(t *testing.T, n *Node, want map[string]string) {
	proxy := Owner{UID: *cmp.Or(c.UID, new(1337)), GID: *cmp.Or(c.GID, new(1337))}
	if c.Like == "ambient" {
		proxy = Ztunnel
	}
	c.Pod.Families = c.Families
	if c.Families == nil {
		c.Families = []int{4}
	}
	pod := n.NewPod(cmp.Or(c.Namespace, n.Namespace(*cmp.Or(c.AmbientNamespace, new(c.Like == "ambient")))), c.Pod)
	defer pod.AddNet1()()
	pod.Add()
	for _, family := range c.Families {
		probe := pod.Probe(family, proxy)
		for _, key := range slices.Sorted(maps.Keys(want)) {
			if flow, ok := strings.CutPrefix(key, fmt.Sprintf("v%d ", family)); ok {
				if got := probe.Where(flow); got != want[key] {
					t.Errorf("%s: %s lands on %q, want %q", c.Name, key, got, want[key])
				}
			}
		}
		probe.Close()
	}
}

// everything is a pod that uses each kind of rule.
var everything = Spec{
	Sidecar:  true,
	Families: dualStack,
	Env:      Env{"ISTIO_META_DNS_CAPTURE": "true", "ISTIO_DUAL_STACK": "true", "INVALID_DROP": "true"},
	Annotations: Object{
		"sidecar.istio.io/interceptionMode":   "TPROXY",
		traffic + "excludeOutboundPorts":      "3306,8000-8100",
		traffic + "excludeOutboundIPRanges":   "192.0.2.0/24,203.0.113.0/25,255.0.0.0/8,2001:db8::/64,ff00::/8",
		traffic + "excludeInterfaces":         "net1,net2,tun+",
		"istio.io/reroute-virtual-interfaces": "virbr0",
	},
}

// The real programs compile what explain prints, and must get what the agent wrote.
func TestRulesReadBackAsExplainPrintsThem(t *testing.T) {
	subtests(t, Backends, func(t *testing.T, n *Node, backend Env) {
		n.StartAgent(backend)
		n.StartZtunnel()
		ambient := n.NewPod(n.Namespace(true), Spec{Families: dualStack})
		for _, pod := range []*Pod{n.NewPod(n.Namespace(false), everything), ambient} {
			pod.Add()
			scratch, flavour := NewNS(t), backend["FORCE_IPTABLES_BINARY"]
			readers := [][]string{{"iptables-" + flavour + "-save"}, {"ip6tables-" + flavour + "-save"}}
			if flavour == "" {
				readers = [][]string{{"nft", "list", "ruleset"}}
				Run(t, scratch, n.Operator("explain", pod.String(), "-o", "nftables").Stdout, "nft", "-f", "-")
			} else {
				v4, v6, _ := strings.Cut(n.Operator("explain", pod.String(), "-o", "iptables").Stdout, "# ip6tables\n")
				Run(t, scratch, v4, "iptables-"+flavour+"-restore", "--wait")
				Run(t, scratch, v6, "ip6tables-"+flavour+"-restore", "--wait")
			}
			for _, reader := range readers {
				got, want := normalise(Run(t, pod.NS, "", reader...)), normalise(Run(t, scratch, "", reader...))
				Must(t, contains(got, "15001", "15006", "15053", "zone"))
				Must(t, Expect(got == want, "%s shows\n%s\nwant\n%s", reader[0], got, want))
			}
		}
	})
}

var noise = regexp.MustCompile(`(?m)^#.*\n|\[\d+:\d+\]|meta nfproto ipv[46] `)

func normalise(listing string) string { return noise.ReplaceAllString(listing, "") }

func manyRanges(count int) string {
	ranges := []string{"192.0.2.7"}
	for i := 1; i < count; i++ {
		ranges = append(ranges, netip.AddrFrom4([4]byte{100, 64, byte(i >> 7), byte(i << 1)}).String()+"/32")
	}
	return strings.Join(ranges, ",")
}

func TestTheLongestListWorksAndALongerOneIsRefused(t *testing.T) {
	subtests(t, Backends, func(t *testing.T, n *Node, backend Env) {
		n.StartAgent(backend)
		pod := sidecarPod(n, Object{traffic + "excludeOutboundIPRanges": manyRanges(4096)}).Add()
		probe := pod.Probe(4, Envoy)
		excluded, included := probe.Where("app tcp external:80"), probe.Where("app tcp service:80")
		probe.Close()
		Must(t, Expect(excluded == "direct" && included == "15001", "connections land on %s and %s", excluded, included))
		pod.Must(Call{Verb: "CHECK"})
		if backend["NATIVE_NFTABLES"] == "true" {
			rules := func(p *Pod) int { return strings.Count(Run(t, p.NS, "", "nft", "list", "ruleset"), "comment") }
			short := sidecarPod(n, Object{traffic + "excludeOutboundIPRanges": manyRanges(2)}).Add()
			Must(t, Expect(rules(pod) == rules(short), "4096 ranges take %d rules, and 2 take %d", rules(pod), rules(short)))
		}
		tooLong := sidecarPod(n, Object{traffic + "excludeOutboundIPRanges": manyRanges(4097)})
		refused(t, tooLong.Call(Call{}), 7, "4097 items", "4096")
	})
}

func TestAddAgainReplacesTheRules(t *testing.T) {
	subtests(t, Backends, func(t *testing.T, n *Node, backend Env) {
		n.StartAgent(backend)
		pod := n.NewPod(n.Namespace(false), everything).Add()
		before := netState(t, pod.NS)
		Must(t, Expect(netState(t, pod.Add().NS) == before, "a second ADD changed the rules"))

		plain := maps.Clone(everything.Annotations)
		for key := range plain {
			plain[key] = nil
		}
		pod.Patch("annotations", plain)
		Eventually(t, soon, func() error {
			return contains(n.Operator("explain", pod.String()).Stdout, "wait for a new sandbox")
		})
		Must(t, Expect(netState(t, pod.NS) == before, "an edited annotation changed a running sidecar's rules"))
		fresh := n.NewPod(pod.Namespace, Spec{Sidecar: true, Families: dualStack, Env: everything.Env}).Add()
		got, want := netState(t, pod.Add().NS), netState(t, fresh.NS)
		hasOld := strings.Contains(got, "TPROXY") || strings.Contains(got, "lookup 1337")
		asMany := strings.Count(got, "comment") == strings.Count(want, "comment")
		Must(t, errors.Join(pod.Is(Sidecar), Expect(!hasOld && asMany, "the old rules are not gone:\n%s", got)))
	})
}

func TestPodWithItsOwnUserNamespace(t *testing.T) {
	subtests(t, Backends, func(t *testing.T, n *Node, backend Env) {
		n.StartAgent(backend)
		z := n.StartZtunnel()
		const base = 200000
		isolate := func(p *Pod) *Pod {
			cmd, ids := exec.Command("sleep", "600"), []syscall.SysProcIDMap{{HostID: base, Size: 65536}}
			cmd.SysProcAttr = &syscall.SysProcAttr{
				Cloneflags: syscall.CLONE_NEWUSER | syscall.CLONE_NEWNET, UidMappings: ids, GidMappings: ids,
			}
			ns, err := netns.Open(Start(t, nil, "/dev/null", cmd).Proc("ns/net"))
			Must(t, err)
			t.Cleanup(ns.Close)
			ip(t, ns, "link set lo up")
			return p.UseSandbox(ns)
		}
		Eventually(t, soon, enrolled(isolate(ambientPod(n)).Add(), z))

		pod := isolate(sidecarPod(n, nil))
		if backend["NATIVE_NFTABLES"] == "false" {
			refused(t, pod.Call(Call{}), 999, "hostUsers: false", "NATIVE_NFTABLES=true")
			return
		}
		probe := pod.Add().Probe(4, Owner{UID: base + 1337, GID: base + 1337})
		defer probe.Close()
		app := probe.Flow("app tcp service:80")
		app.Owner = Owner{UID: base + 1000, GID: base + 1000}
		got := []string{probe.Send(app), probe.Where("proxy tcp service:80")}
		Must(t, Expect(slices.Equal(got, []string{"15001", "direct"}), "the application and the proxy land on %q", got))
	})
}

func TestPodWithIPv6DisabledOrLoopbackDown(t *testing.T) {
	subtests(t, Backends, func(t *testing.T, n *Node, backend Env) {
		n.StartAgent(backend)
		n.StartZtunnel()
		for mode, spec := range map[Mode]Spec{Ambient: {}, Sidecar: {Sidecar: true, Env: Env{"ISTIO_DUAL_STACK": "true"}}} {
			pod := n.NewPod(n.Namespace(true), spec)
			Sysctl(t, pod.NS, "ipv6/conf/all/disable_ipv6", "1")
			Must(t, pod.Add().Is(mode))
			pod.Must(Call{Verb: "CHECK"})

			spec.Families = dualStack
			pod = n.NewPod(n.Namespace(true), spec)
			ip(t, pod.NS, "link set lo down")
			Must(t, pod.Add().Is(mode))
		}
	})
}

func TestForwardedTrafficIsNotTakenForAProbe(t *testing.T) {
	subtests(t, Backends, func(t *testing.T, n *Node, backend Env) {
		_, _, pod := meshNode(n, backend)
		Run(t, n.NS, fmt.Sprintf(`table ip proxy {
			chain pre { type nat hook prerouting priority dstnat; tcp dport 80 dnat to %s; }
			chain post { type nat hook postrouting priority srcnat; ct status dnat masquerade; }
		}`, pod.IPs[0]), "nft", "-f", "-")
		probe := pod.Probe(4, Ztunnel)
		defer probe.Close()
		got := probe.Where("remote tcp node:80")
		Must(t, Expect(got == "15006", "a NodePort connection lands on %s", got))
	})
}

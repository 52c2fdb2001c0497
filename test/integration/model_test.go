package integration

import (
	"errors"
	"net/netip"
	"strings"
	"testing"

	"istio-cni/pkg/redirect/netfilter"
	"istio-cni/pkg/rules"
	. "istio-cni/test/internal/fixture"
)

// Each connection has a source port of its own, so that conntrack remembers none of them.
const (
	firstSourcePort = 20000
	flowsPerSet     = 40
)

// A modelDice makes rules of every form, also those that no Capture asks for yet.
type modelDice struct {
	dice
	t *testing.T
	// sourcePort is the first of those that the connections will have.
	sourcePort uint16
}

// length favours 1 and 2, and passes the number of ports that one match of iptables takes.
func (d modelDice) length() int { return []int{0, 1, 1, 1, 2, 3, 20, 20, 30}[d.IntN(9)] }

// ports returns ranges that start or end close to one of the given ports.
func (d modelDice) ports(near ...uint16) (list []rules.PortRange) {
	for range d.length() {
		first := near[d.IntN(len(near))] + uint16(d.IntN(3)) - 1
		list = append(list, rules.PortRange{First: first, Last: first + uint16(d.IntN(2))})
	}
	if len(list) == 0 {
		return nil
	}
	switch d.IntN(8) {
	case 0:
		list[0].First = 0
	case 1:
		list[0].Last = 65535
	}
	return list
}

func (d modelDice) sourcePorts() []rules.PortRange {
	var near []uint16
	for i := range uint16(flowsPerSet) {
		near = append(near, d.sourcePort+i)
	}
	return d.ports(near...)
}

func (d modelDice) ranges() (list []netip.Prefix) {
	for range d.length() + d.IntN(2) {
		list = append(list, netip.MustParsePrefix(d.one(someRanges[:len(someRanges)-d.IntN(2)]...)))
	}
	return list
}

func (d modelDice) interfaces() []rules.Interface {
	var names []string
	for range min(d.length(), 3) {
		names = append(names, d.one("eth0", "eth", "eth00", "net1", "lo", "e+", "net1+", "br+"))
	}
	return interfaceList(d.t, names...)
}

func (d modelDice) mark() (value, mask uint32) {
	mask = []uint32{rules.AllBits, 0xf00, 0xff}[d.IntN(3)]
	return []uint32{0, 0x539, 0x511}[d.IntN(3)] & mask, mask
}

func (d modelDice) either(c rules.Negatable) rules.Condition {
	if d.IntN(2) == 0 {
		return rules.Not(c)
	}
	return c
}

// conditions returns a protocol, and up to three tests of other fields that a hook can see.
func (d modelDice) conditions(hook rules.Hook, protocol rules.Cond) []rules.Condition {
	link := []rules.Condition{rules.ArrivesOn(d.interfaces()), d.either(rules.FromLo)}
	if hook == rules.Output {
		link = []rules.Condition{rules.LeavesBy(d.interfaces()), d.either(rules.OverLo)}
	}
	all := []rules.Condition{
		link[d.IntN(2)],
		d.either(rules.FromRanges(d.ranges())), d.either(rules.ToRanges(d.ranges())),
		d.either(rules.FromPorts(d.sourcePorts())), d.either(rules.ToPorts(d.ports(AppPorts...))),
		d.either(rules.Marked(d.mark())), d.either(rules.ConnMarked(d.mark())),
	}
	if hook == rules.Output {
		all = append(all, d.either(rules.ByUID(1337)), d.either(rules.ByGID(1337)))
	}
	if d.IntN(4) == 0 {
		all = append(all, []rules.Cond{rules.Established, rules.Invalid}[d.IntN(2)])
	}
	d.Shuffle(len(all), func(i, j int) { all[i], all[j] = all[j], all[i] })
	return append([]rules.Condition{protocol}, all[:1+d.IntN(3)]...)
}

func (d modelDice) marking() rules.Action {
	value, mask := d.mark()
	return []rules.Action{
		{Verb: rules.SetMark, Value: value}, {Verb: rules.SetConnMark, Value: value, Mask: mask},
		{Verb: rules.RestoreMark}, {Verb: rules.Pass},
	}[d.IntN(4)]
}

// set leaves TProxy and Drop to the test of real captures, since at random they would take replies too.
func (d modelDice) set() *rules.Set {
	set := &rules.Set{Format: rules.Current}
	add := func(slot rules.Slot, action rules.Action, conds ...rules.Condition) {
		// Most rules are for both families, as in a real capture.
		skipped := d.IntN(6)
		for i, f := range rules.DualStack.Families() {
			if i != skipped {
				set.Chain(slot, f).Add("chance", action, conds...)
			}
		}
	}
	redirectTo := func(port uint16) rules.Action { return rules.Action{Verb: rules.Redirect, Port: port} }
	for _, slot := range []rules.Slot{rules.MangleIn, rules.MangleOut} {
		for range 3 {
			add(slot, d.marking(), d.conditions(slot.Hook, rules.TCP)...)
		}
	}
	for _, slot := range []rules.Slot{rules.NATIn, rules.NATOut} {
		for _, port := range []uint16{15001, 15053} {
			add(slot, redirectTo(port), d.conditions(slot.Hook, rules.TCP)...)
			add(slot, rules.Action{Verb: rules.Pass}, d.conditions(slot.Hook, rules.TCP)...)
		}
		add(slot, redirectTo(15006), rules.TCP)
	}
	add(rules.NATOut, redirectTo(15053), d.conditions(rules.Output, rules.UDP)...)
	return set
}

// sourceFor returns an address from which the flow gets an answer.
func (s *subject) sourceFor(text string, family int) netip.Addr {
	source := "pod"
	switch words := strings.FieldsFunc(text, func(c rune) bool { return c == ' ' || c == ':' }); {
	case words[0] == "kubelet":
		source = "node"
	case words[2] == "net1":
		source = "net1-peer"
	case words[0] == "remote":
		source = "external"
	case words[2] == "net1-peer":
		source = "net1"
	case words[2] == "localhost":
		source = "localhost"
	}
	return s.Address(source, family)
}

// sync uses a Syncer that knows nothing yet, so that it has to read the rules.
func (s *subject) sync(set *rules.Set, mode netfilter.Mode) (drift rules.Drift, err error) {
	var syncer netfilter.Syncer
	syncer.Configure(netfilter.Config{NS: s.NS, Scope: rules.InPod, Backend: s.kernel.Backend})
	defer syncer.Close()
	target := netfilter.Target{Set: set, Stack: rules.DualStack}
	err = s.NS.Do(func() error {
		result, err := syncer.Sync(s.t.Context(), target, mode)
		drift = result.Drift
		return err
	})
	return drift, err
}

func TestEveryFormOfRuleDoesWhatItsTraceSays(t *testing.T) {
	subtests(t, kernelBackends, func(t *testing.T, n *Node, backend rules.Backend) {
		s := newSubject(t, n, backend, "sidecar")
		defer s.AddNet1()()
		d := modelDice{newDice(backend), t, firstSourcePort}
		for range 40 {
			set := d.set()
			_, applyErr := s.sync(set, netfilter.Apply)
			drift, err := s.sync(set, netfilter.Check)
			Must(t, errors.Join(applyErr, err,
				Expect(drift == rules.InPlace, "seed %d: these read back as %q:\n%s", *seed, drift, set.NftTable())))

			s.eachFamily(func(probe *Probe, family int) {
				for i := range uint16(flowsPerSet) {
					text, link := d.flow()
					flow := probe.Flow(text)
					flow.Source, flow.SourcePort = s.sourceFor(text, family), d.sourcePort+i
					flow.Owner.Mark = []int{0, 0x539}[d.IntN(2)]
					packet := rules.Packet{Connection: s.connectionOf(flow, link), FromPort: flow.SourcePort}
					if packet.Inbound {
						// A mark stays behind in the sender's namespace.
						packet.Mark = 0
					}
					rule, _ := set.Decider(s.IPs, packet)
					got := probe.Send(flow)
					Must(t, Expect(landsOn(got, rule.Action.Port), "seed %d: %+v lands on %s, want port %d, by\n%s",
						*seed, packet, got, rule.Action.Port, set.NftTable()))
				}
			})
			d.sourcePort += flowsPerSet
		}
	})
}

func TestAWriteIsReadBackOnceByTheNextCheck(t *testing.T) {
	eachSubject(t, func(t *testing.T, s *subject) {
		var syncer netfilter.Syncer
		syncer.Configure(netfilter.Config{NS: s.NS, Scope: rules.InPod, Backend: s.kernel.Backend})
		defer syncer.Close()
		target := netfilter.Target{Capture: s.capture, Stack: rules.DualStack}
		call := func(mode netfilter.Mode) (result netfilter.Result) {
			Must(t, s.NS.Do(func() (err error) {
				result, err = syncer.Sync(t.Context(), target, mode)
				return err
			}))
			return result
		}
		Must(t, Expect(call(netfilter.Apply).Wrote, "the first call wrote nothing"))
		if s.kernel.Backend != rules.IptablesLegacy {
			Must(t, Expect(!call(netfilter.Apply).Read, "a second Apply paid for a read"))
		}
		second := call(netfilter.Check)
		Must(t, Expect(second.Read && second.Drift == rules.InPlace, "the call after a write gave %+v", second))
		Must(t, Expect(!call(netfilter.Check).Read, "rules that nobody has touched were read again"))
	}, "sidecar")
}

func TestReadingBackATakeoverFindsNoDriftBesideARivalNATChain(t *testing.T) {
	s := newSubject(t, newNode(t), rules.IptablesNft, "sidecar")
	s.apply(rules.Missing)
	s.nft("table inet rival { chain out { type nat hook output priority -199; counter; }; }")
	s.kernel.Backend = rules.Nftables
	_, err := s.kernel.Apply(t.Context(), s.capture)
	Must(t, err)
	s.check(rules.InPlace)
}

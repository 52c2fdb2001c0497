package nft

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"istio-cni/pkg/redirect/nlsock"
	"istio-cni/pkg/rules"
)

func TestAnIntervalEndsAfterItsLastKeyUnlessThatIsTheTop(t *testing.T) {
	ports := rules.ToPorts([]rules.PortRange{{First: 80, Last: 255}, {First: 65000, Last: 65535}})
	ranges := rules.ToRanges([]netip.Prefix{netip.MustParsePrefix("10.0.0.0/9"), netip.MustParsePrefix("255.0.0.0/8")})
	for want, list := range map[string]rules.Cond{
		"[{[0 80] 0} {[1 0] 1} {[253 232] 0}]":              ports.Cond,
		"[{[10 0 0 0] 0} {[10 128 0 0] 1} {[255 0 0 0] 0}]": ranges.Cond,
	} {
		if got := fmt.Sprint(elements(&rules.NftSet{List: list})); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}

func TestARuleIsKnownByItsExpressionsAndItsDigest(t *testing.T) {
	redirectTo := func(port uint16) encodedRule {
		set := &rules.Set{Format: rules.Current}
		set.Chain(rules.NATOut, rules.IPv4).Redirect("a reason", port, rules.TCP)
		return encode(set).chains[0].rules[0]
	}
	inKernel := func(exprs nlsock.Attrs, digest string) nlsock.Attrs {
		comment := "any reason #" + digest + "\x00"
		return slices.Concat(nlsock.Nested(unix.NFTA_RULE_EXPRESSIONS, exprs),
			nlsock.Attr(unix.NFTA_RULE_USERDATA, []byte{0, byte(len(comment))}, []byte(comment)))
	}
	want, other := redirectTo(15001), redirectTo(15002)
	if !want.is(inKernel(want.exprs, want.digest)) {
		t.Error("the rule itself is not recognised")
	}
	for name, found := range map[string]nlsock.Attrs{
		"another port":        inKernel(other.exprs, want.digest),
		"another digest":      inKernel(want.exprs, other.digest),
		"one expression more": inKernel(slices.Concat(want.exprs, nlsock.Nested(unix.NFTA_LIST_ELEM)), want.digest),
		"half a message":      inKernel(want.exprs, want.digest)[:40],
	} {
		if want.is(found) {
			t.Errorf("%s passes for the rule", name)
		}
	}
}

// Kernels before 6.9 refuse the flags. No machine that runs the integration tests has one.
func TestAnOldKernelGetsUnprotectedRules(t *testing.T) {
	t.Cleanup(func() { kernelCannotOwn.Store(false) })
	var tried []uint32
	var withoutFlags error
	commit := func(_ *Conn, flags uint32) error {
		tried = append(tried, flags)
		if flags != 0 {
			return unix.EOPNOTSUPP
		}
		return withoutFlags
	}
	o := owner{conn: NewConn()}

	withoutFlags = unix.EOPNOTSUPP
	if err := o.write(nil, true, commit); err == nil || o.obstacle() != nil {
		t.Errorf("a batch that fails anyway gives %v, and is blamed on %v", err, o.obstacle())
	}

	tried, withoutFlags = nil, nil
	err := errors.Join(o.write(nil, true, commit), o.write(nil, true, commit))
	if err != nil || o.owns || !errors.Is(o.obstacle(), ErrCannotOwn) {
		t.Errorf("got %v, with the obstacle %v", err, o.obstacle())
	}
	if want := []uint32{flagOwner | flagPersist, 0, 0}; !slices.Equal(tried, want) {
		t.Errorf("two writes tried the flags %v, want %v", tried, want)
	}
}

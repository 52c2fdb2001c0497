package policy

import (
	"cmp"
	"slices"
	"strconv"

	"istio-cni/pkg/cli/cluster"
)

type mutualTLS struct{ Mode string }

func (m mutualTLS) isSet() bool { return m.Mode != "" && m.Mode != "UNSET" }

// requiringMTLS returns the PeerAuthentication by which a pod's port refuses plaintext, or nil if none does.
// known is false if a policy that could not be read might decide.
func (c *Cluster) requiringMTLS(pod *cluster.Pod, port uint16) (strict *IstioPolicy, known bool) {
	// The narrowest level that sets a mode decides.
	for _, level := range []struct {
		namespace  string
		bySelector bool
	}{{pod.Namespace, true}, {pod.Namespace, false}, {c.Root, false}} {
		if !c.hasRead(Authentication, level.namespace) {
			return nil, false
		}
		candidates := slices.DeleteFunc(slices.Clone(c.Authentication), func(p *IstioPolicy) bool {
			return p.Namespace != level.namespace || p.hasSelector() != level.bySelector || !p.matches(pod) || c.ignores(p)
		})
		if len(candidates) == 0 {
			continue
		}
		// Istio takes the oldest of a level, and reads settings for ports only beside a selector.
		p := slices.MinFunc(candidates, byAge)
		setting := p.Spec.MTLS
		if ofPort := p.Spec.PortLevelMTLS[strconv.Itoa(int(port))]; level.bySelector && ofPort.isSet() {
			setting = ofPort
		}
		if setting.Mode == "STRICT" {
			return p, true
		}
		if setting.isSet() {
			break
		}
	}
	return nil, true
}

// ignores reports whether Istio ignores a PeerAuthentication, even for the pods of its own namespace.
func (c *Cluster) ignores(p *IstioPolicy) bool { return p.Namespace == c.Root && p.hasSelector() }

func byAge(a, b *IstioPolicy) int {
	return cmp.Or(a.CreationTimestamp.Compare(b.CreationTimestamp.Time), cmp.Compare(a.Name, b.Name))
}

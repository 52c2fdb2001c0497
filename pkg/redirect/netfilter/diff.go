package netfilter

import "istio-cni/pkg/rules"

// A finding is what one back end holds, and how that compares with the wanted rules.
type finding struct {
	backend rules.Backend
	rules.Holding
	// match is InPlace, Outdated or, if the back end has no rules of ours that are right, Changed.
	match rules.Drift
}

func (f finding) captures() bool { return f.Istio || f.Ours && f.match != rules.Changed }

// A diff says how a namespace differs from what is wanted, and what to do about it.
type diff struct {
	drift rules.Drift
	// backend is where the rules belong, and write says that they have to be written there.
	backend rules.Backend
	write   bool
	// clear lists the back ends to empty afterwards, so that there is no gap.
	clear []rules.Backend
	// ownNAT and ownFirst are as in rules.Holding. The first is of any back end, the second of ours.
	ownNAT, ownFirst bool
	// outbound and inbound are as in rules.Holding, of any back end.
	outbound, inbound bool
}

func (d diff) hasWork() bool { return d.write || len(d.clear) > 0 }

// diffOf is for a namespace that should have rules.
func diffOf(preferred rules.Backend, scope rules.Scope, findings []finding) diff {
	d := diff{backend: backendFor(preferred, scope, findings)}
	var chosen finding
	var otherCaptures, otherOurs bool
	for _, f := range findings {
		d.ownNAT = d.ownNAT || f.OwnNAT
		d.outbound, d.inbound = d.outbound || f.Outbound, d.inbound || f.Inbound
		switch {
		case f.backend == d.backend:
			chosen = f
		case f.Present:
			d.clear = append(d.clear, f.backend)
			otherCaptures = otherCaptures || f.captures()
			otherOurs = otherOurs || f.Ours
		}
	}
	switch {
	case chosen.Ours && chosen.match == rules.InPlace && (len(d.clear) > 0 || chosen.Istio):
		d.drift = rules.Foreign
	case chosen.Ours:
		d.drift = chosen.match
	case chosen.Istio || otherCaptures:
		d.drift = rules.Foreign
	case chosen.Present || otherOurs:
		d.drift = rules.Changed
	default:
		d.drift = rules.Missing
	}
	d.ownFirst = chosen.OwnFirst
	d.write = !chosen.Ours || chosen.match != rules.InPlace || chosen.Untidy
	return d
}

// backendFor keeps a pod on iptables while its own rules stand ahead of the mesh's there. In another
// back end the order would be lost, and with it any exemption. Once the preferred back end has our
// rules, nothing that the pod writes moves them away.
func backendFor(preferred rules.Backend, scope rules.Scope, findings []finding) rules.Backend {
	backend := preferred
	for _, f := range findings {
		if f.backend == preferred && f.Ours {
			return preferred
		}
		if scope == rules.InPod && f.OwnFirst {
			backend = f.backend
		}
	}
	return backend
}

// diffForRemoval is for a namespace that should have no rules.
func diffForRemoval(preferred rules.Backend, findings []finding) diff {
	d := diff{backend: preferred}
	for _, f := range findings {
		d.ownNAT = d.ownNAT || f.OwnNAT
		if f.Present {
			d.drift = rules.Foreign
			d.clear = append(d.clear, f.backend)
		}
	}
	return d
}

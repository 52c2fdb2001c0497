package mesh

import (
	"fmt"
	"net/netip"
	"slices"

	"istio-cni/pkg/annotation"
	"istio-cni/pkg/rules"
)

const (
	// ruleBudget bounds the rules that grow faster than a pod's lists do. It is the same on every back end, since
	// a pod can move from one to another.
	ruleBudget = 8192
	// wildcardCost is what a wildcard counts for. It cannot be in a set, so it repeats several whole rules.
	wildcardCost = 16
)

// checkBudget refuses lists that are too long together. Each virtual interface takes a rule for each of the
// ranges and each group of the ports, which are those that a guest's traffic is tested against.
func checkBudget(virtual, excluded []rules.Interface, ranges []netip.Prefix, ports []rules.PortRange) error {
	wildcards := 0
	for _, name := range slices.Concat(virtual, excluded) {
		if _, isWildcard := name.Stem(); isWildcard {
			wildcards++
		}
	}
	perFamily := map[rules.Family]int{}
	for _, prefix := range rules.ToRanges(ranges).Prefixes {
		perFamily[rules.FamilyOf(prefix.Addr())]++
	}
	portGroups := (len(rules.ToPorts(ports).Ports) + rules.PortsPerMatch - 1) / rules.PortsPerMatch
	each := max(perFamily[rules.IPv4], perFamily[rules.IPv6]) + portGroups

	cost := len(virtual)*each + wildcards*wildcardCost
	switch {
	case cost <= ruleBudget:
		return nil
	case wildcards*wildcardCost > len(virtual)*each:
		return fmt.Errorf("%s and %s: with %d wildcards the lists count as %d rules, and the limit is %d",
			annotation.ExcludeInterfaces, annotation.VirtualInterfaces, wildcards, cost, ruleBudget)
	}
	return fmt.Errorf("%s: with %d interfaces times %d outbound ranges or groups of ports the lists count as %d rules, "+
		"and the limit is %d", annotation.VirtualInterfaces, len(virtual), each, cost, ruleBudget)
}

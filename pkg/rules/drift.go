package rules

// Drift says how the kernel differs from what is wanted.
type Drift string

// The kinds of drift.
const (
	InPlace Drift = ""
	// Missing means that there are no capture rules at all.
	Missing Drift = "missing"
	// Changed means that our rules are there, but not as wanted, or that they cannot be read.
	Changed Drift = "changed"
	// Foreign means that there are rules of Istio's, or of another of our back ends. If any rules are
	// wanted, it also means that traffic is captured.
	Foreign Drift = "foreign"
	// Outdated means that the wanted rules are there and capture, but are due to be written again: an earlier
	// release wrote them, they have to move because of what the pod has added or removed, or the kernel
	// dropped their IPv6 route when lo went down.
	Outdated Drift = "outdated"
	// Routes means that the rules are right and their routing is not.
	Routes Drift = "routes"
)

// Captures reports whether wanted rules with this drift do their job.
func (d Drift) Captures() bool { return d == InPlace || d == Outdated || d == Foreign }

// A Holding is what one back end holds in a network namespace.
type Holding struct {
	// Present says that there are tables or chains with our names or Istio's, even if they are empty.
	Present bool
	// Ours says that some of them are not Istio's.
	Ours bool
	// Istio says that Istio's rules are there, and capture.
	Istio bool
	// Outbound and Inbound say that our NAT chains redirect such connections, and hold only our rules.
	Outbound, Inbound bool
	// OwnNAT says that the pod has NAT rules of its own.
	OwnNAT bool
	// OwnFirst says that a rule of the pod's stands ahead of the jump to our rules or Istio's.
	OwnFirst bool
	// Outranked says that a NAT chain of the pod's has our priority, and may run before ours.
	Outranked bool
	// Untidy says that even matching rules need a write, though no packet's fate depends on it.
	Untidy bool
}

// A Receipt says what traces a write has left, so that somebody else's write shows beside them.
type Receipt struct {
	// Commits counts nf_tables transactions.
	Commits uint32
	// LegacyEntries counts the entries that were added to legacy iptables.
	LegacyEntries int
}

// Plus returns the traces of both writes.
func (r Receipt) Plus(other Receipt) Receipt {
	return Receipt{r.Commits + other.Commits, r.LegacyEntries + other.LegacyEntries}
}

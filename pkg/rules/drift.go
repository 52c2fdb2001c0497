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

package integration

import (
	"errors"
	"net/netip"
	"testing"

	. "istio-cni/test/internal/fixture"
)

func TestKubectlBlamesAMistakeAtEitherEnd(t *testing.T) {
	m := newTeam(t)
	meshed := ambientPod(m.node).Add().Run()
	stray := m.node.NewPod(m.namespace, Spec{}).Add().Run()
	both := func(status int, words ...string) func() error {
		return func() error {
			return errors.Join(
				says(m.run("explain %s --to %s:80", stray, meshed), status, words...),
				says(m.run("explain %s --to %s:80", meshed, stray), status, words...),
			)
		}
	}
	Eventually(t, soon, both(0))

	m.patch("labels", Object{AmbientLabel: "ambeint"})
	Must(t, both(1, `"ambeint", which means nothing`, "Run: kubectl label namespace/"+m.namespace,
		"Verdict: broken", "is kept out of the mesh by a mistake")())
	m.applyFix(stray)
	Eventually(t, soon, both(0, "Verdict: clear"))
}

func TestKubectlFindsAResetAtEitherEnd(t *testing.T) {
	n := newNode(t)
	meshNode(n)
	v, namespace := newViewer(n), n.Namespace(false)
	n.Label(namespace, false)
	// Its proxy takes only IPv4.
	sidecar := n.NewPod(namespace, Spec{Sidecar: true, Families: dualStack}).Add().Run()
	plain := n.NewPod(namespace, Spec{Families: dualStack}).Add().Run()
	connect := func(from *Pod, to netip.Addr, port uint16) Output {
		return v.run("explain %s --to %s", from, netip.AddrPortFrom(to, port))
	}
	Eventually(t, soon, func() error { return says(connect(sidecar, plain.IPs[0], 80), 0, "Verdict: clear") })
	Must(t, errors.Join(
		landsInIPv6(sidecar, "reset"),
		says(connect(sidecar, plain.IPs[1], 80), 1, "Verdict: blocked", "the client's rules reset the connection"),
		says(connect(plain, sidecar.IPs[1], 80), 1, "Verdict: blocked", "the server's rules reset the connection"),
		says(connect(plain, sidecar.IPs[1], 15021), 0, "Verdict: clear"),
		says(connect(plain, sidecar.IPs[0], 80), 0, "Lands on: 15006"),
	))
}

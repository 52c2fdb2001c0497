package sandbox

import (
	"context"
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/netns"
	"istio-cni/pkg/rules"
	"istio-cni/pkg/sandbox/record"
)

const (
	cartUID  = "0a1b2c3d-0000-4000-8000-000000000001"
	otherUID = "0a1b2c3d-0000-4000-8000-000000000002"
)

var (
	cartIPs  = []netip.Addr{netip.MustParseAddr("10.0.0.2")}
	otherIPs = []netip.Addr{netip.MustParseAddr("10.0.0.3")}
	cart     = Subject{
		Namespace: "shop", Name: "cart", IPs: cartIPs,
		CgroupNames: func() []string { return []string{cartUID} },
	}
)

// A rig is a registry over directories that stand in for the host's /proc and its bound namespaces.
type rig struct {
	*Registry
	t       *testing.T
	kernels map[netns.ID]*fakeKernel
	gone    map[string]bool
	// last is the result of the last admit or search.
	last Change
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func newRig(t *testing.T) *rig {
	r := &rig{t: t, kernels: map[netns.ID]*fakeKernel{}, gone: map[string]bool{}}
	finder := NewFinder(&netns.NS{}, &netns.NS{})
	finder.Proc, finder.Mounts = t.TempDir(), t.TempDir()
	r.Registry = &Registry{
		Log:     slog.New(slog.DiscardHandler),
		Records: record.In(t.TempDir()),
		Finder:  finder,
	}
	return r
}

func (r *rig) slot(uid string) *Slot {
	slot := r.NewSlot(uid, func(ns *netns.NS) Kernel { return r.kernels[ns.ID] })
	r.t.Cleanup(slot.Close)
	return slot
}

// A fakeNS is a file whose id stands for a namespace's, and a Kernel of its own.
type fakeNS struct {
	*fakeKernel
	id   netns.ID
	file string
}

// plainNS returns a namespace that a Finder can see, but not open.
func (r *rig) plainNS(addrs []netip.Addr) fakeNS {
	file := filepath.Join(r.t.TempDir(), "net")
	must(r.t, os.WriteFile(file, nil, 0o600))
	return r.nsAt(file, addrs)
}

// openableNS returns the test's own namespace, the only one that can be opened without root.
func (r *rig) openableNS(addrs []netip.Addr) fakeNS { return r.nsAt("/proc/self/ns/net", addrs) }

func (r *rig) nsAt(file string, addrs []netip.Addr) fakeNS {
	id, err := netns.IDOf(file)
	must(r.t, err)
	r.kernels[id] = &fakeKernel{addrs: addrs}
	return fakeNS{r.kernels[id], id, file}
}

// mount binds the namespace as the runtime does, and returns the host's path to it.
func (r *rig) mount(ns fakeNS, name string) string {
	must(r.t, os.Symlink(ns.file, filepath.Join(r.Finder.Mounts, name)))
	return hostMounts + "/" + name
}

func (r *rig) unmount(name string) { must(r.t, os.Remove(filepath.Join(r.Finder.Mounts, name))) }

// spawn starts a process of a pod, so many ticks after the boot. Its name imitates the fields after it.
func (r *rig) spawn(pid int, ns fakeNS, uid string, started int) {
	stat := fmt.Sprintf("%d (a) S 1 (b) S %s%d 0 0\n", pid, strings.Repeat("7 ", 18), started)
	must(r.t, os.MkdirAll(r.Finder.procFile(pid, "ns"), 0o700))
	must(r.t, os.Symlink(ns.file, r.Finder.procFile(pid, "ns/net")))
	must(r.t, os.WriteFile(r.Finder.procFile(pid, "stat"), []byte(stat), 0o600))
	must(r.t, os.WriteFile(r.Finder.procFile(pid, "cgroup"), []byte("0::/kubepods/pod"+uid+"\n"), 0o600))
}

func (r *rig) kill(pid int) { must(r.t, os.RemoveAll(filepath.Join(r.Finder.Proc, strconv.Itoa(pid)))) }

// scan fills in the addresses, since reading them would take root.
func (r *rig) scan() *scan {
	s := r.Finder.scanNow()
	for id, kernel := range r.kernels {
		s.addrs[id] = kernel.addrs
	}
	return s
}

// search locates the pod with a scan made just now.
func (r *rig) search(slot *Slot, pod Subject) {
	r.scan()
	pod.PodExists = func(uid string) bool { return !r.gone[uid] }
	r.last = slot.Locate(r.t.Context(), pod, SearchLastScan)
}

// handle returns a descriptor of our own namespace, under the id of ns.
func (r *rig) handle(ns fakeNS) *netns.NS {
	handle, err := netns.Current()
	must(r.t, err)
	handle.ID = ns.id
	return handle
}

// admit is an ADD, for a namespace that the runtime mounts under the container's id.
func (r *rig) admit(slot *Slot, ns fakeNS, containerID string, asked time.Time) {
	named := agentapi.Sandbox{ContainerID: containerID, Path: r.mount(ns, containerID)}
	r.admitAs(slot, named, r.handle(ns), asked)
}

func (r *rig) admitAs(slot *Slot, named agentapi.Sandbox, handle *netns.NS, asked time.Time) {
	var err error
	r.last, err = slot.Admit(r.t.Context(), named, handle, rules.Capture{}, asked)
	must(r.t, err)
}

func (r *rig) cartsRecord() *record.Record {
	recorded, err := r.Records.Load(cartUID)
	must(r.t, err)
	return recorded
}

func isOpen(ns *netns.NS) bool { return ns.Control(func(int) error { return nil }) == nil }

type fakeKernel struct {
	Kernel
	addrs    []netip.Addr
	hasRules bool
	tornDown bool
}

func (k *fakeKernel) Check(context.Context, rules.Capture) (rules.Drift, error) {
	if k.hasRules {
		return rules.InPlace, nil
	}
	return rules.Missing, nil
}

func (k *fakeKernel) Recall(rules.Capture) {}

func (k *fakeKernel) Remove(context.Context) error {
	k.hasRules = false
	return nil
}

func (k *fakeKernel) Addresses() ([]netip.Addr, error) { return k.addrs, nil }
func (k *fakeKernel) HasAmbientRouting() (bool, error) { return k.hasRules, nil }
func (k *fakeKernel) HasUplink() (bool, error)         { return !k.tornDown, nil }
func (k *fakeKernel) Close()                           {}

package nodeagent

import (
	"slices"
	"sync/atomic"

	"istio-cni/pkg/nodeagent/decide"
	"istio-cni/pkg/settings"
)

// uncalledLimit is how many pods may start without a call of the plugin before that counts as a fault.
const uncalledLimit = 3

// pluginCalls counts the pods that start while the runtime has never called the plugin. That shows a runtime
// that reads another directory, or another file, than the one that the installer has joined.
type pluginCalls struct {
	set       *settings.Settings
	installer installer

	called  atomic.Bool
	started atomic.Int32
}

func (c *pluginCalls) pluginCalled() { c.called.Store(true) }

// observe is called for each sync, under the pod's lock.
func (c *pluginCalls) observe(p *pod, trigger decide.Trigger) {
	obj := p.obj
	if c.called.Load() || obj.Spec.HostNetwork || slices.Contains(c.set.Mesh.ExcludeNamespaces, obj.Namespace) {
		return
	}
	// A pod that was there before the plugin joined may have had its sandbox long before it shows an address.
	isNew := trigger != decide.Start && p.last.Load().status.State == ""
	switch hasStarted := len(obj.IPs()) > 0; {
	case isNew && !hasStarted:
		// Multus calls the plugin only for the pods that ask for it.
		_, notInstalled := c.installer.State()
		p.awaitsStart = c.set.Install.Chained && notInstalled == nil
	case p.awaitsStart && hasStarted:
		p.awaitsStart = false
		c.started.Add(1)
	}
}

// uncalledPods returns zero unless there are too many such pods.
func (c *pluginCalls) uncalledPods() int {
	if count := c.started.Load(); count >= uncalledLimit && !c.called.Load() {
		return int(count)
	}
	return 0
}

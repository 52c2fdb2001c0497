package kube

import (
	"context"
	"strings"
)

// FelixConfiguration is the part of Calico's settings that bears on the mesh.
type FelixConfiguration struct {
	BPFEnabled bool `json:"bpfEnabled"`
	// ConnectTimeLB is TCP, Enabled or Disabled.
	ConnectTimeLB string `json:"bpfConnectTimeLoadBalancing"`
	// ConnectTimeLBEnabled is the older form, which counts where ConnectTimeLB is not set.
	ConnectTimeLBEnabled *bool `json:"bpfConnectTimeLoadBalancingEnabled"`
}

// BalancesAtConnect reports whether Calico replaces a Service's address in a pod's connect call. In eBPF mode
// it does so by default.
func (f FelixConfiguration) BalancesAtConnect() bool {
	switch {
	case !f.BPFEnabled:
		return false
	case f.ConnectTimeLB != "":
		return !strings.EqualFold(f.ConnectTimeLB, "Disabled")
	}
	return f.ConnectTimeLBEnabled == nil || *f.ConnectTimeLBEnabled
}

// FelixConfiguration reads Calico's settings for the whole cluster.
func (c *Client) FelixConfiguration(ctx context.Context) (FelixConfiguration, error) {
	var object struct{ Spec FelixConfiguration }
	req := c.rest.Get().AbsPath("/apis/crd.projectcalico.org/v1").Resource("felixconfigurations").Name("default")
	if err := get(ctx, req, &object); err != nil {
		return FelixConfiguration{}, err
	}
	return object.Spec, nil
}

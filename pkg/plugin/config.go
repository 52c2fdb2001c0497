package plugin

import (
	"cmp"
	"encoding/json"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/containernetworking/cni/pkg/skel"
	"github.com/containernetworking/cni/pkg/types"
	"github.com/containernetworking/cni/pkg/types/create"

	"istio-cni/internal/pure/netconf"
	"istio-cni/pkg/agentapi"
)

type config struct {
	netconf.Entry
	PrevResult       map[string]json.RawMessage `json:"prevResult"`
	ValidAttachments []types.GCAttachment       `json:"cni.dev/valid-attachments"`
	Attachments      []types.GCAttachment       `json:"cni.dev/attachments"`

	// These are the keys of the older format.
	OlderLogLevel string `json:"log_level"`
	Kubernetes    struct {
		Kubeconfig        string   `json:"kubeconfig"`
		ExcludeNamespaces []string `json:"exclude_namespaces"`
	} `json:"kubernetes"`
}

// A call is one run of the plugin.
type call struct {
	config
	sandbox agentapi.Sandbox
	started time.Time
	// result is what ADD prints.
	result []byte
	// agentKnows is set when the outcome is the agent's own answer, which it has logged.
	agentKnows bool
}

// parse returns a call even when it fails, so that the failure can be logged.
func parse(args *skel.CmdArgs) (*call, error) {
	c := &call{started: time.Now()}
	err := json.Unmarshal(args.StdinData, &c.config)
	c.RunDir = cmp.Or(c.RunDir, netconf.DefaultRunDir)
	c.LogLevel = cmp.Or(c.LogLevel, c.OlderLogLevel)
	c.ExcludeNamespaces = append(c.ExcludeNamespaces, c.Kubernetes.ExcludeNamespaces...)
	c.Kubernetes.Kubeconfig = cmp.Or(c.Kubernetes.Kubeconfig, filepath.Join(c.RunDir, netconf.Kubeconfig))

	// The library's parser refuses the empty and repeated pairs that Multus can send.
	pairs := map[string]string{}
	for pair := range strings.SplitSeq(args.Args, ";") {
		if key, value, _ := strings.Cut(pair, "="); value != "" {
			pairs[strings.TrimSpace(key)] = strings.TrimSpace(value)
		}
	}
	c.sandbox = agentapi.Sandbox{Namespace: pairs["K8S_POD_NAMESPACE"], Name: pairs["K8S_POD_NAME"], UID: pairs["K8S_POD_UID"],
		ContainerID: args.ContainerID, Network: c.Name, Path: args.Netns}

	if err != nil {
		return c, fail(types.ErrDecodingFailure, "reading the network config: %v", err)
	}
	if err := c.Validate(); err != nil {
		return c, fail(types.ErrInvalidNetworkConfig, "force_iptables_binary: %v", err)
	}
	if err := c.readPrevResult(); err != nil {
		return c, fail(types.ErrDecodingFailure, "reading prevResult: %v", err)
	}
	return c, nil
}

// readPrevResult keeps every key, since other plugins hide state there. A Multus delegate gets no
// prevResult, and must invent nothing.
func (c *call) readPrevResult() (err error) {
	want := cmp.Or(c.CNIVersion, "0.1.0")
	var have string
	if _ = json.Unmarshal(c.PrevResult["cniVersion"], &have); have == "" {
		if have = want; c.PrevResult == nil {
			c.PrevResult = map[string]json.RawMessage{}
		}
		c.PrevResult["cniVersion"], _ = json.Marshal(want)
	}
	if raw, ok := c.PrevResult["ips"]; ok {
		var ips []struct{ Address netip.Prefix }
		if err := json.Unmarshal(raw, &ips); err != nil {
			return err
		}
		for _, ip := range ips {
			if addr := ip.Address.Addr(); addr.IsGlobalUnicast() && !slices.Contains(c.sandbox.IPs, addr) {
				c.sandbox.IPs = append(c.sandbox.IPs, addr)
			}
		}
	}
	if c.result, err = json.Marshal(c.PrevResult); err != nil || have == want {
		return err
	}
	result, err := create.Create(have, c.result)
	if err == nil {
		result, err = result.GetAsVersion(want)
	}
	if err == nil {
		c.result, err = json.Marshal(result)
	}
	return err
}

// ignored reports that the sandbox is no pod, or is in an excluded namespace.
func (c *call) ignored() bool {
	return c.sandbox.Name == "" || c.sandbox.Namespace == "" || slices.Contains(c.ExcludeNamespaces, c.sandbox.Namespace)
}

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

	"istio-cni/pkg/agentapi"
)

type config struct {
	agentapi.ConfigEntry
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
	// agentKnows is set when the result is the agent's own answer, which it has logged.
	agentKnows bool
}

// parse returns a call even when it fails, so that the failure can be logged.
func parse(args *skel.CmdArgs) (*call, error) {
	c := &call{started: time.Now()}
	err := json.Unmarshal(args.StdinData, &c.config)
	c.RunDir = cmp.Or(c.RunDir, agentapi.DefaultRunDir)
	c.LogLevel = cmp.Or(c.LogLevel, c.OlderLogLevel)
	c.ExcludeNamespaces = append(c.ExcludeNamespaces, c.Kubernetes.ExcludeNamespaces...)
	c.Kubernetes.Kubeconfig = cmp.Or(c.Kubernetes.Kubeconfig, filepath.Join(c.RunDir, agentapi.KubeconfigFile))

	pairs := parseArgs(args.Args)
	c.sandbox = agentapi.Sandbox{
		Namespace:   pairs["K8S_POD_NAMESPACE"],
		Name:        pairs["K8S_POD_NAME"],
		UID:         pairs["K8S_POD_UID"],
		ContainerID: args.ContainerID,
		Network:     c.Name,
		Path:        args.Netns,
	}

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

// parseArgs reads CNI_ARGS. The library's parser refuses the empty and repeated pairs that Multus can send.
func parseArgs(args string) map[string]string {
	pairs := map[string]string{}
	for pair := range strings.SplitSeq(args, ";") {
		key, value, _ := strings.Cut(pair, "=")
		if value != "" {
			pairs[strings.TrimSpace(key)] = strings.TrimSpace(value)
		}
	}
	return pairs
}

// readPrevResult keeps every key, since other plugins hide state there. A Multus delegate gets no
// prevResult, and must invent nothing.
func (c *call) readPrevResult() (err error) {
	if c.PrevResult == nil {
		c.PrevResult = map[string]json.RawMessage{}
	}
	want := cmp.Or(c.CNIVersion, "0.1.0")
	var have string
	_ = json.Unmarshal(c.PrevResult["cniVersion"], &have)
	if have == "" {
		have = want
		c.PrevResult["cniVersion"], _ = json.Marshal(want)
	}
	if c.sandbox.IPs, err = addressesIn(c.PrevResult["ips"]); err != nil {
		return err
	}
	c.result, err = json.Marshal(c.PrevResult)
	if err == nil && have != want {
		c.result, err = convert(c.result, have, want)
	}
	return err
}

func addressesIn(ips json.RawMessage) (addrs []netip.Addr, err error) {
	if ips == nil {
		return nil, nil
	}
	var entries []struct{ Address netip.Prefix }
	if err := json.Unmarshal(ips, &entries); err != nil {
		return nil, err
	}
	for _, entry := range entries {
		addr := entry.Address.Addr()
		if addr.IsGlobalUnicast() && !slices.Contains(addrs, addr) {
			addrs = append(addrs, addr)
		}
	}
	return addrs, nil
}

func convert(result []byte, from, to string) ([]byte, error) {
	parsed, err := create.Create(from, result)
	if err != nil {
		return nil, err
	}
	converted, err := parsed.GetAsVersion(to)
	if err != nil {
		return nil, err
	}
	return json.Marshal(converted)
}

func (c *call) podName() string { return c.sandbox.Namespace + "/" + c.sandbox.Name }

// ignored reports that the sandbox is no pod, or is in an excluded namespace.
func (c *call) ignored() bool {
	return c.sandbox.Name == "" || c.sandbox.Namespace == "" || slices.Contains(c.ExcludeNamespaces, c.sandbox.Namespace)
}

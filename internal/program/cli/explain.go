package cli

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"istio-cni/internal/pure/annotation"
	"istio-cni/internal/pure/manifest"
	"istio-cni/internal/pure/settings"
	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/mesh"
	"istio-cni/pkg/redirect"
)

type explainer struct {
	options
	mesh            mesh.Settings
	file, namespace string
	namespaceLabels map[string]string
	podIPs          []string

	to, from, protocol string
	inbound            uint16
	conn               redirect.Connection
}

// An answer is one pod's part of the JSON output.
type answer struct {
	agentapi.PodStatus
	Capture    redirect.Capture  `json:"capture,omitzero"`
	Connection *redirect.Verdict `json:"connection,omitempty"`
}

func explainCommand() *cobra.Command {
	var e explainer
	cmd := &cobra.Command{
		Use:   "explain (NAMESPACE/POD | -f FILE)",
		Short: "Say which mode a pod gets and why, and where a connection lands",
		Long: "Say which mode a pod gets and why, and list its rules. With --to or --inbound, say where that connection lands\n" +
			"and what decides it. A pod's name is looked up by the agent. A file needs no cluster, and is judged by the flags.",
		Example: `  install-cni explain shop/cart-7d9f-x2x4z
  install-cni explain shop/cart-7d9f-x2x4z --to 10.96.0.10:5432
  install-cni explain -f deployment.yaml --namespace-labels istio.io/dataplane-mode=ambient --inbound 8080
  istioctl kube-inject -f app.yaml | install-cni explain -f - -o nftables`,
		Args: cobra.MaximumNArgs(1),
		RunE: e.run,
	}
	f := cmd.Flags()
	f.StringVarP(&e.file, "filename", "f", "", "YAML or JSON manifest with pods or workloads, or - for standard input")
	f.StringVarP(&e.namespace, "namespace", "n", "default", "namespace of pods that name none")
	f.StringToStringVar(&e.namespaceLabels, "namespace-labels", nil, "labels of the pods' namespace, as key=value; they beat those of a Namespace in the file")
	f.StringSliceVar(&e.podIPs, "pod-ip", nil, "addresses of the pods in the file; unset, those in their status, or one of the connection's family")
	f.StringVar(&e.to, "to", "", "trace a connection from the pod to IP:PORT")
	f.Uint16Var(&e.inbound, "inbound", 0, "trace a connection to this port of the pod")
	f.StringVar(&e.from, "from", "", "source address of the connection")
	f.StringVar(&e.protocol, "protocol", "tcp", "tcp or udp")
	f.Uint32Var(&e.conn.UID, "uid", 0, "user that opens the connection")
	f.Uint32Var(&e.conn.GID, "gid", 0, "group that opens the connection")
	f.StringVar(&e.conn.Interface, "interface", "", "interface that the connection uses; unset, eth0, or lo within the pod")
	cmd.MarkFlagsMutuallyExclusive("to", "inbound")
	settings.MeshFlags(&e.variables, &e.mesh, true)
	e.bind(cmd, "text", "json", "nftables", "iptables")
	return cmd
}

func (e *explainer) run(cmd *cobra.Command, args []string) error {
	if (e.file == "") == (len(args) == 0) {
		return errors.New("give either NAMESPACE/POD or -f FILE")
	}
	e.conn.Inbound = cmd.Flags().Changed("inbound")
	if err := e.readConnection(); err != nil {
		return err
	}
	pods, err := e.pods(cmd, args)
	if err != nil {
		return err
	}
	var answers []answer
	p, healthy := &page{}, true
	for i, pod := range pods {
		a := answer{PodStatus: pod.PodStatus, Capture: pod.Capture}
		if (e.conn.Inbound || e.to != "") && (pod.Mode == mesh.None || pod.Capture != redirect.Capture{}) {
			a.Connection = new(pod.Capture.Trace(pod.Addresses, e.connectionOf(pod)))
		}
		answers, healthy = append(answers, a), healthy && pod.Problem == ""
		if i > 0 {
			p.line("")
		}
		if err := e.describe(p, pod, a.Connection); err != nil {
			return err
		}
	}
	return e.print(cmd, answers, p, healthy)
}

func (e *explainer) readConnection() (err error) {
	if e.conn.UDP = strings.EqualFold(e.protocol, "udp"); !e.conn.UDP && !strings.EqualFold(e.protocol, "tcp") {
		return fmt.Errorf("--protocol %q is neither tcp nor udp", e.protocol)
	}
	if e.conn.To, err = netip.ParseAddrPort(e.to); err != nil && e.to != "" {
		return fmt.Errorf("--to %q is not an address and a port, such as 10.0.0.1:80 or [fd00::1]:80", e.to)
	}
	if e.conn.From, err = netip.ParseAddr(e.from); err != nil && e.from != "" {
		return fmt.Errorf("--from %q is not an IP address", e.from)
	}
	e.conn.From = e.conn.From.Unmap().WithZone("")
	e.conn.To = netip.AddrPortFrom(e.conn.To.Addr().Unmap().WithZone(""), e.conn.To.Port())
	return nil
}

// connectionOf aims an inbound connection at the pod's address in the source's family.
func (e *explainer) connectionOf(pod agentapi.Explanation) redirect.Connection {
	conn := e.conn
	if conn.Inbound {
		at := slices.IndexFunc(pod.Addresses, func(a netip.Addr) bool { return a.BitLen() == conn.From.BitLen() })
		conn.To = netip.AddrPortFrom(pod.Addresses[max(at, 0)], e.inbound)
	}
	return conn
}

func (e *explainer) pods(cmd *cobra.Command, args []string) (pods []agentapi.Explanation, err error) {
	if e.file != "" {
		pods, err = e.fromFile(cmd)
	} else {
		namespace, name, qualified := strings.Cut(args[0], "/")
		if !qualified {
			namespace, name = e.namespace, args[0]
		}
		var reply agentapi.Reply
		if reply, err = e.ask(agentapi.Request{Op: agentapi.Explain, Sandbox: agentapi.Sandbox{Namespace: namespace, Name: name}}); err == nil {
			pods = append(pods, *reply.Pod)
		}
	}
	for i := range pods {
		if len(pods[i].Addresses) == 0 {
			// These are reserved addresses, which no connection that is asked about will name.
			pods[i].Addresses = []netip.Addr{netip.MustParseAddr("192.0.0.8")}
			if e.conn.To.Addr().Is6() || e.conn.From.Is6() {
				pods[i].Addresses[0] = netip.MustParseAddr("100::8")
				if s := pods[i].Capture.Sidecar; s != nil && !s.DualStack {
					pods[i].Warnings = append(pods[i].Warnings, "this assumes that the pod has only IPv6; for a dual-stack pod, give both addresses to --pod-ip")
				}
			}
		}
	}
	return pods, err
}

func (e *explainer) fromFile(cmd *cobra.Command) (explained []agentapi.Explanation, err error) {
	data, err := readManifest(cmd, e.file)
	if err != nil {
		return nil, err
	}
	pods, namespaces, err := manifest.Pods(data)
	if err == nil && len(pods) == 0 {
		err = errors.New("it holds no Pod and no workload with a pod template")
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", e.file, err)
	}
	for _, pod := range pods {
		pod.Namespace = cmp.Or(pod.Namespace, e.namespace)
		labels := map[string]string{"kubernetes.io/metadata.name": pod.Namespace}
		maps.Copy(labels, namespaces[pod.Namespace])
		maps.Copy(labels, e.namespaceLabels)
		plan, err := e.mesh.Decide(&pod.Pod, labels)
		x := agentapi.Explanation{Capture: plan.Capture, Annotations: pod.Annotations,
			PodStatus: agentapi.PodStatus{Namespace: pod.Namespace, Name: pod.Name, Mode: plan.Mode, Reason: plan.Reason, Warnings: plan.Warnings}}
		if err != nil {
			x.Problem = "the pod would not start: " + strings.ReplaceAll(err.Error(), "\n", "; ")
		}
		ips := slices.Clone(e.podIPs)
		for _, reported := range pod.Status.PodIPs {
			if len(e.podIPs) == 0 {
				ips = append(ips, reported.IP)
			}
		}
		for _, ip := range ips {
			addr, err := netip.ParseAddr(strings.TrimSpace(ip))
			if err != nil {
				return nil, fmt.Errorf("the pod address %q is not an IP address", ip)
			}
			x.Addresses = append(x.Addresses, addr)
		}
		explained = append(explained, x)
	}
	return explained, nil
}

func (e *explainer) describe(p *page, pod agentapi.Explanation, verdict *redirect.Verdict) error {
	heading := fmt.Sprintf("# %q: %s", pod.Namespace+"/"+pod.Name, strings.TrimSpace(string(pod.Mode)+" "+pod.Problem))
	switch e.format {
	case "nftables":
		p.WriteString(heading + "\n" + pod.Capture.Nftables(pod.Addresses))
		return nil
	case "iptables":
		v4, v6, err := pod.Capture.Iptables(pod.Addresses)
		if p.WriteString(heading + "\n" + v4); v6 != "" {
			p.WriteString("# ip6tables\n" + v6)
		}
		return err
	}
	p.line("Pod:\t%s/%s\nMode:\t%s\nBecause:\t%s", pod.Namespace, pod.Name, pod.Mode, pod.Reason)
	if pod.State != "" {
		p.line("State:\t%s", pod.State)
	}
	if pod.Problem != "" {
		p.line("Problem:\t%s", pod.Problem)
	}
	for _, warning := range pod.Warnings {
		p.line("Warning:\t%s", warning)
	}
	if verdict == nil {
		if rules := pod.Capture.Words(pod.Addresses); rules != "" {
			p.WriteString("\n" + rules)
		}
		return nil
	}
	lands := "Lands on"
	if pod.State == agentapi.Uncaptured || pod.State == agentapi.Unknown || pod.State == agentapi.Waiting {
		lands = "Would land on"
	}
	p.line("%s:\t%s", lands, map[uint16]string{0: "its target, directly", 15001: "15001, the proxy's outbound port",
		15006: "15006, the proxy's inbound port", 15053: "15053, the proxy's DNS port"}[verdict.Port])
	p.line("Decided by:\t%s", withValue(verdict.Why, pod))
	if verdict.Rule != "" {
		p.line("Rule:\t%.300s", verdict.Rule)
	}
	return nil
}

// withValue adds its value to the name of an annotation.
func withValue(why string, pod agentapi.Explanation) string {
	value, set := pod.Annotations[why]
	switch {
	case pod.Edited && strings.Contains(why, "istio.io/"):
		return why + ", as it was when the sandbox was made"
	case set:
		return fmt.Sprintf("%s: %.200q", why, value)
	case why == annotation.DNSCapture:
		return "AMBIENT_DNS_CAPTURE, since " + why + " is not set"
	case strings.Contains(why, "istio.io/"):
		return "the default of " + why
	}
	return why
}

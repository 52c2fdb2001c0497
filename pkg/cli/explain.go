package cli

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"istio-cni/pkg/cli/cluster"
	"istio-cni/pkg/cli/explain"
	"istio-cni/pkg/mesh"
	"istio-cni/pkg/rules"
	"istio-cni/pkg/settings"
)

// An Explainer is the part of the explain command that both programs share.
type Explainer struct {
	Output Output
	// To is the value of --to.
	To string

	cmd *cobra.Command

	// These describe the connection. Flags fill conn's user, group and interface.
	conn           rules.Connection
	from, protocol string
	inbound        uint16

	// These say how to judge manifests. The flags in variables can be set in the environment, as the agent's.
	files           fileFlags
	gate            gate
	inFull          bool
	variables       *pflag.FlagSet
	mesh            mesh.Settings
	namespaceLabels map[string]string
	podIPs          []string
}

// NewExplainer defines the command's flags and arguments. targets lists the forms that --to takes.
func NewExplainer(cmd *cobra.Command, targets string) *Explainer {
	e := &Explainer{cmd: cmd, variables: pflag.NewFlagSet("", pflag.ContinueOnError)}
	e.Output.Bind(cmd, "text", JSON, "nftables", "iptables")
	e.files.bind(cmd)
	settings.MeshFlags(e.variables, &e.mesh, true)
	f := cmd.Flags()
	f.AddFlagSet(e.variables)
	e.gate.bind(f)
	f.BoolVar(&e.inFull, "rules", false, "with several workloads, list the rules of each, in place of one line")
	f.StringToStringVar(&e.namespaceLabels, "namespace-labels", nil,
		"labels of the pods' namespace, as key=value; they beat those of a Namespace in the file")
	f.StringSliceVar(&e.podIPs, "pod-ip", nil,
		"addresses of the pods in the file; unset, those in their status, or one of the connection's family")
	f.StringVar(&e.To, "to", "", "trace a connection from the pod to "+targets)
	f.Uint16Var(&e.inbound, "inbound", 0, "trace a connection to this port of the pod")
	f.StringVar(&e.from, "from", "", "source address of the connection")
	f.StringVar(&e.protocol, "protocol", "tcp", "tcp or udp")
	f.Uint32Var(&e.conn.UID, "uid", 0, "user that opens the connection; unset, the application's in the pod's spec")
	f.Uint32Var(&e.conn.GID, "gid", 0, "group that opens the connection; unset, the application's in the pod's spec")
	f.StringVar(&e.conn.Interface, "interface", "",
		"interface that the connection uses; unset, eth0, or lo within the pod")
	cmd.MarkFlagsMutuallyExclusive("to", "inbound")
	cmd.Args = func(_ *cobra.Command, args []string) error { return e.CheckSources(len(args)) }
	return e
}

// CheckSources demands that the pods come from one source: the files, or one of so many others.
func (e *Explainer) CheckSources(others int) error {
	if others+min(len(e.files.names), 1) != 1 {
		return errors.New("give either NAMESPACE/POD or -f FILE")
	}
	if others > 0 && (e.gate != gate{} || e.files.recursive) {
		return errors.New("--expect, --strict and -R are for manifests, so give -f FILE")
	}
	return nil
}

// SplitPod reads NAMESPACE/POD, or a POD in the usual namespace.
func SplitPod(text, usual string) (namespace, name string) {
	namespace, name, qualified := strings.Cut(text, "/")
	if !qualified {
		return usual, text
	}
	return namespace, name
}

// Origin returns all that the flags say of the connection, but for where it goes.
func (e *Explainer) Origin() (rules.Connection, error) {
	conn := e.conn
	conn.UDP = strings.EqualFold(e.protocol, "udp")
	if !conn.UDP && !strings.EqualFold(e.protocol, "tcp") {
		return conn, fmt.Errorf("--protocol %q is neither tcp nor udp", e.protocol)
	}
	from, err := netip.ParseAddr(e.from)
	if err != nil && e.from != "" {
		return conn, fmt.Errorf("--from %q is not an IP address", e.from)
	}
	conn.From = from.Unmap().WithZone("")
	return conn, nil
}

// Connection returns the connection to trace, or nil if there is none. --to must be an address.
func (e *Explainer) Connection() (*rules.Connection, error) {
	conn, err := e.Origin()
	switch {
	case err != nil:
		return nil, err
	case e.cmd.Flags().Changed("inbound"):
		conn.Inbound = true
		conn.To = netip.AddrPortFrom(netip.Addr{}, e.inbound)
		return &conn, nil
	case e.To == "":
		return nil, nil
	}
	to, err := netip.ParseAddrPort(e.To)
	if err != nil {
		return nil, fmt.Errorf("--to %q is not an address and a port, such as 10.0.0.1:80 or [fd00::1]:80", e.To)
	}
	conn.To = netip.AddrPortFrom(to.Addr().Unmap().WithZone(""), to.Port())
	return &conn, nil
}

// OpenedBy has a pod's application open the connection, but for what --uid and --gid say. conn may be nil.
func (e *Explainer) OpenedBy(conn *rules.Connection, application mesh.User) *rules.Connection {
	if conn == nil || conn.Inbound {
		return conn
	}
	opened := *conn
	if !e.cmd.Flags().Changed("uid") {
		opened.UID = application.UID
	}
	if !e.cmd.Flags().Changed("gid") {
		opened.GID = application.GID
	}
	return &opened
}

// Pods prints what the agents know of some pods.
func (e *Explainer) Pods(pods ...cluster.Explained) error {
	conn, err := e.Connection()
	if err != nil {
		return err
	}
	var ends []explain.End
	for _, known := range pods {
		ends = append(ends, explain.NewEnd(known, e.OpenedBy(conn, known.Pod.Application)))
	}
	return e.print(ends)
}

func (e *Explainer) print(ends []explain.End) error {
	texts := make([]string, len(ends))
	for i, end := range ends {
		text, err := rulesOf(end, e.Output.Format)
		if err != nil {
			return err
		}
		texts[i] = text
	}
	write := func(p *Page) {
		if len(ends) > 1 && len(e.files.names) > 0 && e.Output.Format == "text" && !e.inFull && !e.traces() {
			writeWorkloads(p, ends)
			return
		}
		for i, end := range ends {
			p.Gap()
			e.writePod(p, end, texts[i])
		}
	}
	healthy := !slices.ContainsFunc(ends, func(end explain.End) bool { return !end.Healthy() })
	return e.Output.Print(e.cmd, Result{Value: ends, Write: write, Healthy: healthy})
}

// traces reports whether the flags ask where a connection lands.
func (e *Explainer) traces() bool { return e.To != "" || e.cmd.Flags().Changed("inbound") }

// rulesOf spells a pod's rules in an output format.
func rulesOf(end explain.End, format string) (string, error) {
	switch {
	case format == "nftables":
		return end.Capture.Nftables(end.Addresses), nil
	case format == "iptables":
		v4, v6, err := end.Capture.Iptables(end.Addresses)
		if v6 != "" {
			v6 = "# ip6tables\n" + v6
		}
		return v4 + v6, err
	case format == JSON || end.Connection != nil:
		return "", nil
	}
	return end.Capture.Words(end.Addresses), nil
}

func (e *Explainer) writePod(p *Page, end explain.End, rules string) {
	name := end.Namespace + "/" + end.Name
	if e.Output.Format != "text" {
		p.Line("# %q: %s", name, strings.TrimSpace(string(end.Mode)+" "+end.Problem))
		for _, assumption := range end.Assumptions {
			p.Line("# This assumes %s.", assumption)
		}
		p.Block(rules)
		return
	}
	p.Field("Pod", name)
	WriteEnd(p, end)
	WriteLanding(p, end)
	if rules != "" {
		p.Block("\n" + rules)
	}
}

// WriteEnd adds the fields that describe a pod, but for its name.
func WriteEnd(p *Page, end explain.End) {
	p.Field("Template", end.Template)
	p.Field("Mode", string(end.Mode))
	p.Field("Because", end.Reason)
	p.Field("Assuming", end.Assumptions...)
	p.Field("State", string(end.State))
	p.Field("Problem", end.Problem)
	p.Field("Warning", end.Warnings...)
	for _, mistake := range end.Mistakes {
		p.Field("Fix", mistake.Fix)
	}
	p.Field("Exempt", end.Exemptions...)
	p.Field("Caveat", end.Caveats...)
	p.Field("Protection", end.Protection)
	p.Field("Node caveat", end.NodeCaveats...)
}

var landings = map[uint16]string{
	0:                    "its target, directly",
	explain.OutboundPort: "15001, the proxy's outbound port",
	explain.InboundPort:  "15006, the proxy's inbound port",
	explain.DNSPort:      "15053, the proxy's DNS port",
	rules.ResetPort:      "nothing: the connection is reset",
}

// LandsOn is the label of a pod's verdict, which says how sure that is.
func LandsOn(end explain.End) string {
	if end.Certain() {
		return "Lands on"
	}
	return "Would land on"
}

// WriteLanding adds the fields that say where the traced connection lands, if there is one.
func WriteLanding(p *Page, end explain.End) {
	if end.Connection == nil {
		return
	}
	p.Field(LandsOn(end), landings[end.Connection.Port])
	p.Field("Decided by", end.DecidedBy)
	p.Field("Rule", fmt.Sprintf("%.300s", end.Connection.Rule))
}

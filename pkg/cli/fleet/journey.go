package fleet

import (
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"istio-cni/pkg/cli"
	"istio-cni/pkg/cli/cluster"
	"istio-cni/pkg/cli/explain"
	"istio-cni/pkg/mesh"
)

func explainJourney(g *globals, cmd *cobra.Command, explainer *cli.Explainer, namespace, name string) error {
	if format := explainer.Output.Format; format != "text" && format != cli.JSON {
		return errors.New("-o " + format + " lists all of one pod's rules, so leave out --to")
	}
	conn, err := explainer.Origin()
	if err != nil {
		return err
	}
	target, err := explain.ParseTarget(explainer.To, namespace)
	if err != nil {
		return err
	}
	s, client, err := g.connectTo(cmd, namespace, name)
	if err != nil {
		return err
	}
	protocol := "TCP"
	if conn.UDP {
		protocol = "UDP"
	}
	route, err := s.route(explain.ServiceQuery{Target: target, Protocol: protocol, Client: client.IPs})
	if err != nil {
		return err
	}
	servers, err := s.podsOf(&route)
	if err != nil {
		return err
	}
	known, err := s.explain(append([]*cluster.Pod{client}, servers...))
	if err != nil {
		return err
	}
	reached := make([]explain.Reached, len(servers))
	for i, server := range known[1:] {
		reached[i] = explain.Reached{Backend: route.Backends[i], Explained: server}
		reached[i].FromItsNode = client.Spec.HostNetwork && client.Spec.NodeName == servers[i].Spec.NodeName
	}
	opened := explainer.OpenedBy(&conn, mesh.Application(&client.Pod, known[0].Pod.Capture))
	j := explain.Follow(known[0], *opened, route, reached)
	write := func(p *cli.Page) { writeJourney(p, j) }
	return explainer.Output.Print(cmd, cli.Result{Value: j, Write: write, Healthy: j.Healthy})
}

func writeJourney(p *cli.Page, j explain.Journey) {
	p.Field("Client", j.Client.Namespace+"/"+j.Client.Name)
	p.Field("Service", j.Service)
	p.Field("To", j.To.String())
	cli.WriteEnd(p, j.Client)
	cli.WriteLanding(p, j.Client)
	for _, server := range j.Servers {
		p.Gap()
		p.Field("Server", firstFew(server.Pods))
		p.Row("Port:", server.Port)
		cli.WriteEnd(p, server.End)
		if server.HBONE {
			p.Field(cli.LandsOn(server.End), fmt.Sprintf("%d, ztunnel's HBONE port", explain.HBONEPort))
			p.Field("Decided by", "the client's proxy, which tunnels to an ambient pod")
		} else {
			cli.WriteLanding(p, server.End)
		}
	}
	p.Gap()
	p.Field("Note", j.Notes...)
	p.Field("Not seen", j.NotSeen...)
}

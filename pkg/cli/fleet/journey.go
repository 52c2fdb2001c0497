package fleet

import (
	"errors"
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"istio-cni/pkg/cli"
	"istio-cni/pkg/cli/cluster"
	"istio-cni/pkg/cli/explain"
	"istio-cni/pkg/cli/policy"
	"istio-cni/pkg/mesh"
)

func explainJourney(s *session, explainer *cli.Explainer, client *cluster.Pod) error {
	if format := explainer.Output.Format; format != "text" && format != cli.JSON {
		return errors.New("-o " + format + " lists all of one pod's rules, so leave out --to")
	}
	conn, err := explainer.Origin()
	if err != nil {
		return err
	}
	// A target that names no namespace is in the client's.
	s.usual = client.Namespace
	target, err := s.parseTarget(explainer.To)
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
	known, err := s.explainWithMistakes(append([]*cluster.Pod{client}, servers...))
	if err != nil {
		return err
	}
	reached := make([]explain.Reached, len(servers))
	for i, server := range known[1:] {
		reached[i] = explain.Reached{Backend: route.Backends[i], Explained: server}
		reached[i].FromItsNode = client.Spec.HostNetwork && client.Spec.NodeName == servers[i].Spec.NodeName
	}
	opened := explainer.OpenedBy(&conn, mesh.Application(&client.Pod, known[0].Pod.Capture))
	connection := policy.Connection{
		Journey:  explain.Follow(known[0], *opened, route, reached),
		Protocol: corev1.Protocol(protocol), Client: client, Service: route.Service, Servers: servers,
	}
	policies, err := s.readPolicies(connection)
	if err != nil {
		return err
	}
	j := policies.Judge(connection)
	write := func(p *cli.Page) { writeJourney(p, j) }
	return explainer.Output.Print(s.cmd, cli.Result{Value: j, Write: write, Healthy: j.Healthy})
}

func writeJourney(p *cli.Page, j policy.Judged) {
	p.Field("Client", j.Client.Namespace+"/"+j.Client.Name)
	p.Field("Service", j.Service)
	p.Field("To", j.To.String())
	cli.WriteEnd(p, j.Client)
	cli.WriteLanding(p, j.Client)
	for _, server := range j.Servers {
		p.Gap()
		p.Field("Server", p.List(server.Pods))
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
	writePolicies(p, j)
	p.Gap()
	p.Field("Verdict", string(j.Verdict.Outcome)+": "+j.Verdict.Summary)
	for _, cause := range j.Verdict.Causes {
		p.Field("Cause", cause.Problem)
		if len(cause.Pods) > 0 {
			p.Field("Affects", p.List(cause.Pods))
		}
		p.Field("Fix", cause.Fix)
	}
	p.Field("Next", j.Verdict.Next)
}

func writePolicies(p *cli.Page, j policy.Judged) {
	for _, waypoint := range j.Waypoints {
		text := fmt.Sprintf("%s/%s, by the label on the %s", waypoint.Namespace, waypoint.Name, waypoint.LabelOn)
		if waypoint.Unused != "" {
			text += "; not used, since " + waypoint.Unused
		}
		p.Field("Waypoint", text)
	}
	for _, found := range j.Policies {
		p.Field("Policy", fmt.Sprintf("%s (%s, %s) selects the %s",
			found.Ref, found.Setting, found.Scope, strings.Join(found.Selects, " and the ")))
	}
	if len(j.Policies) == 0 {
		p.Field("Policy", "none that could be read selects either end")
	}
	p.Field("Note", j.Notes...)
	p.Field("Not checked", j.NotChecked...)
}

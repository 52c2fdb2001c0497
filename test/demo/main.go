// Command demo adds the pods of deploy/examples to a private node, and shows where their
// connections land. Run it with make demo.
package main

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"os"
	"strings"
	"text/tabwriter"
	"time"

	"sigs.k8s.io/yaml"

	. "istio-cni/test/internal/fixture"
)

const network = `{
  "cniVersion": "1.0.0",
  "name": "pods",
  "plugins": [
    {"type": "bridge", "bridge": "cni0", "isDefaultGateway": true, "ipam": {"type": "host-local", "subnet": "10.245.0.0/24"}}
  ]
}`

func main() { Main(demo) }

func demo(t T) int {
	fmt.Println("Starting etcd, kube-apiserver and the agent in private namespaces...")
	n := StartCluster(t, WithoutControllers).NewNode(t)
	tools := Repo(".tools/bin")
	// libcni and host-local keep their state in /var/lib/cni.
	Overlay(t, "/var/lib")
	Write(t, n.Conflist, network)
	n.StartAgent()
	n.StartZtunnel()

	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	rows := "\nEXAMPLE\tPOD\tOUTBOUND\tINBOUND\tFROM THE NODE\tADD, WHOLE CHAIN\n"
	for _, example := range []struct {
		name string
		want Mode
	}{{"sidecar", Sidecar}, {"ambient", Ambient}, {"plain", Free}, {"excluded", Free}} {
		pod := create(n, Repo("deploy/examples/"+example.name+".yaml")).NewSandbox()
		took := add(pod, tools)
		probe := pod.Run().Probe(4, map[Mode]Owner{Sidecar: Envoy, Ambient: Ztunnel}[example.want])
		got := probe.Mode()
		probe.Close()
		Must(t, Expect(got == example.want, "%s: connections land on %q, want %q", pod, got, example.want))
		rows += fmt.Sprintf("%s\t%s\t%s\t%d ms\n", example.name, pod, strings.Join(got[:], "\t"), took.Milliseconds())
	}
	_, err := table.Write([]byte(rows))
	Must(t, err)
	Must(t, table.Flush())
	fmt.Println("\nThe packets are real. The listeners on 15001 and 15006 are stand-ins for Envoy and ztunnel.")

	for _, command := range []string{"status", "explain default/cart --to 10.96.0.10:5432"} {
		out := n.Operator(strings.Fields(command)...)
		Must(t, Expect(out.Status == 0, "install-cni %s: %s%s", command, out.Stdout, out.Stderr))
		fmt.Printf("\n$ install-cni %s\n%s", command, out.Stdout)
	}
	return 0
}

// create puts a file's objects into the cluster. Its pod comes last.
func create(n *Node, file string) *Pod {
	var object Object
	for document := range strings.SplitSeq(Read(file), "\n---\n") {
		object = nil
		if Must(n.T, yaml.Unmarshal([]byte(document), &object)); object["kind"] == "Namespace" {
			n.API(n.T, "POST", "/api/v1/namespaces", object)
		}
	}
	return n.Schedule(object["metadata"].(Object)["namespace"].(string), object)
}

// add runs the chain of bridge, host-local and istio-cni with cnitool.
func add(p *Pod, tools string) time.Duration {
	n := p.Node
	out := Command(n.NS, Env{"NETCONFPATH": n.ConfDir, "CNI_PATH": tools + ":" + n.BinDir, "CNI_ARGS": p.Args()}, "", tools+"/cnitool", "add", "pods", p.Netns)
	var result struct {
		IPs []struct{ Address netip.Prefix }
	}
	Must(n.T, Expect(out.Status == 0 && json.Unmarshal([]byte(out.Stdout), &result) == nil, "cnitool: %s%s", out.Stdout, out.Stderr))
	p.IPs = []netip.Addr{result.IPs[0].Address.Addr()}
	return out.Took
}

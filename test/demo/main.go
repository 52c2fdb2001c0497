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
    {
      "type": "bridge",
      "bridge": "cni0",
      "isDefaultGateway": true,
      "ipam": {"type": "host-local", "subnet": "10.245.0.0/24"}
    }
  ]
}`

// An example is a file of deploy/examples, and where its pod's connections must land.
type example struct {
	name  string
	want  Mode
	proxy Owner
}

var examples = []example{
	{name: "sidecar", want: Sidecar, proxy: Envoy},
	{name: "ambient", want: Ambient, proxy: Ztunnel},
	{name: "plain", want: Free},
	{name: "excluded", want: Free},
}

func main() { Main(demo) }

func demo(t T) int {
	fmt.Println("Starting etcd, kube-apiserver and the agent in private namespaces...")
	n := StartCluster(t, WithoutControllers).NewNode(t)
	// libcni and host-local keep their state in /var/lib/cni.
	Overlay(t, "/var/lib")
	Write(t, n.Conflist, network)
	n.StartAgent()
	n.StartZtunnel()

	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	rows := "\nEXAMPLE\tPOD\tOUTBOUND\tINBOUND\tFROM THE NODE\tADD, WHOLE CHAIN\n"
	for _, e := range examples {
		rows += e.run(n)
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

// run starts the example's pod, makes its connections, and returns its row of the table.
func (e example) run(n *Node) string {
	pod := create(n, Repo("deploy/examples/"+e.name+".yaml")).NewSandbox()
	took := add(pod)
	probe := pod.Run().Probe(4, e.proxy)
	got := probe.Mode()
	probe.Close()
	Must(n.T, Expect(got == e.want, "%s: connections land on %q, want %q", pod, got, e.want))
	return fmt.Sprintf("%s\t%s\t%s\t%d ms\n", e.name, pod, strings.Join(got[:], "\t"), took.Milliseconds())
}

// create puts a file's objects into the cluster. Its pod comes last.
func create(n *Node, file string) *Pod {
	var object Object
	for document := range strings.SplitSeq(Read(file), "\n---\n") {
		object = nil
		Must(n.T, yaml.Unmarshal([]byte(document), &object))
		if object["kind"] == "Namespace" {
			n.API(n.T, "POST", "/api/v1/namespaces", object)
		}
	}
	return n.Schedule(object["metadata"].(Object)["namespace"].(string), object)
}

// add runs the chain of bridge, host-local and istio-cni with cnitool.
func add(p *Pod) time.Duration {
	n := p.Node
	tools := Repo(".tools/bin")
	env := Env{"NETCONFPATH": n.ConfDir, "CNI_PATH": tools + ":" + n.BinDir, "CNI_ARGS": p.Args()}
	out := Command(n.NS, env, "", tools+"/cnitool", "add", "pods", p.Netns)
	var result struct {
		IPs []struct{ Address netip.Prefix }
	}
	err := json.Unmarshal([]byte(out.Stdout), &result)
	Must(n.T, Expect(out.Status == 0 && err == nil, "cnitool: %s%s", out.Stdout, out.Stderr))
	p.IPs = []netip.Addr{result.IPs[0].Address.Addr()}
	return out.Took
}

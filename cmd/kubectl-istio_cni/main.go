// Command kubectl-istio_cni is the kubectl plugin: kubectl runs it for "kubectl istio-cni".
package main

import (
	"os"

	"istio-cni/pkg/cli/fleet"
)

func main() { os.Exit(fleet.Main()) }

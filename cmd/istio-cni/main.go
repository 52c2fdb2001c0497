// Command istio-cni is the CNI plugin.
package main

import (
	"os"

	"istio-cni/pkg/plugin"
)

func main() { os.Exit(plugin.Main()) }

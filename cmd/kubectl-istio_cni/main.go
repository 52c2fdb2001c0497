// Command kubectl-istio_cni is the kubectl plugin: kubectl runs it for "kubectl istio-cni".
package main

import (
	"context"
	"os"
	"os/signal"
	"syscall"

	"k8s.io/klog/v2"

	"istio-cni/internal/program/cli"
	"istio-cni/internal/program/fleet"
)

func main() {
	// client-go would log what servers send it, unescaped. Its errors are returned to us as well.
	klog.SetLogger(klog.Logger{})
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	// A second signal ends the program, even while it waits for standard input.
	context.AfterFunc(ctx, stop)
	root := fleet.Command()
	root.SetContext(ctx)
	os.Exit(cli.Execute(root))
}

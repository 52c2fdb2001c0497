// Package nodeagent is the program that runs on each node. It brings each pod to its plan, and reports
// the outcome.
//
// Everything that can matter to a pod wakes it: the plugin, the API server, the kernel, ztunnel and the
// sweep. Each ends in reconciler.converge, which takes the steps that decide.Next asks for. Work is
// serial for a pod and parallel across pods.
//
// The parts, in the order in which an ADD meets them:
//
//	server      answers the plugin, and the NRI gate        server.go, verbs.go, gate.go
//	podTable    holds each pod, and its lock                pods.go
//	planner     says what a pod should have                 plan.go
//	reconciler  finds the sandbox, and takes the steps      reconciler.go, actions.go
//	reporter    logs, Events, the annotation, the history   reporter.go
//
// Beside them:
//
//	scheduler   runs the pods that have been woken          scheduler.go, sweep.go
//	probeRule   the node's rule for health probes           probes.go
//	operator    status, explain, report, bundle, doctor     operator.go, examine.go
//	health      /healthz and /readyz                        health.go
//	agent       wires them up, starts and stops             agent.go, start.go, exit.go
package nodeagent

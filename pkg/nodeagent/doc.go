// Package nodeagent is the program that runs on each node. It keeps each pod as planned, and reports the outcome.
//
// It has five parts. agent.go makes each with its dependencies.
//
//	lifecycle   The agent's phase, its goroutines, its start and its exit:
//	            lifecycle.go, phase.go, background.go, daemonset.go, taint.go, exit.go, exitfacts.go
//	queue       When each pod is synced, and how many at once: queue.go
//	reconciler  The pods, and all of their state (pod.go). Its entries are in reconciler.go, admit.go, del.go,
//	            sweep.go, inspection.go and handback.go. Its steps are in locate.go, plan.go, actions.go,
//	            outcome.go and patches.go. plugincalls.go notices a runtime that never calls the plugin
//	reporter    The log, Events, metrics and the history: reporter.go, gaps.go, metrics.go
//	server      The plugin's socket, the NRI gate and HTTP: server.go, gate.go, http.go, httplimit.go, health.go
//
// machine.go and probes.go are the node's kernel as the parts use it. uninstaller.go is another program: the
// DaemonSet that cleans a node whose agent is dead.
//
// The reconciler has two main entries. The server calls admit while the runtime waits for an answer, and the
// queue calls sync for everything else. Both end in converge, which takes the steps that decide.Next asks for.
// Work is serial for one pod, and parallel across pods.
//
// docs/architecture.md follows one ADD, and gives the order of the locks and of the timeouts.
package nodeagent

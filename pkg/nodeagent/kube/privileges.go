package kube

import (
	"slices"
	"strings"
)

// privileges is the part of a pod that says what its containers may do, and how long they may take to stop.
type privileges struct {
	Spec struct {
		InitContainers, Containers, EphemeralContainers []containerPrivileges
		TerminationGracePeriodSeconds                   int64
	}
}

type containerPrivileges struct {
	SecurityContext struct {
		Privileged   bool
		Capabilities struct{ Add []string }
	}
}

// hasNetAdmin reports whether any container may change the pod's rules.
func (p privileges) hasNetAdmin() bool {
	containers := slices.Concat(p.Spec.InitContainers, p.Spec.Containers, p.Spec.EphemeralContainers)
	return slices.ContainsFunc(containers, func(c containerPrivileges) bool {
		return c.SecurityContext.Privileged || slices.ContainsFunc(c.SecurityContext.Capabilities.Add, grantsNetAdmin)
	})
}

// grantsNetAdmin takes each spelling that a runtime does.
func grantsNetAdmin(capability string) bool {
	name := strings.TrimPrefix(strings.ToUpper(capability), "CAP_")
	return name == "NET_ADMIN" || name == "ALL"
}

package mesh

import (
	"slices"
	"strings"
)

// IsSandboxedRuntime reports whether a runtime class or its handler is named for gVisor or Kata.
// Their network stacks are outside the kernel that holds our rules.
func IsSandboxedRuntime(name string) bool {
	name = strings.ToLower(name)
	return slices.ContainsFunc([]string{"gvisor", "runsc", "kata"}, func(word string) bool {
		return strings.Contains(name, word)
	})
}

package fleet

import (
	"context"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"istio-cni/pkg/cli"
	"istio-cni/pkg/cli/cluster"
)

const (
	// completerName is the program that kubectl runs to complete this plugin's arguments. It is a link to the plugin.
	completerName = "kubectl_complete-istio_cni"
	// completionTimeout keeps a cluster that does not answer from freezing the shell.
	completionTimeout = 5 * time.Second
)

// addCompletions completes those of the flags that a command defines itself.
func (g *globals) addCompletions(cmd *cobra.Command) {
	completions := map[string]cobra.CompletionFunc{
		"namespace":       g.completing(namesOf("namespaces")),
		"istio-namespace": g.completing(namesOf("namespaces")),
		"node":            g.completing(namesOf("nodes")),
		"context":         g.completeContexts,
	}
	if output := outputOf(cmd); output != nil {
		completions["output"] = func(_ *cobra.Command, _ []string, typed string) ([]string, cobra.ShellCompDirective) {
			return offer(output.Formats(), typed)
		}
	}
	for name, complete := range completions {
		if cmd.Flags().Lookup(name) != nil || cmd.PersistentFlags().Lookup(name) != nil {
			// This fails only for an inherited flag, which has its function already.
			_ = cmd.RegisterFlagCompletionFunc(name, complete)
		}
	}
}

// completing offers what candidates returns. Errors offer nothing, since a shell has no place for them.
func (g *globals) completing(candidates func(s *session, typed string) []string) cobra.CompletionFunc {
	return func(cmd *cobra.Command, _ []string, typed string) ([]string, cobra.ShellCompDirective) {
		ctx, cancel := context.WithTimeout(cmd.Root().Context(), completionTimeout)
		defer cancel()
		s, err := g.newSession(ctx, cmd)
		if err != nil {
			return offer(nil, typed)
		}
		return offer(candidates(s, typed), typed)
	}
}

func (g *globals) completeContexts(_ *cobra.Command, _ []string, typed string) ([]string, cobra.ShellCompDirective) {
	// A kubeconfig that cannot be read has no contexts.
	config, _ := g.kubectl.ToRawKubeConfigLoader().RawConfig()
	return offer(slices.Sorted(maps.Keys(config.Contexts)), typed)
}

func offer(candidates []string, typed string) (matches []string, directive cobra.ShellCompDirective) {
	directive = cobra.ShellCompDirectiveNoFileComp
	for _, candidate := range candidates {
		if strings.HasPrefix(candidate, typed) {
			matches = append(matches, cli.EscapeLine(candidate))
		}
	}
	if len(matches) == 1 && strings.LastIndexAny(matches[0], "/=") == len(matches[0])-1 {
		directive |= cobra.ShellCompDirectiveNoSpace
	}
	return matches, directive
}

func namesOf(resource string) func(*session, string) []string {
	return func(s *session, _ string) []string {
		return s.names(query{group: coreGroup, resource: resource}, "", "")
	}
}

// podArguments returns the candidates for an argument that resolve takes.
func podArguments(s *session, typed string) []string {
	pods := query{group: coreGroup, resource: "pods", namespace: s.usual}
	first, _, qualified := strings.Cut(typed, "/")
	if !qualified {
		types := []string{"pod/", "deployment/", "statefulset/", "daemonset/", "replicaset/", "job/", "cronjob/"}
		return slices.Concat(s.names(pods, "", ""), types, s.names(query{group: coreGroup, resource: "namespaces"}, "", "/"))
	}
	var names []string
	if resource, isType := s.resourceFor(first); isType {
		names = s.names(queryFor(resource, s.usual), first+"/", "")
	}
	pods.namespace = first
	return append(names, s.names(pods, first+"/", "")...)
}

// names returns none if the objects cannot be listed.
func (s *session) names(q query, prefix, suffix string) (names []string) {
	q.accept = onlyMetadata
	objects, _ := list[cluster.Object](s.ctx, s.api, q, nil)
	for _, object := range objects {
		names = append(names, prefix+object.Name+suffix)
	}
	return names
}

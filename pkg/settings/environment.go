package settings

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/pflag"
)

// variable returns the name of a flag's variable.
func variable(flag string) string { return strings.ToUpper(strings.ReplaceAll(flag, "-", "_")) }

// otherSpellings are variables of Istio's chart, and of the container runtime.
var otherSpellings = map[string]string{
	"ISTIO_OWNED_CNI_CONFIG_FILENAME": "ISTIO_OWNED_CNI_CONF_FILENAME",
	"POD_NAME":                        "HOSTNAME",
	"NODE_NAME":                       "REPAIR_NODE_NAME",
}

// A Lookup returns a variable's value, as os.LookupEnv does.
type Lookup func(name string) (value string, isSet bool)

// FromEnvironment is FromVariables for this process's own variables.
func FromEnvironment(f *pflag.FlagSet) error { return errors.Join(FromVariables(f, os.LookupEnv)...) }

// FromVariables gives each flag that was not on the command line its variable's value, and returns an error for
// each value that is refused. An empty variable counts as unset, except that an empty list of namespaces excludes none.
func FromVariables(f *pflag.FlagSet, lookup Lookup) (refused []error) {
	f.VisitAll(func(flag *pflag.Flag) {
		if flag.Changed || flag.Name == "help" || flag.Name == "version" {
			return
		}
		name, value, isSet := variableOf(flag, lookup)
		if !isSet {
			return
		}
		if err := flag.Value.Set(value); err != nil {
			refused = append(refused, fmt.Errorf("%s=%.200q: %w", name, value, err))
		}
	})
	return refused
}

// IsVariable reports whether one of the flags reads a variable, under either of its spellings.
func IsVariable(f *pflag.FlagSet, name string) (found bool) {
	f.VisitAll(func(flag *pflag.Flag) {
		own := variable(flag.Name)
		found = found || name == own || name == otherSpellings[own]
	})
	return found
}

func variableOf(flag *pflag.Flag, lookup Lookup) (name, value string, isSet bool) {
	name = variable(flag.Name)
	value, isSet = lookup(name)
	if other := otherSpellings[name]; other != "" && value == "" {
		name = other
		value, isSet = lookup(name)
	}
	if flag.Value.Type() != "yaml" {
		value = strings.TrimSpace(value)
	}
	// Kubernetes sets HEALTH_PORT to a URL if the namespace has a Service named health.
	isServiceLink := strings.HasPrefix(value, "tcp://")
	isBlank := value == "" && flag.Name != "exclude-namespaces"
	return name, value, isSet && !isServiceLink && !isBlank
}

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

// FromEnvironment gives each flag that was not on the command line its variable's value. An empty
// variable counts as unset, except that an empty list of namespaces excludes none.
func FromEnvironment(f *pflag.FlagSet) (failures error) {
	f.VisitAll(func(flag *pflag.Flag) {
		if flag.Changed || flag.Name == "help" || flag.Name == "version" {
			return
		}
		name, value, isSet := lookUp(flag)
		if !isSet {
			return
		}
		if err := flag.Value.Set(value); err != nil {
			failures = errors.Join(failures, fmt.Errorf("%s=%q: %w", name, value, err))
		}
	})
	return failures
}

func lookUp(flag *pflag.Flag) (name, value string, isSet bool) {
	name = variable(flag.Name)
	if other := otherSpellings[name]; other != "" && os.Getenv(name) == "" {
		name = other
	}
	value, isSet = os.LookupEnv(name)
	if flag.Value.Type() != "yaml" {
		value = strings.TrimSpace(value)
	}
	// Kubernetes sets HEALTH_PORT to a URL if the namespace has a Service named health.
	isServiceLink := strings.HasPrefix(value, "tcp://")
	isBlank := value == "" && flag.Name != "exclude-namespaces"
	return name, value, isSet && !isServiceLink && !isBlank
}

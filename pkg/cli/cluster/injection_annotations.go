package cluster

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"sigs.k8s.io/yaml"

	"istio-cni/pkg/annotation"
	"istio-cni/pkg/mesh"
)

// injectorSyntax holds the annotations that Istio's injector validates. Our agent accepts more forms than these,
// but never sees a pod that the injector has denied. The injector leaves includeOutboundPorts and the lists of
// virtual interfaces unchecked.
var injectorSyntax = map[string]func(value string) error{
	annotation.InterceptionMode:        checkInterceptionMode,
	annotation.IncludeOutboundIPRanges: orStar(listOf(checkRange)),
	annotation.ExcludeOutboundIPRanges: listOf(checkRange),
	annotation.IncludeInboundPorts:     orStar(listOf(checkPort)),
	annotation.ExcludeInboundPorts:     listOf(checkPort),
	annotation.ExcludeOutboundPorts:    listOf(checkPort),
	annotation.ExcludeInterfaces:       checkInterfaceNames,

	"status.sidecar.istio.io/port":                          checkStatusPort,
	"readiness.status.sidecar.istio.io/applicationPorts":    orStar(listOf(checkPort)),
	"readiness.status.sidecar.istio.io/initialDelaySeconds": checkCount,
	"readiness.status.sidecar.istio.io/periodSeconds":       checkCount,
	"readiness.status.sidecar.istio.io/failureThreshold":    checkCount,
	"prometheus.istio.io/merge-metrics":                     checkBoolean,
	proxyConfigAnnotation:                                   checkMapping,
}

// InjectorRefusal returns why the injector would deny the pod for its annotations, or nil.
func InjectorRefusal(pod *mesh.Pod) error {
	var errs []error
	for _, key := range slices.Sorted(maps.Keys(injectorSyntax)) {
		if value, set := pod.Annotations[key]; set {
			if err := injectorSyntax[key](value); err != nil {
				errs = append(errs, fmt.Errorf("%s=%.200q, which Istio's injector refuses: %w", key, value, err))
			}
		}
	}
	return errors.Join(errs...)
}

// listOf checks each item of a list, which may be empty as a whole.
func listOf(checkItem func(string) error) func(string) error {
	return func(list string) error {
		if list == "" {
			return nil
		}
		for item := range strings.SplitSeq(list, ",") {
			if strings.TrimSpace(item) == "" {
				return errors.New("it has an empty item")
			}
			if err := checkItem(item); err != nil {
				return err
			}
		}
		return nil
	}
}

// orStar also takes * as the whole value.
func orStar(check func(string) error) func(string) error {
	return func(value string) error {
		if value == "*" {
			return nil
		}
		return check(value)
	}
}

func checkInterceptionMode(mode string) error {
	if !slices.Contains([]string{"REDIRECT", "TPROXY", "NONE"}, mode) {
		return errors.New("write REDIRECT, TPROXY or NONE, in capitals")
	}
	return nil
}

func checkRange(item string) error {
	if item != strings.TrimSpace(item) {
		return errors.New("remove the spaces")
	}
	if addr, err := netip.ParseAddr(item); err == nil {
		return fmt.Errorf("it has a bare address; write %s", netip.PrefixFrom(addr, addr.BitLen()))
	}
	if _, err := netip.ParsePrefix(item); err != nil {
		return fmt.Errorf("%.60q is not an address range", item)
	}
	return nil
}

// checkPort allows spaces around a port, as the injector does.
func checkPort(item string) error {
	if strings.Contains(item, "-") {
		return errors.New("it has a port range; list each port")
	}
	if _, err := strconv.ParseUint(strings.TrimSpace(item), 10, 16); err != nil {
		return fmt.Errorf("%.60q is not a port", item)
	}
	return nil
}

func checkStatusPort(value string) error {
	if _, err := strconv.ParseUint(strings.TrimSpace(value), 10, 16); err != nil {
		return errors.New("it is not one port")
	}
	return nil
}

var plainInterfaceName = regexp.MustCompile(`^[\w.@-]{1,15}$`)

func checkInterfaceNames(list string) error {
	return listOf(func(item string) error {
		if !plainInterfaceName.MatchString(strings.TrimSpace(item)) {
			return fmt.Errorf("%.60q is not the name of one interface", item)
		}
		return nil
	})(list)
}

func checkCount(value string) error {
	if _, err := strconv.ParseUint(value, 10, 32); err != nil {
		return errors.New("it is not a whole number")
	}
	return nil
}

func checkBoolean(value string) error {
	if _, err := strconv.ParseBool(value); err != nil {
		return errors.New("it is neither true nor false")
	}
	return nil
}

// checkMapping leaves the fields unchecked, since they differ among Istio's releases.
func checkMapping(value string) error {
	var fields map[string]json.RawMessage
	if yaml.Unmarshal([]byte(value), &fields) != nil {
		return errors.New("it is not a YAML mapping")
	}
	return nil
}

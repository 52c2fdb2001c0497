// Package plugin is the CNI plugin. It hands each sandbox to the node's agent. When no agent
// answers, it asks the API server and captures sidecar pods itself.
//
// Starting the process is most of its run time, so it links no Kubernetes library.
package plugin

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/containernetworking/cni/pkg/skel"
	"github.com/containernetworking/cni/pkg/types"
	cniversion "github.com/containernetworking/cni/pkg/version"
	"golang.org/x/sys/unix"

	"istio-cni/pkg/agentapi"
)

// Main runs the verb in the environment, and returns the exit status.
func Main() int {
	// skel's test for the host's namespace comes after the verb has run, and would fail a DEL. Ours comes first.
	_ = os.Setenv("CNI_NETNS_OVERRIDE", "1")
	input, failure := limitStdin()
	if failure == nil {
		failure = skel.PluginMainFuncsWithError(skel.CNIFuncs{
			Add:    verb((*call).add),
			Check:  verb((*call).check),
			GC:     verb((*call).gc),
			Status: verb(func(*call) error { return nil }),
			Del:    del,
		}, cniversion.All, "istio-cni "+agentapi.Version)
	}
	if failure == nil {
		return 0
	}
	report := struct {
		CNIVersion string `json:"cniVersion"`
		*types.Error
	}{cniversion.Current(), failure}
	if v, err := new(cniversion.ConfigDecoder).Decode(input); err == nil {
		report.CNIVersion = v
	}
	out := json.NewEncoder(os.Stdout)
	out.SetEscapeHTML(false)
	_ = out.Encode(report)
	return 1
}

// limitStdin reads the config, up to its limit, and puts it back for skel, which would read without one.
func limitStdin() ([]byte, *types.Error) {
	if command := os.Getenv("CNI_COMMAND"); command == "" || command == "VERSION" {
		return nil, nil
	}
	input, err := io.ReadAll(io.LimitReader(os.Stdin, agentapi.MaxConfigSize+1))
	if len(input) > agentapi.MaxConfigSize {
		return nil, fail(types.ErrInvalidNetworkConfig,
			"the network config is larger than the limit of %d bytes", agentapi.MaxConfigSize)
	}
	fd, createErr := unix.MemfdCreate("config", unix.MFD_CLOEXEC)
	err = errors.Join(err, createErr)
	if err == nil {
		os.Stdin = os.NewFile(uintptr(fd), "config")
		_, err = os.Stdin.WriteAt(input, 0)
	}
	if err != nil {
		return nil, fail(types.ErrIOFailure, "reading the network config: %v", err)
	}
	return input, nil
}

func fail(code uint, format string, args ...any) *types.Error {
	return types.NewError(code, fmt.Sprintf(format, args...), "")
}

func verb(run func(*call) error) func(*skel.CmdArgs) error {
	return func(args *skel.CmdArgs) error {
		c, err := parse(args)
		if err == nil {
			err = run(c)
		}
		if err != nil && !c.agentKnows {
			c.log(fmt.Sprintf("%s failed: %v", os.Getenv("CNI_COMMAND"), err))
		}
		return err
	}
}

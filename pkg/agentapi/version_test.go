package agentapi

import (
	"runtime/debug"
	"testing"
)

func TestAPlainBuildIsNamedForItsCommit(t *testing.T) {
	commit := debug.BuildSetting{Key: "vcs.revision", Value: "0123456789abcdef0123456789abcdef01234567"}
	for want, settings := range map[string][]debug.BuildSetting{
		"dev":                {{Key: "GOOS", Value: "linux"}},
		"0123456789ab":       {commit, {Key: "vcs.modified", Value: "false"}},
		"0123456789ab-dirty": {commit, {Key: "vcs.modified", Value: "true"}},
	} {
		got := fromBuild(settings)
		if got != want {
			t.Errorf("%v gives %q, want %q", settings, got, want)
		}
	}
}

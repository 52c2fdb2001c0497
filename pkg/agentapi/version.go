package agentapi

import (
	"runtime/debug"
	"strings"
)

const (
	unknown      = "dev"
	commitDigits = 12
)

// Version is set by the Makefile. After a plain go build, it is the commit that was built.
var Version string

func init() {
	if Version != "" {
		return
	}
	Version = unknown
	info, ok := debug.ReadBuildInfo()
	if ok {
		Version = fromBuild(info.Settings)
	}
}

// fromBuild names the commit that the go command recorded. It records none outside a clone, or with -buildvcs=false.
func fromBuild(settings []debug.BuildSetting) string {
	commit, suffix := unknown, ""
	for _, setting := range settings {
		switch {
		case setting.Key == "vcs.revision":
			commit = setting.Value[:min(len(setting.Value), commitDigits)]
		case setting.Key == "vcs.modified" && setting.Value == "true":
			suffix = "-dirty"
		}
	}
	return commit + suffix
}

// ImageRepository returns an image's name without its tag and digest. A registry's port is no tag.
func ImageRepository(image string) string {
	image, _, _ = strings.Cut(image, "@")
	if colon := strings.LastIndex(image, ":"); colon > strings.LastIndex(image, "/") {
		return image[:colon]
	}
	return image
}

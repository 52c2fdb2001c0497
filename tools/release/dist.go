package main

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
)

// The programs.
const (
	agentName  = "install-cni"
	pluginName = "istio-cni"
	clientName = "kubectl-istio_cni"
	// kubectl runs this link to the plugin to complete its arguments.
	completerName = "kubectl_complete-istio_cni"
)

// client returns the name of the kubectl plugin's file.
func (p platform) client() string {
	if p.os == "windows" {
		return clientName + ".exe"
	}
	return clientName
}

// dist writes the whole release. It touches dist/ only once every file is made.
func (r *release) dist() error {
	image, err := r.buildImage()
	if err != nil {
		return err
	}
	files := []file{image.archive}
	var failures error
	keep := func(f file, err error) file {
		files = append(files, f)
		failures = errors.Join(failures, err)
		return f
	}
	for _, p := range r.linux() {
		keep(r.nodeArchive(p))
	}
	clients := map[platform]file{}
	for _, p := range r.platforms {
		clients[p] = keep(r.clientArchive(p))
	}
	keep(r.chart())
	keep(dashboard())
	keep(r.billOfMaterials(image))
	if failures != nil {
		return failures
	}
	files = append(files, r.krewManifest(clients))
	slices.SortFunc(files, func(a, b file) int { return strings.Compare(a.name, b.name) })
	return r.publish(image, append(files, checksums(files)))
}

func (r *release) nodeArchive(p platform) (file, error) {
	a := newArchive(r.time)
	a.copy(p.program(agentName), agentName, executable)
	a.copy(p.program(pluginName), pluginName, executable)
	a.addNotices(noticesName)
	a.copy("README.md", "README.md", text)
	a.copy("CHANGELOG.md", "CHANGELOG.md", text)
	a.copy("SECURITY.md", "SECURITY.md", text)
	a.copyTree("docs", "docs")
	data, err := a.tarGz()
	return file{name: fmt.Sprintf("istio-cni-%s-%s.tar.gz", r.version, p), data: data}, err
}

func (r *release) clientArchive(p platform) (file, error) {
	a := newArchive(r.time)
	a.copy(p.program(p.client()), p.client(), executable)
	a.addNotices(noticesName)
	encode, extension := a.tarGz, "tar.gz"
	if p.os == "windows" {
		encode, extension = a.zip, "zip"
	} else {
		a.add(file{name: completerName, mode: symlink, link: clientName})
	}
	data, err := encode()
	return file{name: fmt.Sprintf("%s-%s-%s.%s", clientName, r.version, p, extension), data: data}, err
}

// chart does the work of helm package, whose output depends on the time and on Helm's version.
func (r *release) chart() (file, error) {
	a := newArchive(r.time)
	a.copyTree("deploy/charts/istio-cni", "istio-cni")
	metadata := a.files["istio-cni/Chart.yaml"]
	for key, value := range map[string]string{"version": r.semver, "appVersion": r.version, "  istio-cni/hub": r.hub} {
		line := regexp.MustCompile(`(?m)^` + key + `:.*$`)
		if !line.Match(metadata.data) {
			return file{}, fmt.Errorf("the chart's Chart.yaml has no line that starts with %q", key)
		}
		metadata.data = line.ReplaceAllLiteral(metadata.data, fmt.Appendf(nil, "%s: %q", key, value))
	}
	a.add(metadata)
	data, err := a.tarGz()
	return file{name: "istio-cni-" + r.semver + ".tgz", data: data}, err
}

func dashboard() (file, error) {
	data, err := os.ReadFile("deploy/grafana/istio-cni.json")
	return file{name: "istio-cni-dashboard.json", data: data}, err
}

const krewHead = `apiVersion: krew.googlecontainertools.github.com/v1alpha2
kind: Plugin
metadata:
  name: istio-cni
spec:
  version: %q
  shortDescription: Show whether Istio's mesh pods are captured
  description: |
    Asks the istio-cni agent on each node whether its mesh pods are captured,
    and if not, why. It only reads, and it needs no exec into any pod.
  platforms:
`

const krewPlatform = `    - selector:
        matchLabels: {os: %s, arch: %s}
      uri: %q
      sha256: %q
      bin: %s
`

// krewManifest has the plugin's name, as krew demands.
func (r *release) krewManifest(clients map[platform]file) file {
	data := fmt.Appendf(nil, krewHead, "v"+r.semver)
	for _, p := range r.platforms {
		uri := clients[p].name
		if r.url != "" {
			uri = strings.TrimSuffix(r.url, "/") + "/" + uri
		}
		data = fmt.Appendf(data, krewPlatform, p.os, p.arch, uri, sum(clients[p].data), p.client())
	}
	return file{name: "istio-cni.yaml", data: data}
}

func checksums(files []file) file {
	var out bytes.Buffer
	for _, f := range files {
		fmt.Fprintf(&out, "%s  %s\n", sum(f.data), f.name)
	}
	return file{name: "SHA256SUMS", data: out.Bytes()}
}

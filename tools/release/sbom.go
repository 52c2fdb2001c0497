package main

import (
	"bytes"
	"debug/buildinfo"
	"encoding/json"
	"fmt"
	"net/url"
	"os"
	"slices"
	"strings"
	"time"
)

// A bom is a bill of materials in the form of CycloneDX 1.5.
type bom struct {
	Format      string `json:"bomFormat"`
	SpecVersion string `json:"specVersion"`
	Serial      string `json:"serialNumber"`
	Version     int    `json:"version"`
	Metadata    struct {
		Timestamp time.Time `json:"timestamp"`
		Component component `json:"component"`
	} `json:"metadata"`
	Components   []component  `json:"components"`
	Dependencies []dependency `json:"dependencies"`
}

type component struct {
	Ref     string `json:"bom-ref"`
	Type    string `json:"type"`
	Name    string `json:"name"`
	Version string `json:"version"`
	PURL    string `json:"purl,omitempty"`
	Hashes  []hash `json:"hashes,omitempty"`
}

type hash struct {
	Algorithm string `json:"alg"`
	Content   string `json:"content"`
}

type dependency struct {
	Ref       string   `json:"ref"`
	DependsOn []string `json:"dependsOn"`
}

// add lists a component once, as a part of each owner that is given for it.
func (b *bom) add(owner string, c component) {
	if !slices.ContainsFunc(b.Components, func(other component) bool { return other.Ref == c.Ref }) {
		b.Components = append(b.Components, c)
	}
	at := slices.IndexFunc(b.Dependencies, func(d dependency) bool { return d.Ref == owner })
	if at < 0 {
		at = len(b.Dependencies)
		b.Dependencies = append(b.Dependencies, dependency{Ref: owner})
	}
	b.Dependencies[at].DependsOn = append(b.Dependencies[at].DependsOn, c.Ref)
}

// billOfMaterials is read from the built programs and the image's packages, so it lists what is shipped and no more.
func (r *release) billOfMaterials(im *image) (file, error) {
	const root = "istio-cni"
	b := &bom{Format: "CycloneDX", SpecVersion: "1.5", Version: 1}
	b.Metadata.Timestamp = r.time
	b.Metadata.Component = component{Ref: root, Type: "application", Name: root, Version: r.version}
	for _, v := range im.variants {
		digest, err := v.image.Digest()
		if err != nil {
			return file{}, err
		}
		ref := "image/" + v.String()
		b.add(root, component{Ref: ref, Type: "container", Name: im.tag.RepositoryStr(), Version: r.version,
			Hashes: []hash{{"SHA-256", digest.Hex}}})
		b.addPackages(ref, v.debs)
		for _, program := range []string{agentName, pluginName} {
			if err := b.addProgram(ref, v.platform, program); err != nil {
				return file{}, err
			}
		}
	}
	for _, p := range r.platforms {
		if err := b.addProgram(root, p, p.client()); err != nil {
			return file{}, err
		}
	}
	// The serial number is a UUID of version 8, made from the contents.
	id := sum(fmt.Append(nil, b.Components))
	b.Serial = fmt.Sprintf("urn:uuid:%s-%s-8%s-8%s-%s", id[:8], id[8:12], id[13:16], id[17:20], id[20:32])
	data, err := json.MarshalIndent(b, "", "  ")
	return file{name: "istio-cni-" + r.version + ".cdx.json", data: append(data, '\n')}, err
}

func (b *bom) addProgram(owner string, p platform, name string) error {
	data, err := os.ReadFile(p.program(name))
	if err != nil {
		return err
	}
	info, err := buildinfo.Read(bytes.NewReader(data))
	if err != nil {
		return fmt.Errorf("%s: %w", p.program(name), err)
	}
	ref := p.String() + "/" + name
	b.add(owner, component{Ref: ref, Type: "application", Name: name, Version: b.Metadata.Component.Version,
		Hashes: []hash{{"SHA-256", sum(data)}}})
	b.add(ref, goModule("stdlib", strings.TrimPrefix(info.GoVersion, "go")))
	for _, module := range info.Deps {
		b.add(ref, goModule(module.Path, module.Version))
	}
	return nil
}

func goModule(path, version string) component {
	purl := "pkg:golang/" + path + "@" + url.QueryEscape(version)
	return component{Ref: purl, Type: "library", Name: path, Version: version, PURL: purl}
}

func (b *bom) addPackages(owner string, debs []deb) {
	major := debianRelease(debs)
	b.add(owner, component{Ref: "debian-" + major, Type: "operating-system", Name: "debian", Version: major})
	for _, d := range debs {
		qualifiers := url.Values{"arch": {d.arch}, "distro": {"debian-" + major}}
		// Debian's advisories name the source package: glibc, and not libc6.
		source, _, _ := strings.Cut(d.field("Source"), " ")
		if source != "" {
			qualifiers.Set("upstream", source)
		}
		purl := "pkg:deb/debian/" + d.name + "@" + url.QueryEscape(d.version) + "?" + qualifiers.Encode()
		b.add(owner, component{Ref: purl, Type: "library", Name: d.name, Version: d.version, PURL: purl,
			Hashes: []hash{{"SHA-256", d.sha256}}})
	}
}

// debianRelease returns the number with which the version of base-files starts.
func debianRelease(debs []deb) string {
	for _, d := range debs {
		if d.name == "base-files" {
			major, _, _ := strings.Cut(d.version, ".")
			return major
		}
	}
	return "unknown"
}

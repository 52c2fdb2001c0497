package source

import (
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path"
	"regexp"
	"strings"
	"testing"
)

var (
	codeSpan   = regexp.MustCompile("`[^`]*`")
	linkTarget = regexp.MustCompile(`\]\(([^)\s]*)`)
	heading    = regexp.MustCompile(`^#{1,6} +(.+)`)
	// punctuation is what a heading loses on becoming an anchor.
	punctuation = regexp.MustCompile(`[^\pL\pN _-]`)
)

func TestRelativeLinksLeadSomewhere(t *testing.T) {
	pages, err := fs.Glob(os.DirFS(repository), "docs/*.md")
	if err != nil {
		t.Fatal(err)
	}
	links := 0
	for _, page := range append(pages, "README.md", "CHANGELOG.md", "SECURITY.md") {
		for i, line := range prose(t, page) {
			for _, match := range linkTarget.FindAllStringSubmatch(codeSpan.ReplaceAllString(line, ""), -1) {
				links++
				if err := follow(t, page, match[1]); err != nil {
					t.Errorf("%s:%d: %s: %v", page, i+1, match[1], err)
				}
			}
		}
	}
	if links == 0 {
		t.Error("no link was found")
	}
}

// follow passes a link to another site unseen.
func follow(t *testing.T, page, link string) error {
	target, err := url.Parse(link)
	if err != nil || target.IsAbs() {
		return err
	}
	if target.Path != "" {
		page = path.Join(path.Dir(page), target.Path)
	}
	if _, err := fs.Stat(os.DirFS(repository), page); err != nil {
		return err
	}
	if target.Fragment != "" && !anchors(t, page)[target.Fragment] {
		return fmt.Errorf("%s has no such heading", page)
	}
	return nil
}

// anchors names a page's headings as GitHub does, which numbers the ones that repeat.
func anchors(t *testing.T, page string) map[string]bool {
	found := map[string]bool{}
	for _, line := range prose(t, page) {
		match := heading.FindStringSubmatch(line)
		if match == nil {
			continue
		}
		words := punctuation.ReplaceAllString(strings.ToLower(match[1]), "")
		name := strings.ReplaceAll(words, " ", "-")
		anchor := name
		for n := 1; found[anchor]; n++ {
			anchor = fmt.Sprintf("%s-%d", name, n)
		}
		found[anchor] = true
	}
	return found
}

package integration

import (
	"errors"
	"regexp"
	"slices"
	"strings"
	"testing"

	. "istio-cni/test/internal/fixture"
)

// notRun holds the blocks of the manual that no test runs, each with the reason.
var notRun = map[string]string{
	"make image PUSH=1 HUB=$REGISTRY VERSION=0.1.0":               "it needs a registry",
	"istioctl install -f $SETTINGS --set values.cni.image=$IMAGE": "it needs istioctl",
	"istioctl install -f $SETTINGS":                               "it needs istioctl",
	"make test":                                                   "it is what runs this test",
}

// A codeBlock is a fenced block of a page, whatever its language.
type codeBlock struct{ heading, text string }

// A manualPage holds the blocks of a page that have yet to be run.
type manualPage struct {
	path   string
	blocks []codeBlock
}

var headingOrBlock = regexp.MustCompile("(?ms)^#+ ([^\n]+)|^ *```[^\n]*\n(.*?)\n *```")

func readManualPage(path string) *manualPage {
	page := &manualPage{path: path}
	var heading string
	for _, match := range headingOrBlock.FindAllStringSubmatch(Read(Repo(path)), -1) {
		if match[1] != "" {
			heading = match[1]
		} else if notRun[match[2]] == "" {
			page.blocks = append(page.blocks, codeBlock{heading, match[2]})
		}
	}
	return page
}

// next takes the first block that is left under a heading.
func (p *manualPage) next(t *testing.T, heading string) string {
	t.Helper()
	i := slices.IndexFunc(p.blocks, func(b codeBlock) bool { return b.heading == heading })
	Must(t, Expect(i >= 0, "%s has no more blocks under %q", p.path, heading))
	text := p.blocks[i].text
	p.blocks = slices.Delete(p.blocks, i, i+1)
	return text
}

func (p *manualPage) allTaken() (err error) {
	for _, block := range p.blocks {
		err = errors.Join(err, Expect(false, "%s, under %q: run this block, or give a reason in notRun:\n%s",
			p.path, block.heading, block.text))
	}
	return err
}

// spaced joins continued lines, and leaves one space between words.
func spaced(text string) string {
	return strings.Join(strings.Fields(strings.ReplaceAll(text, "\\\n", "")), " ")
}

// matchesSample compares what a command printed with a sample, which may end early with "...".
func matchesSample(printed, sample string) error {
	start, isCut := strings.CutSuffix(sample, "...")
	matches := printed == sample+"\n" || isCut && strings.HasPrefix(printed, start)
	return Expect(matches, "the page shows\n%s\nbut the command prints\n%s", sample, printed)
}

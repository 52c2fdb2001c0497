package source

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// prose returns the lines of a page of the repository, with those of its code blocks left empty.
func prose(t *testing.T, page string) []string {
	t.Helper()
	text, err := os.ReadFile(filepath.Join(repository, page))
	if err != nil {
		t.Fatal(err)
	}
	lines := strings.Split(string(text), "\n")
	inCode := false
	for i, line := range lines {
		line = strings.TrimSpace(line)
		if strings.HasPrefix(line, "```") {
			inCode = !inCode
		}
		if inCode {
			line = ""
		}
		lines[i] = line
	}
	return lines
}

package inspect

import (
	"strings"
	"testing"
)

func TestTheRecentLogKeepsItsLastWholeLines(t *testing.T) {
	var log RecentLog
	for range recentLogSize {
		_, _ = log.Write([]byte("a line\n"))
	}
	_, _ = log.Write([]byte("the last\n"))
	text := log.String()
	if len(text) > recentLogSize || !strings.HasPrefix(text, "a line\n") || !strings.HasSuffix(text, "the last\n") {
		t.Errorf("it keeps %d bytes, from %.20q", len(text), text)
	}
}

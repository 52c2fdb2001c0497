package inspect

import (
	"bytes"
	"sync"
)

// recentLogSize is the most that a bundle holds of the log, in bytes.
const recentLogSize = 256 << 10

// A RecentLog keeps the last whole lines that were written to it.
type RecentLog struct {
	mu   sync.Mutex
	text []byte
}

func (l *RecentLog) Write(line []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.text = append(l.text, line...)
	if len(l.text) > recentLogSize {
		// Dropping half at a time makes the copy rare.
		_, kept, _ := bytes.Cut(l.text[len(l.text)-recentLogSize/2:], []byte("\n"))
		l.text = append(l.text[:0], kept...)
	}
	return len(line), nil
}

func (l *RecentLog) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return string(l.text)
}

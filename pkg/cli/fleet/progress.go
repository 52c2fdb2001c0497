package fleet

import (
	"fmt"
	"io"
	"os"
	"strings"
	"sync"

	"golang.org/x/term"
)

const barWidth = 30

// progress is a bar on one line of a terminal. It uses no escape sequence, so any console can show it.
type progress struct {
	out   io.Writer
	total int

	mu   sync.Mutex
	done int
	// width is that of the line that was last drawn.
	width int
}

// startProgress draws nothing unless out is a terminal.
func startProgress(out io.Writer, total int) *progress {
	file, isFile := out.(*os.File)
	if !isFile || !term.IsTerminal(int(file.Fd())) || total == 0 {
		out = io.Discard
	}
	p := &progress{out: out, total: total}
	p.draw()
	return p
}

func (p *progress) advance() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.done++
	p.draw()
}

func (p *progress) draw() {
	filled := strings.Repeat("=", barWidth*p.done/max(p.total, 1))
	line := fmt.Sprintf("Asking agents [%-*s] %d/%d", barWidth, filled, p.done, p.total)
	p.width = len(line)
	_, _ = fmt.Fprint(p.out, "\r", line)
}

// erase is called after the last advance.
func (p *progress) erase() {
	_, _ = fmt.Fprint(p.out, "\r", strings.Repeat(" ", p.width), "\r")
}

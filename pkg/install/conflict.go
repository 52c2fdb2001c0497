package install

import "time"

const (
	// conflictWindow is how long an edit must last for a conflict to be over. In a conflict we write once in this time.
	conflictWindow = 2 * time.Second
	// conflictRounds is how many edits in a row must be undone to make a conflict.
	conflictRounds = 10
)

// A conflict notices that another program keeps undoing our edits, and then slows them down.
type conflict struct {
	lastWrite time.Time
	undone    bool // the last write has been undone, and that has been counted
	rounds    int
}

// allows is told in each pass whether there is something to write, and says whether to write it now.
func (f *conflict) allows(pending bool, now time.Time) bool {
	wroteRecently := now.Sub(f.lastWrite) < conflictWindow
	if !f.undone && !wroteRecently {
		f.rounds = 0
	}
	if pending && !f.undone {
		f.rounds++
	}
	f.undone = pending
	return pending && (!f.active() || !wroteRecently)
}

func (f *conflict) wrote(now time.Time) {
	f.lastWrite = now
	f.undone = false
}

func (f *conflict) active() bool { return f.rounds >= conflictRounds }

type conflictError struct{ path string }

func (e conflictError) Error() string {
	return "another program keeps undoing our change to " + e.path +
		". With Cilium, set cni.exclusive=false; or use containerd 2.1, which lets us keep the entry in a drop-in file"
}

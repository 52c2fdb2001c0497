package install

import "time"

const (
	// calm is how long an edit must last for a fight to be over. In a fight we write once in this time.
	calm = 2 * time.Second
	// fightRounds is how many edits in a row must be undone to make a fight.
	fightRounds = 10
)

// A fight notices that another program keeps undoing our edits, and then slows them down.
type fight struct {
	lastWrite time.Time
	undone    bool // the last write has been undone, and that has been counted
	rounds    int
}

// allows is told in each pass whether there is something to write, and says whether to write it now.
func (f *fight) allows(pending bool, now time.Time) bool {
	wroteRecently := now.Sub(f.lastWrite) < calm
	if !f.undone && !wroteRecently {
		f.rounds = 0
	}
	if pending && !f.undone {
		f.rounds++
	}
	f.undone = pending
	return pending && (!f.raging() || !wroteRecently)
}

func (f *fight) wrote(now time.Time) {
	f.lastWrite = now
	f.undone = false
}

func (f *fight) raging() bool { return f.rounds >= fightRounds }

type fightError struct{ path string }

func (e fightError) Error() string {
	return "another program keeps undoing our change to " + e.path +
		". With Cilium, set cni.exclusive=false; or use containerd 2.1, which lets us keep the entry in a drop-in file"
}

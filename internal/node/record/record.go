// Package record stores one small file per sandbox, from which a restarted agent finds it again.
// The files are not synced: they describe namespaces, which a power loss destroys too.
package record

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"istio-cni/internal/kernel/netns"
	"istio-cni/internal/pure/message"
	"istio-cni/internal/pure/rules"
)

// version rises only when older releases could misread a record. Every version must stay readable.
const version = 1

// abandoned is the age at which no writer can still be about to rename a temporary file.
const abandoned = 5 * time.Second

// Record describes a pod's current sandbox.
type Record struct {
	Version int `json:"version"`
	// Boot is the kernel's boot id. After a reboot, a path and an inode can be another pod's.
	Boot string `json:"boot"`
	message.Sandbox
	NS netns.ID `json:"ns"`
	// Sidecar is the capture that was fixed when the sandbox was added.
	Sidecar *rules.Sidecar `json:"sidecar,omitempty"`
	// Ambient says that the sandbox may hold ambient rules.
	Ambient bool `json:"ambient,omitempty"`
	// AmbientCapture lets an agent heal those rules without the API server. Older records lack it.
	AmbientCapture *rules.Ambient `json:"ambientCapture,omitempty"`
	// Writer is the release that last wrote the rules.
	Writer string `json:"writer,omitempty"`
	// Guessed says that it was found by its address alone, and may be another pod's.
	Guessed bool `json:"guessed,omitempty"`
}

// Enrolled reports that the sandbox was put into the mesh.
func (r *Record) Enrolled() bool { return r.Ambient || r.Sidecar != nil }

// Capture returns what the sandbox's rules were written for, as far as the record says.
func (r *Record) Capture() rules.Capture {
	return rules.Capture{Sidecar: r.Sidecar, Ambient: r.AmbientCapture}
}

// Store is the records of one run directory, by the pod's UID in the API.
type Store struct{ dir string }

// In returns the store in a run directory.
func In(runDir string) Store { return Store{filepath.Join(runDir, "sandboxes")} }

var boot = sync.OnceValue(func() string {
	id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return strings.TrimSpace(string(id))
})

func (s Store) path(uid string) string { return filepath.Join(s.dir, filepath.Base(uid)+".json") }

// Save writes a record atomically.
func (s Store) Save(uid string, r Record) error {
	r.Version, r.Boot = version, boot()
	data, err := json.Marshal(r)
	if err != nil {
		return err
	}
	temp := s.path(uid) + ".tmp"
	if err = os.WriteFile(temp, data, 0o600); errors.Is(err, fs.ErrNotExist) {
		err = errors.Join(os.MkdirAll(s.dir, 0o700), os.WriteFile(temp, data, 0o600))
	}
	if err != nil {
		_ = os.Remove(temp)
		return err
	}
	return os.Rename(temp, s.path(uid))
}

// Load returns a pod's record from this boot, or nil.
func (s Store) Load(uid string) (*Record, error) {
	data, err := os.ReadFile(s.path(uid))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	var r Record
	if err == nil {
		err = json.Unmarshal(data, &r)
	}
	switch {
	case err != nil:
		return nil, fmt.Errorf("%s: %w", s.path(uid), err)
	case r.Version != version:
		return nil, fmt.Errorf("%s has format version %d, and this release reads version %d",
			s.path(uid), r.Version, version)
	case r.Boot != boot():
		return nil, nil
	}
	return &r, nil
}

// Remove deletes a pod's record. If that fails, the agent's next sweep finds it again.
func (s Store) Remove(uid string) { _ = os.Remove(s.path(uid)) }

// UIDs lists the pods that have records.
func (s Store) UIDs() (uids []string) {
	entries, _ := os.ReadDir(s.dir)
	for _, entry := range entries {
		if uid, ok := strings.CutSuffix(entry.Name(), ".json"); ok {
			uids = append(uids, uid)
		}
	}
	return uids
}

// RemoveLeftovers deletes the temporary files of writers that were killed.
func (s Store) RemoveLeftovers() {
	entries, _ := os.ReadDir(s.dir)
	for _, entry := range entries {
		if !strings.HasSuffix(entry.Name(), ".json.tmp") {
			continue
		}
		info, err := entry.Info()
		if err == nil && time.Since(info.ModTime()) > abandoned {
			_ = os.Remove(filepath.Join(s.dir, entry.Name()))
		}
	}
}

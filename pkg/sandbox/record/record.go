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
	"sync/atomic"
	"time"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/netns"
	"istio-cni/pkg/rules"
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
	agentapi.Sandbox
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

// ErrUnusable marks a record that was read and cannot be understood. Any other error of Load may pass.
var ErrUnusable = errors.New("unusable record")

var bootID atomic.Pointer[string]

// boot remembers only a success, since a lack of descriptors would otherwise void every record for good.
func boot() (string, error) {
	if id := bootID.Load(); id != nil {
		return *id, nil
	}
	data, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return "", err
	}
	id := strings.TrimSpace(string(data))
	bootID.Store(&id)
	return id, nil
}

func (s Store) path(uid string) string { return filepath.Join(s.dir, filepath.Base(uid)+".json") }

// Save writes a record atomically.
func (s Store) Save(uid string, r Record) error {
	id, err := boot()
	if err != nil {
		return err
	}
	r.Version, r.Boot = version, id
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
	id, bootErr := boot()
	if err := errors.Join(err, bootErr); err != nil {
		return nil, err
	}
	var r Record
	switch err := json.Unmarshal(data, &r); {
	case err != nil:
		return nil, fmt.Errorf("%w %s: %w", ErrUnusable, s.path(uid), err)
	case r.Version != version:
		return nil, fmt.Errorf("%w %s: it has format version %d, and this release reads version %d",
			ErrUnusable, s.path(uid), r.Version, version)
	case r.Boot != id:
		return nil, nil
	}
	return &r, nil
}

// RemoveUnless is TryRemoveUnless for a caller that will not try again.
func (s Store) RemoveUnless(uid string, keep func(*Record) bool) { _ = s.TryRemoveUnless(uid, keep) }

// TryRemoveUnless deletes a pod's record unless keep approves of it. A record that cannot be read just now stays.
func (s Store) TryRemoveUnless(uid string, keep func(*Record) bool) error {
	r, err := s.Load(uid)
	if errors.Is(err, ErrUnusable) || err == nil && (r == nil || !keep(r)) {
		err = os.Remove(s.path(uid))
	}
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

// SavedAt returns when a pod's record was last written, or the zero time if there is none.
func (s Store) SavedAt(uid string) time.Time {
	info, err := os.Stat(s.path(uid))
	if err != nil {
		return time.Time{}
	}
	return info.ModTime()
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

// Sweep deletes the temporary files of writers that were killed, and returns what UIDs does.
func (s Store) Sweep() (uids []string) {
	for _, name := range s.names() {
		if uid, ok := strings.CutSuffix(name, ".json"); ok {
			uids = append(uids, uid)
		} else if strings.HasSuffix(name, ".json.tmp") {
			path := filepath.Join(s.dir, name)
			if info, err := os.Lstat(path); err == nil && time.Since(info.ModTime()) > abandoned {
				_ = os.Remove(path)
			}
		}
	}
	return uids
}

// names does not sort, which would be most of the cost.
func (s Store) names() []string {
	dir, err := os.Open(s.dir)
	if err != nil {
		return nil
	}
	defer func() { _ = dir.Close() }()
	names, _ := dir.Readdirnames(0)
	return names
}

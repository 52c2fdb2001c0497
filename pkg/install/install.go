// Package install keeps the plugin's binary, kubeconfig and network config entry on the host.
//
// It cannot stop a primary CNI from dropping our entry; it puts the entry back at once. Pods that
// start in between are the reconciler's to repair.
package install

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"path/filepath"
	"strings"
	"sync"
	"time"
	"unicode"

	"github.com/fsnotify/fsnotify"

	"istio-cni/internal/pure/netconf"
	"istio-cni/internal/pure/settings"
)

const (
	// pollInterval covers what inotify misses, and retries after a failure.
	pollInterval = 2 * time.Second
	// An edit that is undone within calm of being made counts towards a fight. In a fight we write once per calm.
	calm        = 2 * time.Second
	fightRounds = 10
)

// Installer keeps the host's files in place.
type Installer struct {
	// RuntimeVersion returns the node's containerRuntimeVersion. Only the drop-in mode calls it.
	RuntimeVersion func(context.Context) (string, error)
	// Count is told the result of each attempt that changes something or fails, in Istio's words.
	Count func(result string)

	set   settings.Install
	entry netconf.Entry
	log   *slog.Logger

	// These belong to Run.
	binary       fs.FileInfo
	takesDropIns bool
	wrote        time.Time
	undone       bool
	rounds       int

	mu   sync.Mutex
	home string
	err  error
}

// New returns an installer of entry.
func New(set settings.Install, entry netconf.Entry, log *slog.Logger) *Installer {
	return &Installer{set: set, entry: entry, log: log, err: errors.New("the plugin is not installed yet")}
}

// State returns the file that holds our entry, or why the plugin is not installed.
func (i *Installer) State() (config string, err error) {
	i.mu.Lock()
	defer i.mu.Unlock()
	return i.home, i.err
}

// Run installs, and installs again whenever something changes, until ctx is done.
func (i *Installer) Run(ctx context.Context) {
	var events <-chan fsnotify.Event
	var overflows <-chan error
	watcher, err := fsnotify.NewBufferedWatcher(256)
	if err != nil {
		i.log.Warn("cannot watch for changes, so only polling for them", "error", err)
	} else {
		defer func() { _ = watcher.Close() }()
		events, overflows = watcher.Events, watcher.Errors
	}
	poll := time.NewTicker(pollInterval)
	defer poll.Stop()
	for {
		home, _ := i.State()
		for _, dir := range []string{i.set.ConfDir, filepath.Dir(home), settings.HostBin, settings.ServiceAccount, i.entry.RunDir} {
			if watcher != nil && dir != "." {
				_ = watcher.Add(dir) // again each time, since it may not have existed
			}
		}
		i.sync(ctx)
		// This lets a burst of events, our own among them, make one round.
		time.Sleep(5 * time.Millisecond)
		select {
		case <-ctx.Done():
			return
		case <-poll.C:
		case <-overflows:
		case <-events:
		}
		for len(events) > 0 {
			<-events
		}
	}
}

// sync installs the binary first, since CRI-O rejects a config that names a missing one.
func (i *Installer) sync(ctx context.Context) {
	var home string
	var kubeconfigChanged, configChanged bool
	var kubeconfigErr, configErr error
	binaryChanged, binaryErr := i.syncBinary()
	if _, missing := filepath.EvalSymlinks(installedBinary); missing == nil {
		kubeconfigChanged, kubeconfigErr = i.syncKubeconfig()
		home, configChanged, configErr = i.syncConfig(ctx)
	}
	if errors.Is(configErr, errChanged) || ctx.Err() != nil {
		return // the change brings another round
	}
	err := errors.Join(binaryErr, kubeconfigErr, configErr)
	_, before := i.State()
	i.mu.Lock()
	i.home, i.err = home, err
	i.mu.Unlock()

	switch {
	case err == nil && (before != nil || binaryChanged || kubeconfigChanged || configChanged):
		i.log.Info("plugin installed", "config", home, "wroteBinary", binaryChanged, "wroteKubeconfig", kubeconfigChanged, "wroteConfig", configChanged)
		i.Count("SUCCESS")
	case err == nil || before != nil && withoutDigits(before) == withoutDigits(err):
	default:
		i.log.Warn("plugin not installed", "error", err)
		for result, failure := range map[string]error{"COPY_BINARIES_FAILURE": binaryErr, "CREATE_KUBECONFIG_FAILURE": kubeconfigErr, "CREATE_CNI_CONFIG_FAILURE": configErr} {
			if failure != nil {
				i.Count(result)
			}
		}
	}
}

// withoutDigits makes two failures compare equal although their temporary files differ.
func withoutDigits(err error) string {
	return strings.Join(strings.FieldsFunc(err.Error(), unicode.IsDigit), "")
}

func (i *Installer) syncConfig(ctx context.Context) (home string, changed bool, err error) {
	home, edits, err := i.layout(ctx)
	if home == "" {
		return "", false, err
	}
	recent := time.Since(i.wrote) < calm
	if !i.undone && !recent {
		i.rounds = 0
	}
	if len(edits) > 0 && !i.undone {
		i.undone = true
		i.rounds++
	}
	if len(edits) > 0 && (i.rounds < fightRounds || !recent) {
		if err := i.applyAll(edits); err != nil {
			return "", false, err
		}
		i.wrote, i.undone, changed = time.Now(), false, true
	} else if len(edits) == 0 {
		i.undone = false
	}
	if i.rounds >= fightRounds {
		return home, changed, fmt.Errorf("another program keeps undoing our change to %s. With Cilium, set cni.exclusive=false; or use CNI_DROP_IN", home)
	}
	return home, changed, err
}

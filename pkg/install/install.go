// Package install keeps the plugin's binary, kubeconfig and network config entry on the host.
//
// Each pass reads the config directory once (directory.go), plans the edits that leave our entry in
// one place (plan.go), and applies them in an order that never takes the plugin out of the chain
// (edit.go). It cannot stop a primary CNI from dropping our entry; it puts the entry back at once.
// Pods that start in between are the agent's to repair.
package install

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"log/slog"
	"path/filepath"
	"strings"
	"sync"
	"time"
	"unicode"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/settings"
	"istio-cni/pkg/tick"
)

const (
	// retryInterval is the time between passes after a failure, or without inotify.
	retryInterval = 2 * time.Second
	// idleInterval covers what inotify misses, such as a new mount.
	idleInterval = 8 * time.Second
)

// Installer keeps the host's files in place.
type Installer struct {
	set    settings.Install
	entry  agentapi.ConfigEntry
	mounts mounts
	log    *slog.Logger

	// These belong to the goroutine that calls Sync and Wait.
	watcher       *watcher      // nil until the first Sync
	pause         time.Duration // how long the next Wait may take
	binary        fs.FileInfo   // the installed binary, when it was last found to be right
	hadKubeconfig bool          // the kubeconfig has been right at least once
	lastPrimary   []byte        // the primary config, as of the last pass that installed
	linkDirs      []string      // where the configs that are symbolic links lead
	conflict      conflict

	mu     sync.Mutex
	config string
	// noDropIn says why config is no drop-in file.
	noDropIn string
	err      error
}

// mounts says where the agent's container sees things.
type mounts struct {
	hostRoot, binDir, pluginSource, serviceAccount string
}

// New returns an installer of entry.
func New(set settings.Install, entry agentapi.ConfigEntry, log *slog.Logger) *Installer {
	return &Installer{
		set:   set,
		entry: entry,
		mounts: mounts{
			hostRoot:       settings.HostRoot,
			binDir:         settings.HostBin,
			pluginSource:   settings.Plugin,
			serviceAccount: settings.ServiceAccount,
		},
		log: log,
		err: errors.New("the plugin is not installed yet"),
	}
}

// State returns the file that holds our entry, or why the plugin is not installed.
func (i *Installer) State() (config string, err error) {
	i.mu.Lock()
	defer i.mu.Unlock()
	return i.config, i.err
}

// A Result is what became of an attempt to install, in the words of Istio's metric.
type Result string

// The results.
const (
	Success          Result = "SUCCESS"
	BinaryFailed     Result = "COPY_BINARIES_FAILURE"
	KubeconfigFailed Result = "CREATE_KUBECONFIG_FAILURE"
	ConfigFailed     Result = "CREATE_CNI_CONFIG_FAILURE"
)

// Sync makes one pass, and returns results only if that changed something or failed in a new way. It puts the
// plugin into the chain, so call it only once the agent can serve the plugin.
func (i *Installer) Sync(host Host) []Result {
	if i.watcher == nil {
		watcher, err := newWatcher()
		if err != nil {
			i.log.Warn("cannot watch for changes, so only polling for them", "error", err)
		}
		i.watcher = &watcher
	}
	i.watcher.add(i.watchedPaths())
	result := i.sync(host)
	switch {
	case result.err() != nil || i.watcher.isPolling():
		i.pause = retryInterval
	case result.wrote():
		// A new file needs a new watch, and may have changed before it has one.
		i.pause = 0
	default:
		i.pause = tick.Until(idleInterval)
	}
	return i.publish(result)
}

// Wait returns when the next Sync is due, or when ctx is done.
func (i *Installer) Wait(ctx context.Context) {
	cmp.Or(i.watcher, &watcher{}).wait(ctx, i.pause)
	i.pause = retryInterval
}

// Close stops watching the files. The installer may be used again.
func (i *Installer) Close() {
	if i.watcher != nil {
		i.watcher.close()
		i.watcher = nil
	}
}

// watchedPaths names the kubeconfig and not its directory, which sees a write for every pod.
func (i *Installer) watchedPaths() []string {
	paths := []string{i.set.ConfDir, i.mounts.binDir, i.mounts.serviceAccount, i.kubeconfigPath()}
	config, _ := i.State()
	if config != "" {
		paths = append(paths, filepath.Dir(config))
	}
	return append(paths, i.linkDirs...)
}

// A step is what became of one of the three things that we install.
type step struct {
	wrote bool
	err   error
}

// A passResult is what became of one pass.
type passResult struct {
	binary, kubeconfig, config step
	configPath                 string
}

func (r passResult) err() error  { return errors.Join(r.binary.err, r.kubeconfig.err, r.config.err) }
func (r passResult) wrote() bool { return r.binary.wrote || r.kubeconfig.wrote || r.config.wrote }

// sync makes one pass. The binary comes first, since CRI-O rejects a config that names a missing one.
func (i *Installer) sync(host Host) passResult {
	var r passResult
	r.binary.wrote, r.binary.err = i.syncBinary()
	if r.binary.err != nil && !i.hasBinary() {
		return r
	}
	r.kubeconfig.wrote, r.kubeconfig.err = i.syncKubeconfig()
	if r.kubeconfig.err == nil {
		i.hadKubeconfig = true
	}
	// A later failure to renew the kubeconfig is no reason to let pods start without the plugin.
	if i.hadKubeconfig {
		r.configPath, r.config = i.syncConfig(host)
	}
	return r
}

func (i *Installer) syncConfig(host Host) (config string, _ step) {
	dir, err := i.readDirectory()
	if err != nil {
		return "", step{err: err}
	}
	i.linkDirs = dir.linkDirs()
	plan := i.planEdits(host, dir)
	i.mu.Lock()
	i.noDropIn = plan.noDropIn
	i.mu.Unlock()
	edits := needed(plan.edits)
	result := step{err: plan.err}
	if i.conflict.allows(len(edits) > 0, time.Now()) {
		if err := i.applyAll(edits); err != nil {
			return "", step{err: err}
		}
		i.conflict.wrote(time.Now())
		result.wrote = true
	}
	if plan.primary != nil && (result.wrote || len(edits) == 0) {
		i.lastPrimary = plan.primary.data
	}
	if i.conflict.active() && plan.config != "" {
		result.err = conflictError{plan.config}
	}
	return plan.config, result
}

// publish updates State, and logs and returns what is new.
func (i *Installer) publish(r passResult) (results []Result) {
	if errors.Is(r.config.err, errChanged) {
		return nil // the change brings another pass
	}
	err := r.err()
	i.mu.Lock()
	before := i.err
	i.config, i.err = r.configPath, err
	i.mu.Unlock()

	if err == nil {
		if before != nil || r.wrote() {
			i.log.Info("plugin installed", "config", r.configPath,
				"wroteBinary", r.binary.wrote, "wroteKubeconfig", r.kubeconfig.wrote, "wroteConfig", r.config.wrote)
			return []Result{Success}
		}
		return nil
	}
	if before != nil && withoutDigits(before) == withoutDigits(err) {
		return nil
	}
	i.log.Warn("plugin not installed", "error", err)
	if r.binary.err != nil {
		results = append(results, BinaryFailed)
	}
	if r.kubeconfig.err != nil {
		results = append(results, KubeconfigFailed)
	}
	if r.config.err != nil {
		results = append(results, ConfigFailed)
	}
	return results
}

// withoutDigits makes two failures compare equal although their temporary files differ.
func withoutDigits(err error) string {
	return strings.Join(strings.FieldsFunc(err.Error(), unicode.IsDigit), "")
}

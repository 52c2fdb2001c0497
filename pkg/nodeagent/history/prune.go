package history

// This file is the pruner, which runs once for the cluster and apart from any agent.

import (
	"cmp"
	"context"
	"encoding/base64"
	"fmt"
	"log/slog"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/agentapi/nodehistory"
	"istio-cni/pkg/nodeagent/kube"
)

// objectOverhead allows for all that etcd stores of an object besides its data, in bytes.
const objectOverhead = 640

// ClusterLimits bound the histories that the API server holds.
type ClusterLimits struct {
	Retention time.Duration
	// TotalBytes is the most that they may take in etcd together.
	TotalBytes int64
}

// A listedHistory is what the pruner remembers of one node's object.
type listedHistory struct {
	version nodehistory.Metadata
	covers  agentapi.Span
	bytes   int64
	// hasGaps is also set if the node may have had some that the object lacks.
	hasGaps bool
}

// Prune deletes the histories that have expired and then, while the rest exceed the total, those of nodes that have
// gone. It records the loss before it deletes, so that a report never takes a deleted history for a clean one.
// It also notes each node that has outlived its agent, which nothing else would show once that node has gone.
func Prune(ctx context.Context, api *kube.Client, limits ClusterLimits, log *slog.Logger) error {
	now := time.Now()
	cutoff := now.Add(-limits.Retention)
	nodes, err := api.NodeNames(ctx)
	if err != nil {
		return fmt.Errorf("cannot list the nodes: %w", err)
	}
	var listed []listedHistory
	var record *nodehistory.Object
	var notNoted error
	err = api.EachHistory(ctx, func(object *nodehistory.Object) {
		if object.Metadata.Name == nodehistory.PrunedName {
			record = object
			return
		}
		if nodes[object.Metadata.Name] && now.Sub(object.Until) > nodehistory.LongestOff {
			notNoted = cmp.Or(notNoted, noteSeen(ctx, api, object, now))
		}
		listed = append(listed, summarize(object, cutoff))
	})
	if err != nil {
		return fmt.Errorf("cannot list the histories: %w", err)
	}
	// A node that has joined meanwhile must not be taken for one that has gone.
	if nodes, err = api.NodeNames(ctx); err != nil {
		return fmt.Errorf("cannot list the nodes: %w", err)
	}

	expired, dropped, keptBytes := choosePruned(listed, nodes, cutoff, limits.TotalBytes)
	if len(expired)+len(dropped) > 0 {
		record, err = recordLoss(record, expired, dropped, cutoff, now)
		if err == nil {
			err = api.SavePruned(ctx, record)
		}
		if err != nil {
			return fmt.Errorf("cannot record what is to be pruned, so nothing was deleted: %w", err)
		}
	}
	for _, h := range slices.Concat(expired, dropped) {
		switch err := api.DeleteHistory(ctx, h.version); {
		case apierrors.IsConflict(err):
			log.Info("keeping a history that its agent has just written", "node", h.version.Name)
		case err != nil && !apierrors.IsNotFound(err):
			return fmt.Errorf("cannot delete the history of %s: %w", h.version.Name, err)
		}
	}
	log.Info("pruned", "histories", len(listed), "expired", len(expired), "dropped", len(dropped), "keptBytes", keptBytes)
	if len(dropped) > 0 || keptBytes > limits.TotalBytes {
		log.Warn("the histories exceeded their total; raise history.maxTotalMiB, or lower history.retentionDays")
	}
	return notNoted
}

// noteSeen notes on a node's object that the node still exists. A conflict means that its agent is back.
func noteSeen(ctx context.Context, api *kube.Client, object *nodehistory.Object, now time.Time) error {
	object.Metadata.Annotations.NodeSeen = now
	if err := api.SavePruned(ctx, object); err != nil && !apierrors.IsConflict(err) {
		return fmt.Errorf("cannot note that %s still exists: %w", object.Metadata.Name, err)
	}
	return nil
}

func summarize(object *nodehistory.Object, cutoff time.Time) listedHistory {
	h := listedHistory{
		version: object.Metadata,
		covers:  agentapi.Span{From: cutoff, Until: object.LastSeen()},
		bytes:   int64(base64.StdEncoding.EncodedLen(len(object.Data)) + objectOverhead),
		hasGaps: true,
	}
	// An object that cannot be read, such as a later release's, may hold anything from any time.
	if content, err := object.History(); err == nil {
		h.covers.From = agentapi.Span{From: content.Since, Until: object.Until}.Join(content.Dropped).From
		h.hasGaps = object.Gaps > 0 || content.Dropped != agentapi.Span{} || h.covers.Until.After(object.Until)
	}
	return h
}

// choosePruned drops the histories without gaps first, so that ordinary churn pushes no gap out. It never drops that of
// a node that exists, whose agent would only write it again.
func choosePruned(listed []listedHistory, nodes map[string]bool, cutoff time.Time, totalBytes int64,
) (expired, dropped []listedHistory, keptBytes int64) {
	var clean, withGaps []listedHistory
	slices.SortFunc(listed, func(a, b listedHistory) int {
		return cmp.Or(a.covers.Until.Compare(b.covers.Until), cmp.Compare(a.version.Name, b.version.Name))
	})
	for _, h := range listed {
		if h.covers.Until.Before(cutoff) {
			expired = append(expired, h)
			continue
		}
		keptBytes += h.bytes
		switch {
		case nodes[h.version.Name]:
			continue
		case h.hasGaps:
			withGaps = append(withGaps, h)
		default:
			clean = append(clean, h)
		}
	}
	for _, h := range slices.Concat(clean, withGaps) {
		if keptBytes <= totalBytes {
			break
		}
		dropped = append(dropped, h)
		keptBytes -= h.bytes
	}
	return expired, dropped, keptBytes
}

// recordLoss returns the next version of the object nodehistory.PrunedName, which is nil if there is none yet.
func recordLoss(before *nodehistory.Object, expired, dropped []listedHistory, cutoff, now time.Time,
) (*nodehistory.Object, error) {
	loss := agentapi.History{Node: nodehistory.PrunedName}
	if before != nil {
		var err error
		if loss, err = before.History(); err != nil {
			return nil, err
		}
	}
	ends := []time.Time{loss.Since}
	for _, h := range expired {
		ends = append(ends, h.covers.Until)
	}
	// A loss that would have expired by now must not stretch a new one over the complete time between them.
	if loss.Dropped.Until.Before(cutoff) {
		ends = append(ends, loss.Dropped.Until)
		loss.Dropped = agentapi.Span{}
	}
	for _, h := range dropped {
		// The node may have outlived its last write, and its object was the only sign of that.
		h.covers.Until = h.covers.Until.Add(nodehistory.LongestUnseen)
		loss.Dropped = loss.Dropped.Join(h.covers)
	}
	loss.Since, loss.Until = slices.MaxFunc(ends, time.Time.Compare), now
	after, err := nodehistory.New(loss)
	if err == nil && before != nil {
		after.Metadata = before.Metadata
	}
	return after, err
}

// Package nodehistory is the custom resource in which the API server keeps each node's history. It is apart from
// agentapi so that the CNI plugin links no compression.
package nodehistory

import (
	"bytes"
	"compress/gzip"
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"time"

	"istio-cni/pkg/agentapi"
)

// The resource has no namespace. Each object has the name of its node.
const (
	Group    = "cni.istio.io"
	Version  = "v1"
	Kind     = "NodeHistory"
	Resource = "nodehistories"
	Path     = "/apis/" + Group + "/" + Version + "/" + Resource

	// PrunedName is the one object that is no node's. In its history, Dropped spans all that the pruner has
	// deleted to keep the cluster's total within its limit, and Since is the end of the newest history that expired.
	PrunedName = "pruned." + Group

	// LongestOff covers a large machine's reboot or removal, and the minutes since an idle node's last write. After
	// a longer silence, the agent may as well have been dead on a node that ran.
	LongestOff = 30 * time.Minute

	// LongestUnseen is how long a node can outlive Object.LastSeen, since the pruner runs once an hour.
	LongestUnseen = LongestOff + time.Hour

	// MaxData limits an object's Data, in bytes. Base64 makes that 64 KiB.
	MaxData = 48 << 10
	// maxHistory limits what Data may unpack to.
	maxHistory = 8 << 20
	// format rises only when older releases could misread an object.
	format = 1
)

// An Object is one NodeHistory.
type Object struct {
	APIVersion string   `json:"apiVersion"`
	Kind       string   `json:"kind"`
	Metadata   Metadata `json:"metadata"`
	Format     int      `json:"format"`
	// Writer identifies the file on the node that the history came from. A reboot begins another file.
	Writer string `json:"writer,omitempty"`
	// Until and Gaps repeat the end of the history and its number of gaps, for kubectl get and the pruner.
	Until time.Time `json:"until"`
	Gaps  int       `json:"gaps"`
	// Data is an agentapi.History, as JSON in gzip.
	Data []byte `json:"data"`
}

// Metadata is the part of an object's metadata that we use.
type Metadata struct {
	Name            string      `json:"name"`
	ResourceVersion string      `json:"resourceVersion,omitempty"`
	Annotations     Annotations `json:"annotations,omitzero"`
}

// Annotations are the pruner's part of a node's object. The agent's next write removes them.
type Annotations struct {
	// NodeSeen is the last time that the node still existed, although its history had ended over LongestOff before.
	NodeSeen time.Time `json:"cni.istio.io/node-seen,omitzero"`
}

// LastSeen returns the last time at which the node is known to have existed.
func (o *Object) LastSeen() time.Time {
	return slices.MaxFunc([]time.Time{o.Until, o.Metadata.Annotations.NodeSeen}, time.Time.Compare)
}

// New returns the object of a history. Its Data may be over MaxData.
func New(history agentapi.History) (*Object, error) {
	var data bytes.Buffer
	packer := gzip.NewWriter(&data)
	if err := json.NewEncoder(packer).Encode(history); err != nil {
		return nil, err
	}
	if err := packer.Close(); err != nil {
		return nil, err
	}
	object := &Object{
		APIVersion: Group + "/" + Version,
		Kind:       Kind,
		Metadata:   Metadata{Name: history.Node},
		Format:     format,
		Until:      history.Until,
		Data:       data.Bytes(),
	}
	for _, pod := range history.Pods {
		object.Gaps += len(pod.Gaps)
	}
	return object, nil
}

// History unpacks the object.
func (o *Object) History() (history agentapi.History, err error) {
	if o.Format != format {
		return history, fmt.Errorf("the %s %s has format %d, and this release reads format %d",
			Kind, o.Metadata.Name, o.Format, format)
	}
	unpacker, err := gzip.NewReader(bytes.NewReader(o.Data))
	if err == nil {
		err = json.NewDecoder(io.LimitReader(unpacker, maxHistory)).Decode(&history)
	}
	if err != nil {
		return agentapi.History{}, fmt.Errorf("the %s %s cannot be read: %w", Kind, o.Metadata.Name, err)
	}
	// Only the name is guarded, so that an agent cannot speak for another node.
	history.Node = o.Metadata.Name
	return history, nil
}

package fleettest

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"sync"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
	"sigs.k8s.io/yaml"
)

// A Cluster is an API server over TLS that can get, list in pages, and port-forward.
type Cluster struct {
	// Kubeconfig is the path of a file that leads to it.
	Kubeconfig string
	t          testing.TB

	mu        sync.Mutex
	objects   map[string][]object
	listeners map[string]http.Handler
	forbidden string
	undefined string
}

// An object is its JSON, and what selectors look at.
type object struct {
	Metadata metav1.ObjectMeta
	Spec     struct{ NodeName string }
	raw      json.RawMessage
}

// Start returns an empty cluster, which ends with the test.
func Start(t testing.TB) *Cluster {
	c := &Cluster{t: t, objects: map[string][]object{}, listeners: map[string]http.Handler{}}
	mux := http.NewServeMux()
	mux.HandleFunc("GET /version", func(w http.ResponseWriter, _ *http.Request) {
		writeJSON(w, http.StatusOK, map[string]string{"gitVersion": "v1.30.0"})
	})
	for _, group := range []string{"GET /api/v1", "GET /apis/{group}/v1"} {
		mux.HandleFunc(group+"/{resource}", c.read)
		mux.HandleFunc(group+"/namespaces/{namespace}/{resource}", c.read)
		mux.HandleFunc(group+"/namespaces/{namespace}/{resource}/{name}", c.read)
	}
	mux.HandleFunc("/api/v1/namespaces/{namespace}/pods/{name}/portforward", c.forward)
	server := httptest.NewUnstartedServer(mux)
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	server.StartTLS()
	t.Cleanup(server.Close)

	c.Kubeconfig = filepath.Join(t.TempDir(), "kubeconfig")
	config, err := clientcmd.Write(clientcmdapi.Config{
		CurrentContext: "test",
		Contexts:       map[string]*clientcmdapi.Context{"test": {Cluster: "test", Namespace: "shop"}},
		Clusters:       map[string]*clientcmdapi.Cluster{"test": {Server: server.URL, InsecureSkipTLSVerify: true}},
	})
	if err := errors.Join(err, os.WriteFile(c.Kubeconfig, config, 0o600)); err != nil {
		t.Fatal(err)
	}
	return c
}

// Add stores an object of a resource such as pods, given as YAML or JSON.
func (c *Cluster) Add(resource, manifest string) {
	c.t.Helper()
	raw, err := []byte(manifest), error(nil)
	if !json.Valid(raw) {
		raw, err = yaml.YAMLToJSON(raw)
	}
	o := object{raw: raw}
	if err := errors.Join(err, json.Unmarshal(raw, &o)); err != nil {
		c.t.Fatalf("%v in %s", err, manifest)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.objects[resource] = append(c.objects[resource], o)
}

// Delete removes the objects of a resource that have this name.
func (c *Cluster) Delete(resource, name string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	// A list that is being answered holds the old slice.
	kept := slices.Clone(c.objects[resource])
	c.objects[resource] = slices.DeleteFunc(kept, func(o object) bool { return o.Metadata.Name == name })
}

// Listen serves a port of the pod with this name. Any other port refuses connections.
func (c *Cluster) Listen(pod string, port int, handler http.Handler) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.listeners[pod+":"+strconv.Itoa(port)] = handler
}

// Forbid denies one resource, or "portforward", or only its forms with "websocket", "channels" or "spdy".
func (c *Cluster) Forbid(resource string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.forbidden = resource
}

// Undefine makes one resource unknown, as a custom one is without its definition.
func (c *Cluster) Undefine(resource string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.undefined = resource
}

// allowed returns a resource's objects, or answers that it is forbidden or unknown.
func (c *Cluster) allowed(w http.ResponseWriter, resource string) ([]object, bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if resource == c.forbidden {
		writeFailure(w, http.StatusForbidden, metav1.StatusReasonForbidden, resource+" is forbidden")
		return nil, false
	}
	if resource == c.undefined {
		http.Error(w, "404 page not found", http.StatusNotFound)
		return nil, false
	}
	return c.objects[resource], true
}

func (c *Cluster) read(w http.ResponseWriter, r *http.Request) {
	objects, ok := c.allowed(w, r.PathValue("resource"))
	if !ok {
		return
	}
	wanted, err := selector(r)
	if err != nil {
		writeFailure(w, http.StatusBadRequest, metav1.StatusReasonBadRequest, err.Error())
		return
	}
	if r.PathValue("name") == "" {
		writePage(w, r, objects, wanted)
	} else if at := slices.IndexFunc(objects, wanted); at >= 0 {
		writeJSON(w, http.StatusOK, objects[at].raw)
	} else {
		writeFailure(w, http.StatusNotFound, metav1.StatusReasonNotFound, "not found")
	}
}

func selector(r *http.Request) (func(object) bool, error) {
	byLabel, badLabels := labels.Parse(r.FormValue("labelSelector"))
	byField, badFields := fields.ParseSelector(r.FormValue("fieldSelector"))
	namespace, name := r.PathValue("namespace"), r.PathValue("name")
	return func(o object) bool {
		meta := &o.Metadata
		return (namespace == "" || namespace == meta.Namespace) && (name == "" || name == meta.Name) &&
			byLabel.Matches(labels.Set(meta.Labels)) &&
			byField.Matches(fields.Set{"metadata.name": meta.Name, "spec.nodeName": o.Spec.NodeName})
	}, errors.Join(badLabels, badFields)
}

func writePage(w http.ResponseWriter, r *http.Request, objects []object, wanted func(object) bool) {
	var items [][]byte
	next := ""
	// A missing number is 0.
	first, _ := strconv.Atoi(r.FormValue("continue"))
	limit, _ := strconv.Atoi(r.FormValue("limit"))
	for i := first; i < len(objects); i++ {
		if limit > 0 && len(items) == limit {
			next = strconv.Itoa(i)
			break
		}
		if wanted(objects[i]) {
			items = append(items, objects[i].raw)
		}
	}
	// An encoder would scan each object again, on the processors that a benchmark measures the plugin on.
	w.Header().Set("Content-Type", "application/json")
	_, _ = fmt.Fprintf(w, `{"metadata":{"continue":%q},"items":[%s]}`, next, bytes.Join(items, []byte(",")))
}

func writeFailure(w http.ResponseWriter, code int32, reason metav1.StatusReason, text string) {
	writeJSON(w, int(code), metav1.Status{
		TypeMeta: metav1.TypeMeta{Kind: "Status", APIVersion: "v1"},
		Status:   metav1.StatusFailure, Code: code, Reason: reason, Message: text,
	})
}

func writeJSON(w http.ResponseWriter, code int, value any) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(code)
	// The client may have left.
	_ = json.NewEncoder(w).Encode(value)
}

func (c *Cluster) forward(w http.ResponseWriter, r *http.Request) {
	kinds := []string{"portforward", "spdy"}
	if wantsChannels(r) {
		kinds[1] = "channels"
	}
	if r.Method == http.MethodGet {
		kinds = append(kinds, "websocket")
	}
	for _, kind := range kinds {
		if _, ok := c.allowed(w, kind); !ok {
			return
		}
	}
	// The handler's context ends when the client leaves.
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	Forward(w, r, func(port string) (net.Conn, error) {
		c.mu.Lock()
		defer c.mu.Unlock()
		handler := c.listeners[r.PathValue("name")+":"+port]
		if handler == nil {
			return nil, errors.New("connect: connection refused")
		}
		near, far := net.Pipe()
		go serveOnce(ctx, far, handler)
		return near, nil
	})
}

func serveOnce(ctx context.Context, conn net.Conn, handler http.Handler) {
	defer func() { _ = conn.Close() }()
	request, err := http.ReadRequest(bufio.NewReader(conn))
	if err != nil {
		return
	}
	recorder := httptest.NewRecorder()
	handler.ServeHTTP(recorder, request.WithContext(ctx))
	_ = recorder.Result().Write(conn)
}

// Package kubetest is an API server in memory, for unit tests. It has what the agent reads, and notes
// what it writes. The integration tests use a real one.
package kubetest

import (
	"encoding/json"
	"io"
	"net/http"
	"net/http/httptest"
	"path"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"
)

// An Object is a JSON object.
type Object = map[string]any

// A Server holds objects by their paths, such as /api/v1/namespaces/shop/pods/cart.
type Server struct {
	*httptest.Server

	mu      sync.Mutex
	objects map[string]Object
	events  []event
	writes  []string
	// writeStatus answers every write, if it is set.
	writeStatus int
	// readStatus answers every read, if it is set. A watch that is open goes on.
	readStatus  int
	watchesDown bool
}

// The version of an event is its place in the list, counted from 1.
type event struct {
	resource string
	Type     string `json:"type"`
	Object   Object `json:"object"`
}

// Start returns a server that ends with the test.
func Start(t *testing.T) *Server {
	s := &Server{objects: map[string]Object{}}
	s.Server = httptest.NewServer(http.HandlerFunc(s.serve))
	t.Cleanup(s.Close)
	return s
}

// Put makes or replaces an object, which must not be changed afterwards. With nil it deletes one.
func (s *Server) Put(at string, object Object) {
	s.mu.Lock()
	defer s.mu.Unlock()
	kind := "MODIFIED"
	if object == nil {
		kind, object = "DELETED", s.objects[at]
		delete(s.objects, at)
	}
	object = withVersion(object, len(s.events)+1)
	if kind != "DELETED" {
		s.objects[at] = object
	}
	s.events = append(s.events, event{path.Base(path.Dir(at)), kind, object})
}

func withVersion(object Object, version int) (copied Object) {
	data, _ := json.Marshal(object)
	_ = json.Unmarshal(data, &copied)
	if metadata, ok := copied["metadata"].(Object); ok {
		metadata["resourceVersion"] = strconv.Itoa(version)
	}
	return copied
}

// BreakWatches ends the watches and refuses new ones, or allows them again. Other requests go on.
func (s *Server) BreakWatches(broken bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.watchesDown = broken
}

// AnswerWrites gives every write this status, or with 0 accepts them again.
func (s *Server) AnswerWrites(status int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.writeStatus = status
}

// AnswerReads gives every new read and watch this status, or with 0 serves them again.
func (s *Server) AnswerReads(status int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.readStatus = status
}

// Wrote reports whether an accepted write had all these words in its method, path or body.
func (s *Server) Wrote(words ...string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.ContainsFunc(s.writes, func(write string) bool {
		return !slices.ContainsFunc(words, func(word string) bool { return !strings.Contains(write, word) })
	})
}

func (s *Server) serve(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Content-Type", "application/json")
	s.mu.Lock()
	readStatus := s.readStatus
	s.mu.Unlock()
	if r.Method == http.MethodGet && readStatus != 0 {
		w.WriteHeader(readStatus)
		return
	}
	if r.FormValue("watch") == "true" {
		s.watch(w, r)
		return
	}
	body, _ := io.ReadAll(r.Body)
	s.mu.Lock()
	defer s.mu.Unlock()
	switch at := r.URL.Path; {
	case r.Method != http.MethodGet && s.writeStatus != 0:
		w.WriteHeader(s.writeStatus)
	case r.Method != http.MethodGet:
		s.writes = append(s.writes, r.Method+" "+at+" "+string(body))
	case at == "/api/v1/pods" || at == "/api/v1/namespaces":
		s.list(w, path.Base(at))
	case s.objects[at] == nil:
		w.WriteHeader(http.StatusNotFound)
	default:
		_ = json.NewEncoder(w).Encode(s.objects[at])
	}
}

func (s *Server) list(w http.ResponseWriter, resource string) {
	if s.watchesDown {
		w.WriteHeader(http.StatusServiceUnavailable)
		return
	}
	var items []Object
	for at, object := range s.objects {
		if path.Base(path.Dir(at)) == resource {
			items = append(items, object)
		}
	}
	_ = json.NewEncoder(w).Encode(withVersion(Object{"metadata": Object{}, "items": items}, len(s.events)))
}

func (s *Server) watch(w http.ResponseWriter, r *http.Request) {
	seen, _ := strconv.Atoi(r.FormValue("resourceVersion"))
	seconds, _ := strconv.Atoi(r.FormValue("timeoutSeconds"))
	end := time.Now().Add(time.Duration(seconds) * time.Second)
	for began := false; r.Context().Err() == nil && time.Now().Before(end); began = true {
		s.mu.Lock()
		events, down := s.events[seen:], s.watchesDown
		s.mu.Unlock()
		if down && !began {
			w.WriteHeader(http.StatusServiceUnavailable)
		}
		if down {
			return
		}
		for _, e := range events {
			if e.resource == path.Base(r.URL.Path) {
				_ = json.NewEncoder(w).Encode(e)
			}
		}
		seen += len(events)
		_ = http.NewResponseController(w).Flush()
		time.Sleep(time.Millisecond)
	}
}

// Eventually polls until the condition holds.
func Eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(10 * time.Second); !holds(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("never true: %s", what)
		}
	}
}

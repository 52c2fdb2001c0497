package nodeagent

import (
	"net"
	"net/http"
	"slices"
	"sync"
)

// Any pod can reach the health and metrics ports. These limits bound what each port can cost.
const (
	maxHeaderBytes = 8 << 10
	maxConnections = 64
	scrapesAtOnce  = 4
)

// A connLimit keeps one port within maxConnections. It never turns a new connection away, since that may be the
// kubelet's probe. It closes the oldest one of the client that has most.
type connLimit struct {
	mu sync.Mutex
	// open has the oldest first.
	open []clientConn
}

type clientConn struct {
	net.Conn
	client string
}

// track is an http.Server's ConnState.
func (l *connLimit) track(conn net.Conn, state http.ConnState) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if state == http.StateClosed {
		l.open = slices.DeleteFunc(l.open, func(c clientConn) bool { return c.Conn == conn })
	}
	if state != http.StateNew {
		return
	}
	client, _, _ := net.SplitHostPort(conn.RemoteAddr().String())
	l.open = append(l.open, clientConn{conn, client})
	if len(l.open) <= maxConnections {
		return
	}
	counts, most := map[string]int{}, 0
	for _, c := range l.open {
		counts[c.client]++
		most = max(most, counts[c.client])
	}
	oldest := slices.IndexFunc(l.open, func(c clientConn) bool { return counts[c.client] == most })
	_ = l.open[oldest].Close()
	l.open = slices.Delete(l.open, oldest, oldest+1)
}

// fewAtOnce makes requests wait for each other, for as long as their connections last.
func fewAtOnce(handler http.Handler) http.Handler {
	running := make(chan struct{}, scrapesAtOnce)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		select {
		case running <- struct{}{}:
			defer func() { <-running }()
			handler.ServeHTTP(w, r)
		case <-r.Context().Done():
		}
	})
}

// withoutBody refuses a request that has a body. No route reads one, and with a body unread the server would not
// tell a waiting handler that its connection has closed.
func withoutBody(handler http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.ContentLength != 0 {
			http.Error(w, "a request may have no body", http.StatusRequestEntityTooLarge)
			return
		}
		handler.ServeHTTP(w, r)
	})
}

// Package fleettest stands in for what the kubectl plugin talks to: the kubelet's end of a
// port-forward, and a whole cluster with its agents. Only tests import it.
package fleettest

import (
	"fmt"
	"io"
	"net"
	"net/http"

	"github.com/gorilla/websocket"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/tools/portforward"
	"k8s.io/streaming/pkg/httpstream"
	"k8s.io/streaming/pkg/httpstream/spdy"
)

// Forward serves one port-forward, for one connection, and returns when the client leaves.
// Like a runtime, it reports a failure of dial on the error stream.
func Forward(w http.ResponseWriter, r *http.Request, dial func(port string) (net.Conn, error)) {
	type opened struct {
		stream  httpstream.Stream
		replied <-chan struct{}
	}
	arrivals := make(chan opened, 2)
	conn := upgrade(w, r, func(stream httpstream.Stream, replied <-chan struct{}) error {
		arrivals <- opened{stream, replied}
		return nil
	})
	if conn == nil {
		return
	}
	defer func() { _ = conn.Close() }()

	streams := map[string]httpstream.Stream{}
	for range cap(arrivals) {
		select {
		case arrival := <-arrivals:
			<-arrival.replied
			streams[arrival.stream.Headers().Get(corev1.StreamType)] = arrival.stream
		case <-conn.CloseChan():
			return
		}
	}
	data, complaints := streams[corev1.StreamTypeData], streams[corev1.StreamTypeError]
	if err := splice(data, dial); err != nil {
		_, _ = fmt.Fprint(complaints, "error forwarding port: ", err)
	}
	_ = data.Close()
	_ = complaints.Close()
	<-conn.CloseChan()
}

// upgrade speaks SPDY, in a WebSocket if the client asks for one. It returns nil if that fails.
func upgrade(w http.ResponseWriter, r *http.Request, accept httpstream.NewStreamHandler) httpstream.Connection {
	if !websocket.IsWebSocketUpgrade(r) {
		if _, err := httpstream.Handshake(r, w, []string{portforward.PortForwardProtocolV1Name}); err != nil {
			return nil
		}
		return spdy.NewResponseUpgrader().UpgradeResponse(w, r, accept)
	}
	upgrader := websocket.Upgrader{Subprotocols: websocket.Subprotocols(r)}
	socket, err := upgrader.Upgrade(w, r, nil)
	if err != nil {
		return nil
	}
	conn, _ := spdy.NewServerConnection(portforward.NewTunnelingConnection("server", socket), accept)
	return conn
}

func splice(data httpstream.Stream, dial func(port string) (net.Conn, error)) error {
	target, err := dial(data.Headers().Get(corev1.PortHeader))
	if err != nil {
		return err
	}
	defer func() { _ = target.Close() }()
	go func() {
		// This ends when the client leaves.
		_, _ = io.Copy(target, data)
		_ = target.Close()
	}()
	_, _ = io.Copy(data, target)
	return nil
}

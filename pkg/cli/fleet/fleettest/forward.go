// Package fleettest stands in for what the kubectl plugin talks to: the kubelet's end of a
// port-forward, and a whole cluster with its agents. Only tests import it.
package fleettest

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strconv"

	"github.com/gorilla/websocket"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/tools/portforward"
	"k8s.io/klog/v2"
	"k8s.io/streaming/pkg/httpstream"
	"k8s.io/streaming/pkg/httpstream/spdy"
	"k8s.io/streaming/pkg/httpstream/wsstream"
)

// Forward serves one port-forward, for one connection, and returns when the client leaves.
// Like a runtime, it reports a failure of dial on the error stream.
func Forward(w http.ResponseWriter, r *http.Request, dial func(port string) (net.Conn, error)) {
	if wantsChannels(r) {
		forwardChannels(w, r, dial)
	} else {
		forwardSPDY(w, r, dial)
	}
}

const channelProtocol = "v4." + wsstream.ChannelWebSocketProtocol

func wantsChannels(r *http.Request) bool {
	return slices.Contains(websocket.Subprotocols(r), channelProtocol)
}

// forwardChannels uses the library that the runtimes use.
func forwardChannels(w http.ResponseWriter, r *http.Request, dial func(port string) (net.Conn, error)) {
	// The API server takes "ports", and sends the kubelet "port".
	port := cmp.Or(r.FormValue("ports"), r.FormValue(corev1.PortHeader))
	number, _ := strconv.ParseUint(port, 10, 16)
	conn := wsstream.NewConn(map[string]wsstream.ChannelProtocolConfig{
		channelProtocol: {Binary: true, Channels: []wsstream.ChannelType{wsstream.ReadWriteChannel, wsstream.WriteChannel}},
	})
	// The library would log each close as an error.
	_, streams, err := conn.Open(w, r.WithContext(klog.NewContext(r.Context(), klog.Logger{})))
	if err != nil {
		return
	}
	defer func() { _ = conn.Close() }()
	for _, stream := range streams {
		_ = binary.Write(stream, binary.LittleEndian, uint16(number))
	}
	splice(streams[0], streams[1], port, dial)
}

func forwardSPDY(w http.ResponseWriter, r *http.Request, dial func(port string) (net.Conn, error)) {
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
	splice(data, complaints, data.Headers().Get(corev1.PortHeader), dial)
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

func splice(data io.ReadWriter, complaints io.Writer, port string, dial func(port string) (net.Conn, error)) {
	target, err := dial(port)
	if err != nil {
		_, _ = fmt.Fprint(complaints, "error forwarding port: ", err)
		return
	}
	defer func() { _ = target.Close() }()
	go func() {
		// This ends when the client leaves.
		_, _ = io.Copy(target, data)
		_ = target.Close()
	}()
	_, _ = io.Copy(data, target)
}

package fleet

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"strconv"

	gorilla "github.com/gorilla/websocket"
	"k8s.io/client-go/transport/websocket"

	"istio-cni/pkg/cli/cluster"
)

// channelProtocol is the port-forward of Kubernetes' client libraries, which the runtime serves itself. It costs far
// less than kubectl's SPDY, for which each end sets up a compressor of a megabyte.
const channelProtocol = "v4.channel.k8s.io"

// Each message begins with the number of its channel.
const (
	dataChannel = iota
	errorChannel
)

// forwardByChannels makes the request through a WebSocket with channelProtocol.
func (a *apiServer) forwardByChannels(
	ctx context.Context, pod *cluster.Pod, port uint16, path string,
) (response, error) {
	url := a.portForward(pod).Param("ports", strconv.Itoa(int(port))).URL()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url.String(), nil)
	if err != nil {
		return response{}, err
	}
	transport, holder, err := websocket.RoundTripperFor(a.config)
	if err != nil {
		return response{}, err
	}
	// Each port-forward is a connection of its own. To resume a session spares the API server a signature.
	if direct, ok := holder.(*websocket.RoundTripper); ok && direct.TLSConfig != nil {
		direct.TLSConfig.ClientSessionCache = a.sessions
	}
	conn, err := websocket.Negotiate(transport, holder, request, channelProtocol)
	if err != nil {
		return response{}, fmt.Errorf("cannot port-forward to the agent: %w", err)
	}
	// The caller cancels ctx as soon as it has the answer.
	context.AfterFunc(ctx, func() { _ = conn.Close() })
	conn.SetReadLimit(maxAnswer)
	stream := &channelStream{conn: conn}
	got, err := exchange(stream, path)
	return got, withReason(err, stream.reason)
}

// A channelStream is the data channel of a port-forward. It ends when the error channel gives a reason.
type channelStream struct {
	conn           *gorilla.Conn
	unread, reason []byte
	// begun says which channels have had their first message, which only repeats the port.
	begun [errorChannel + 1]bool
}

func (s *channelStream) Write(data []byte) (int, error) {
	// If the runtime has already hung up, only a read can tell why.
	_ = s.conn.WriteMessage(gorilla.BinaryMessage, append([]byte{dataChannel}, data...))
	return len(data), nil
}

func (s *channelStream) Read(buffer []byte) (int, error) {
	for len(s.unread) == 0 {
		if s.reason != nil {
			return 0, errNotForwarded
		}
		_, message, err := s.conn.ReadMessage()
		switch {
		case gorilla.IsCloseError(err, gorilla.CloseNormalClosure):
			return 0, io.EOF
		case err != nil:
			return 0, err
		case len(message) < 2 || message[0] > errorChannel:
		case !s.begun[message[0]]:
			s.begun[message[0]] = true
		case message[0] == errorChannel:
			s.reason = message[1:min(len(message), maxReason)]
		default:
			s.unread = message[1:]
		}
	}
	n := copy(buffer, s.unread)
	s.unread = s.unread[n:]
	return n, nil
}

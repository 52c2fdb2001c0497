package fleet

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strconv"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/portforward"
	"k8s.io/client-go/transport/spdy"
	"k8s.io/streaming/pkg/httpstream"

	"istio-cni/pkg/cli/cluster"
)

const (
	// maxAnswer limits what one agent can make us hold, in bytes. An agent stops adding rules to a bundle at
	// half of this.
	maxAnswer = 32 << 20
	// maxReason limits the runtime's reason for a port-forward that failed.
	maxReason = 1024
)

var (
	errTooLong   = fmt.Errorf("the agent's answer is longer than %d MiB", maxAnswer>>20)
	errForbidden = errors.New("the port-forward was refused")
	// errNotForwarded means that the runtime could not connect to the port.
	errNotForwarded = errors.New("the port-forward failed")
)

// A response is what came back through a port-forward.
type response struct {
	status int
	body   []byte
}

// fetch makes one GET request to a port on a pod's loopback. It opens no port on this machine.
func (a *apiServer) fetch(ctx context.Context, pod *cluster.Pod, port uint16, path string) (response, error) {
	type result struct {
		response
		err error
	}
	// The library's calls take no context, so they run apart. The goroutine ends when ctx closes its
	// connection, or, in a SPDY handshake, when the server gives up.
	done := make(chan result, 1)
	go func() {
		got, err := a.forwardByChannels(ctx, pod, port, path)
		if isRefusedUpgrade(err) {
			got, err = a.forwardBySPDY(ctx, pod, port, path)
		}
		done <- result{got, err}
	}()
	select {
	case got := <-done:
		return got.response, got.err
	case <-ctx.Done():
		return response{}, ctx.Err()
	}
}

func isRefusedUpgrade(err error) bool {
	return httpstream.IsUpgradeFailure(err) || httpstream.IsHTTPSProxyError(err)
}

func (a *apiServer) portForward(pod *cluster.Pod) *rest.Request {
	pods := query{group: coreGroup, resource: "pods", namespace: pod.Namespace}
	return a.request(pods).Name(pod.Name).SubResource("portforward").Timeout(0)
}

// forwardBySPDY is for a proxy before the API server that lets through only what kubectl speaks.
func (a *apiServer) forwardBySPDY(ctx context.Context, pod *cluster.Pod, port uint16, path string) (response, error) {
	conn, err := a.dial(ctx, pod)
	if err != nil {
		return response{}, err
	}
	// The caller cancels ctx as soon as it has the answer.
	context.AfterFunc(ctx, func() { _ = conn.Close() })

	errorStream, err := openStream(conn, corev1.StreamTypeError, port)
	if err != nil {
		return response{}, err
	}
	// This closes only our side, on which we have nothing to say.
	_ = errorStream.Close()
	reason := make(chan []byte, 1)
	go func() {
		text, _ := io.ReadAll(io.LimitReader(errorStream, maxReason))
		reason <- text
	}()
	data, err := openStream(conn, corev1.StreamTypeData, port)
	if err != nil {
		return response{}, err
	}
	got, err := exchange(data, path)
	if err == nil || errors.Is(err, errTooLong) {
		return got, err
	}
	// The runtime ends the error stream once the data stream is gone.
	_ = data.Reset()
	return response{}, withReason(err, <-reason)
}

// withReason words the error of an exchange, which may be nil. reason is the runtime's, if it gave one.
func withReason(err error, reason []byte) error {
	switch {
	case err == nil || errors.Is(err, errTooLong):
		return err
	case len(reason) > 0:
		return fmt.Errorf("%w: %s", errNotForwarded, reason)
	}
	return fmt.Errorf("the agent's answer broke off: %w", err)
}

// dial connects as kubectl port-forward does: by WebSocket, or by SPDY where that is refused.
func (a *apiServer) dial(ctx context.Context, pod *cluster.Pod) (httpstream.Connection, error) {
	url := a.portForward(pod).URL()
	var lastStatus int
	config := rest.CopyConfig(a.config)
	config.Wrap(func(next http.RoundTripper) http.RoundTripper { return handshake{ctx, next, &lastStatus} })
	webSocket, err := portforward.NewSPDYOverWebsocketDialerForStreaming(url, config)
	if err != nil {
		return nil, err
	}
	transport, upgrader, err := spdy.RoundTripperFor(config)
	if err != nil {
		return nil, err
	}
	plain := spdy.NewDialerForStreaming(upgrader, &http.Client{Transport: transport}, http.MethodPost, url)
	dialer := portforward.NewFallbackDialerForStreaming(webSocket, plain, isRefusedUpgrade)
	conn, _, err := dialer.Dial(portforward.PortForwardProtocolV1Name)
	switch {
	case err == nil:
		return conn, nil
	case lastStatus == http.StatusForbidden:
		return nil, fmt.Errorf("%w: %w", errForbidden, err)
	}
	return nil, fmt.Errorf("cannot port-forward to the agent: %w", err)
}

// handshake gives a context to the library's requests, and keeps the status that its errors drop.
type handshake struct {
	ctx    context.Context
	next   http.RoundTripper
	status *int
}

func (h handshake) RoundTrip(request *http.Request) (*http.Response, error) {
	answer, err := h.next.RoundTrip(request.WithContext(h.ctx))
	if err == nil {
		*h.status = answer.StatusCode
	}
	return answer, err
}

func openStream(conn httpstream.Connection, kind string, port uint16) (httpstream.Stream, error) {
	headers := http.Header{}
	headers.Set(corev1.StreamType, kind)
	headers.Set(corev1.PortHeader, strconv.Itoa(int(port)))
	headers.Set(corev1.PortForwardRequestIDHeader, "0")
	stream, err := conn.CreateStream(headers)
	if err != nil {
		return nil, fmt.Errorf("cannot port-forward to the agent: %w", err)
	}
	return stream, nil
}

// exchange speaks HTTP on a stream.
func exchange(stream io.ReadWriter, path string) (response, error) {
	request, err := http.NewRequest(http.MethodGet, "http://localhost"+path, nil)
	if err != nil {
		return response{}, err
	}
	request.Close = true
	if err := request.Write(stream); err != nil {
		return response{}, err
	}
	limited := &io.LimitedReader{R: stream, N: maxAnswer}
	got, err := readResponse(limited, request)
	if limited.N == 0 {
		return response{}, errTooLong
	}
	return got, err
}

func readResponse(stream io.Reader, request *http.Request) (response, error) {
	answer, err := http.ReadResponse(bufio.NewReader(stream), request)
	if err != nil {
		return response{}, err
	}
	defer func() { _ = answer.Body.Close() }()
	body, err := io.ReadAll(answer.Body)
	return response{answer.StatusCode, body}, err
}

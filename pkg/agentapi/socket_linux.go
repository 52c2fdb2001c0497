package agentapi

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"istio-cni/pkg/netns"
)

const (
	maxRequest = 1 << 20
	maxReply   = 64 << 20
)

// SocketPath returns where the agent listens.
func SocketPath(runDir string) string { return filepath.Join(runDir, "agent.sock") }

// Call sends one request, with ns if it is not nil. An error means that no agent answered.
func Call(runDir string, deadline time.Time, req Request, ns *netns.NS) (reply Reply, err error) {
	line, err := json.Marshal(req)
	if err != nil {
		return reply, err
	}
	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: SocketPath(runDir)})
	if err != nil {
		return reply, err
	}
	defer func() { _ = conn.Close() }()
	if err := errors.Join(conn.SetDeadline(deadline), netns.Send(conn, append(line, '\n'), ns)); err != nil {
		return reply, err
	}
	answer, err := bufio.NewReader(io.LimitReader(conn, maxReply)).ReadBytes('\n')
	// Nearly every reply to the plugin is empty, and a first decoding would add a tenth to its run time.
	if err == nil && string(answer) != "{}\n" {
		err = json.Unmarshal(answer, &reply)
	}
	if err != nil {
		return reply, fmt.Errorf("reading the agent's reply: %w", err)
	}
	return reply, nil
}

// Receive reads a request. The caller owns the namespace, which is nil if none came.
func Receive(conn *net.UnixConn) (req Request, ns *netns.NS, err error) {
	head, control := make([]byte, 1024), make([]byte, unix.CmsgSpace(4))
	n, controlLen, _, _, err := conn.ReadMsgUnix(head, control)
	if err != nil {
		return req, nil, fmt.Errorf("reading the request: %w", err)
	}
	messages, _ := unix.ParseSocketControlMessage(control[:controlLen])
	for _, message := range messages {
		fds, _ := unix.ParseUnixRights(&message)
		for _, fd := range fds {
			ns.Close()
			ns, err = netns.FromFD(fd, "the request's descriptor")
		}
	}
	if err == nil {
		req, err = decode(io.MultiReader(bytes.NewReader(head[:n]), conn))
	}
	if err != nil {
		ns.Close()
		return req, nil, err
	}
	return req, ns, nil
}

func decode(r io.Reader) (req Request, err error) {
	line, err := bufio.NewReaderSize(io.LimitReader(r, maxRequest+1), 1024).ReadBytes('\n')
	if len(line) > maxRequest {
		return req, fmt.Errorf("the request is larger than the limit of %d bytes", maxRequest)
	}
	if err == nil {
		err = json.Unmarshal(line, &req)
	}
	if err != nil {
		return req, fmt.Errorf("reading the request: %w", err)
	}
	return req, nil
}

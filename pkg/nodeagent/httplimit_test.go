package nodeagent

import (
	"errors"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

func TestAPortUnderLoadStillAnswersAProbe(t *testing.T) {
	listener, err := net.Listen("unix", filepath.Join(t.TempDir(), "s"))
	if err != nil {
		t.Fatal(err)
	}
	healthy := func() error { return nil }
	go serveHTTP(t.Context(), listener, healthHandler(healthy, healthy))
	send := func(text string) net.Conn {
		conn, err := net.Dial("unix", listener.Addr().String())
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = conn.Close() })
		_ = conn.SetDeadline(time.Now().Add(5 * time.Second))
		_, _ = io.WriteString(conn, "GET /healthz HTTP/1.1\r\nHost: a\r\n"+text)
		return conn
	}
	var slow []net.Conn
	for range 2 * maxConnections {
		slow = append(slow, send(""))
	}
	for _, conn := range slow[:maxConnections] {
		if _, err := io.ReadAll(conn); errors.Is(err, os.ErrDeadlineExceeded) {
			t.Fatal("a connection beyond the limit stays open")
		}
	}
	for rest, want := range map[string]string{
		"\r\n":                                  " 200 ",
		"A: " + strings.Repeat("a", 20_000):     " 431 ",
		"Content-Length: 1000000000\r\n\r\nabc": " 413 ",
	} {
		if answer, _ := io.ReadAll(send(rest)); !strings.Contains(string(answer), want) {
			t.Errorf("got %q, want%s", answer, want)
		}
	}
}

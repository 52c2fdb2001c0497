// Command standin plays each program of the end-to-end test's pods. Its proxies put their name
// ahead of what they relay, so a reply shows the way that its connection took.
package main

import (
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"os/signal"
	"syscall"
	"time"

	"istio-cni/test/internal/ztunnel"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	flag.Parse()
	// With no role it is the pause container.
	switch flag.Arg(0) {
	case "app":
		app(ctx, flag.Arg(1))
	case "get":
		fmt.Print(get(flag.Arg(1)))
		return
	case "expect":
		expect(flag.Arg(1), flag.Arg(2))
		return
	case "await":
		await()
		return
	case "repeat":
		repeat(flag.Arg(1))
		return
	case "validate":
		validate()
		return
	case "proxy":
		must(proxy{name: "envoy"}.start(ctx))
		ready, err := net.Listen("tcp", ":15021")
		must(err)
		serve(ctx, ready, func(*net.TCPConn) {})
	case "ztunnel":
		ztunnel.Start("/var/run/ztunnel/ztunnel.sock", servePods(ctx))
	}
	<-ctx.Done()
}

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// serve runs handle for each connection until ctx is done.
func serve(ctx context.Context, listener net.Listener, handle func(*net.TCPConn)) {
	context.AfterFunc(ctx, func() { _ = listener.Close() })
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			go func() {
				defer func() { _ = conn.Close() }()
				_ = conn.SetDeadline(time.Now().Add(5 * time.Second))
				handle(conn.(*net.TCPConn))
			}()
		}
	}()
}

// app logs the reply to its very first connection, says hello on 8080, and answers probes on 8081.
func app(ctx context.Context, target string) {
	if target != "" {
		fmt.Println(get(target))
	}
	listener, err := net.Listen("tcp", ":8080")
	must(err)
	serve(ctx, listener, func(conn *net.TCPConn) { _, _ = io.WriteString(conn, "hello") })
	health := http.Server{
		Addr:        ":8081",
		Handler:     http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}),
		ReadTimeout: 5 * time.Second,
	}
	go func() { must(health.ListenAndServe()) }()
}

// expect connects once, and fails unless it gets this reply.
func expect(target, want string) {
	if reply := get(target); reply != want {
		log.Fatalf("got %q, want %q", reply, want)
	}
}

// await returns once the pod's app listens, which is after its first connection.
func await() {
	for deadline := time.Now().Add(30 * time.Second); get("127.0.0.1:8080") != "hello"; {
		if time.Now().After(deadline) {
			log.Fatal("the app does not listen")
		}
		time.Sleep(10 * time.Millisecond)
	}
}

func get(target string) string {
	conn, err := net.DialTimeout("tcp", target, 5*time.Second)
	if err != nil {
		return err.Error()
	}
	defer func() { _ = conn.Close() }()
	_ = conn.SetDeadline(time.Now().Add(5 * time.Second))
	reply, _ := io.ReadAll(conn)
	return string(reply)
}

// repeat connects again and again until its input ends. It prints the first reply, to show that it
// has begun, and at the end how often it got each reply.
func repeat(target string) {
	ctx, stop := context.WithCancel(context.Background())
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin)
		stop()
	}()
	out := json.NewEncoder(os.Stdout)
	must(out.Encode(get(target)))
	replies := map[string]int{}
	for ctx.Err() == nil {
		replies[get(target)]++
		time.Sleep(2 * time.Millisecond)
	}
	must(out.Encode(replies))
}

// validate does as istio-validation: a connection to 127.0.0.6:15002 must come back to it.
func validate() {
	tellPort := func(conn *net.TCPConn) { _, _ = fmt.Fprint(conn, destination(conn).Port()) }
	for _, port := range []string{"15001", "15006"} {
		listener, err := net.Listen("tcp", "127.0.0.1:"+port)
		must(err)
		serve(context.Background(), listener, tellPort)
	}
	dialer := net.Dialer{Timeout: time.Second, LocalAddr: &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)}}
	conn, err := dialer.Dial("tcp", "127.0.0.6:15002")
	if err == nil {
		reply, _ := io.ReadAll(conn)
		if string(reply) == "15002" {
			return
		}
	}
	os.Exit(126)
}

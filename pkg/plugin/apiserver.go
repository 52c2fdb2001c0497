package plugin

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strconv"
	"time"

	"istio-cni/pkg/mesh"
)

const (
	maxFailures    = 4
	retryStep      = 200 * time.Millisecond
	attemptTimeout = 4 * time.Second
	maxObject      = 8 << 20
)

var errNoSuchPod = errors.New("no such pod")

// fetch reads the pod and its namespace's labels from the API server.
func (c *call) fetch(ctx context.Context) (*mesh.Pod, map[string]string, error) {
	api, err := readKubeconfig(c.Kubernetes.Kubeconfig)
	if err != nil {
		return nil, nil, err
	}
	defer api.client.CloseIdleConnections()
	var pod mesh.Pod
	var namespace struct{ Metadata mesh.Meta }
	path := "/api/v1/namespaces/" + url.PathEscape(c.sandbox.Namespace)
	err = api.get(ctx, path+"/pods/"+url.PathEscape(c.sandbox.Name), &pod)
	if err == nil && c.Ambient {
		err = api.get(ctx, path, &namespace)
	}
	return &pod, namespace.Metadata.Labels, err
}

type apiServer struct {
	url, token string
	client     *http.Client
}

// An answer says what came of one attempt, besides its error.
type answer struct {
	// final says that another attempt would get the same.
	final bool
	// retryAfter is the pause that a busy server asks for.
	retryAfter time.Duration
}

// get rides out a lost connection or one API server's restart, and waits as long as a busy server asks.
func (a *apiServer) get(ctx context.Context, path string, into any) error {
	for failures := 0; ; {
		got, err := a.getOnce(ctx, path, into)
		pause := got.retryAfter
		if pause == 0 {
			failures++
			pause = time.Duration(failures) * retryStep
		}
		deadline, _ := ctx.Deadline()
		if err == nil || got.final || failures == maxFailures || time.Until(deadline) < pause {
			return err
		}
		time.Sleep(pause)
	}
}

func (a *apiServer) getOnce(ctx context.Context, path string, into any) (answer, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, a.url+path, nil)
	if err != nil {
		return answer{final: true}, err
	}
	if a.token != "" {
		req.Header.Set("Authorization", "Bearer "+a.token)
	}
	resp, err := a.client.Do(req)
	if err != nil {
		return answer{}, err
	}
	defer func() { _ = resp.Body.Close() }()

	switch resp.StatusCode {
	case http.StatusOK:
		return answer{}, json.NewDecoder(io.LimitReader(resp.Body, maxObject)).Decode(into)
	case http.StatusNotFound:
		return answer{final: true}, errNoSuchPod
	}
	isBusy := resp.StatusCode == http.StatusTooManyRequests || resp.StatusCode >= http.StatusInternalServerError
	// Kubernetes sends seconds, and never a date.
	seconds, _ := strconv.ParseUint(resp.Header.Get("Retry-After"), 10, 16)
	return answer{!isBusy, time.Duration(seconds) * time.Second}, fmt.Errorf("GET %s: %s", path, resp.Status)
}

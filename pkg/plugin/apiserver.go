package plugin

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"

	"istio-cni/pkg/mesh"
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

// get tries a few times, to ride out a lost connection or one API server's restart.
func (a *apiServer) get(ctx context.Context, path string, into any) (err error) {
	for attempt := 1; ; attempt++ {
		var status int
		if status, err = a.getOnce(ctx, path, into); err == nil || attempt == 4 || status/100 == 4 && status != http.StatusTooManyRequests {
			return err
		}
		select {
		case <-ctx.Done():
			return err
		case <-time.After(time.Duration(attempt) * 200 * time.Millisecond):
		}
	}
}

func (a *apiServer) getOnce(ctx context.Context, path string, into any) (status int, err error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, a.url+path, nil)
	if err != nil {
		return 0, err
	}
	if a.token != "" {
		req.Header.Set("Authorization", "Bearer "+a.token)
	}
	resp, err := a.client.Do(req)
	if err != nil {
		return 0, err
	}
	defer func() { _ = resp.Body.Close() }()
	switch resp.StatusCode {
	case http.StatusOK:
		err = json.NewDecoder(io.LimitReader(resp.Body, 8<<20)).Decode(into)
	case http.StatusNotFound:
		err = errNoSuchPod
	default:
		err = fmt.Errorf("GET %s: %s", path, resp.Status)
	}
	return resp.StatusCode, err
}

// kubeconfig has what Istio's installers and ours write, and client certificates.
type kubeconfig struct {
	Current  string `yaml:"current-context"`
	Contexts []struct {
		Name    string
		Context struct{ Cluster, User string }
	}
	Clusters []struct {
		Name    string
		Cluster cluster
	}
	Users []struct {
		Name string
		User user
	}
}

type cluster struct {
	Server     string
	ServerName string `yaml:"tls-server-name"`
	Insecure   bool   `yaml:"insecure-skip-tls-verify"`
	CAFile     string `yaml:"certificate-authority"`
	CAData     string `yaml:"certificate-authority-data"`
}

type user struct {
	Token     string
	TokenFile string `yaml:"tokenFile"`
	CertFile  string `yaml:"client-certificate"`
	CertData  string `yaml:"client-certificate-data"`
	KeyFile   string `yaml:"client-key"`
	KeyData   string `yaml:"client-key-data"`
}

func (k *kubeconfig) current() (c cluster, u user) {
	for _, context := range k.Contexts {
		if context.Name != k.Current {
			continue
		}
		for _, named := range k.Clusters {
			if named.Name == context.Context.Cluster {
				c = named.Cluster
			}
		}
		for _, named := range k.Users {
			if named.Name == context.Context.User {
				u = named.User
			}
		}
	}
	return c, u
}

func readKubeconfig(path string) (*apiServer, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	var k kubeconfig
	// The parser's own message could quote a token.
	if yaml.Unmarshal(data, &k) != nil {
		return nil, fmt.Errorf("%s is not a kubeconfig", path)
	}
	c, u := k.current()
	if c.Server == "" {
		return nil, fmt.Errorf("%s names no server for its current-context", path)
	}
	load := func(encoded, file string) []byte {
		data, failure := base64.StdEncoding.DecodeString(encoded)
		if encoded == "" && file != "" {
			if !filepath.IsAbs(file) {
				file = filepath.Join(filepath.Dir(path), file)
			}
			data, failure = os.ReadFile(file)
		}
		err = errors.Join(err, failure)
		return data
	}
	settings := &tls.Config{ServerName: c.ServerName, InsecureSkipVerify: c.Insecure}
	if ca := load(c.CAData, c.CAFile); len(ca) > 0 {
		settings.RootCAs = x509.NewCertPool()
		settings.RootCAs.AppendCertsFromPEM(ca)
	}
	if cert := load(u.CertData, u.CertFile); len(cert) > 0 {
		pair, failure := tls.X509KeyPair(cert, load(u.KeyData, u.KeyFile))
		settings.Certificates, err = []tls.Certificate{pair}, errors.Join(err, failure)
	}
	if u.Token == "" {
		u.Token = string(load("", u.TokenFile))
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	// The runtime's proxy variables are meant for pulling images, so the transport uses none.
	client := &http.Client{Transport: &http.Transport{TLSClientConfig: settings}, Timeout: 4 * time.Second}
	return &apiServer{strings.TrimSuffix(c.Server, "/"), strings.TrimSpace(u.Token), client}, nil
}

package plugin

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"

	"go.yaml.in/yaml/v3"
)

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
	files := loader{dir: filepath.Dir(path)}
	settings := files.tlsConfig(c, u)
	if u.Token == "" {
		u.Token = string(files.load("", u.TokenFile))
	}
	if files.err != nil {
		return nil, fmt.Errorf("%s: %w", path, files.err)
	}
	// The runtime's proxy variables are meant for pulling images, so the transport uses none.
	client := &http.Client{Transport: &http.Transport{TLSClientConfig: settings}, Timeout: attemptTimeout}
	return &apiServer{strings.TrimSuffix(c.Server, "/"), strings.TrimSpace(u.Token), client}, nil
}

// A loader reads what a kubeconfig holds or names, and collects the errors.
type loader struct {
	dir string
	err error
}

func (l *loader) load(encoded, file string) []byte {
	data, err := base64.StdEncoding.DecodeString(encoded)
	if encoded == "" && file != "" {
		if !filepath.IsAbs(file) {
			file = filepath.Join(l.dir, file)
		}
		data, err = os.ReadFile(file)
	}
	l.err = errors.Join(l.err, err)
	return data
}

func (l *loader) tlsConfig(c cluster, u user) *tls.Config {
	settings := &tls.Config{ServerName: c.ServerName, InsecureSkipVerify: c.Insecure}
	if ca := l.load(c.CAData, c.CAFile); len(ca) > 0 {
		settings.RootCAs = x509.NewCertPool()
		settings.RootCAs.AppendCertsFromPEM(ca)
	}
	if cert := l.load(u.CertData, u.CertFile); len(cert) > 0 {
		pair, err := tls.X509KeyPair(cert, l.load(u.KeyData, u.KeyFile))
		settings.Certificates = []tls.Certificate{pair}
		l.err = errors.Join(l.err, err)
	}
	return settings
}

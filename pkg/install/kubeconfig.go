package install

import (
	"encoding/json"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"

	"istio-cni/pkg/agentapi"
)

func (i *Installer) kubeconfigPath() string {
	return filepath.Join(i.entry.RunDir, agentapi.KubeconfigFile)
}

// syncKubeconfig writes the plugin's credentials, or removes them if it is to have none.
func (i *Installer) syncKubeconfig() (wrote bool, err error) {
	e := edit{path: i.kubeconfigPath(), mode: i.set.KubeconfigMode}
	if i.set.WriteKubeconfig {
		e.data, err = i.kubeconfig()
		if err != nil {
			return false, fmt.Errorf("making the plugin's kubeconfig: %w", err)
		}
	}
	info, err := os.Stat(e.path)
	wrongMode := err == nil && info.Mode().Perm() != e.mode
	if e.isDone() && !wrongMode {
		return false, nil
	}
	if err := e.apply(); err != nil {
		return false, fmt.Errorf("updating %s: %w", e.path, err)
	}
	return true, nil
}

// kubeconfig is JSON, which the plugin reads without a YAML parser.
func (i *Installer) kubeconfig() ([]byte, error) {
	type object = map[string]any
	token, err := os.ReadFile(filepath.Join(i.mounts.serviceAccount, "token"))
	if err != nil {
		return nil, err
	}
	server := net.JoinHostPort(os.Getenv("KUBERNETES_SERVICE_HOST"), os.Getenv("KUBERNETES_SERVICE_PORT"))
	cluster := object{"server": "https://" + server}
	if i.set.SkipTLSVerify {
		cluster["insecure-skip-tls-verify"] = true
	} else {
		authority, err := os.ReadFile(i.set.CAFile)
		if err != nil {
			return nil, err
		}
		cluster["certificate-authority-data"] = authority
	}
	const name = agentapi.PluginType
	return json.MarshalIndent(object{
		"apiVersion":      "v1",
		"kind":            "Config",
		"current-context": name,
		"contexts":        []object{{"name": name, "context": object{"cluster": name, "user": name}}},
		"clusters":        []object{{"name": name, "cluster": cluster}},
		"users":           []object{{"name": name, "user": object{"token": strings.TrimSpace(string(token))}}},
	}, "", "  ")
}

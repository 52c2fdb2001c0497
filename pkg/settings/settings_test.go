package settings

import (
	"fmt"
	"log/slog"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/spf13/pflag"
)

func read(t *testing.T, path string) string {
	data, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(data)
}

func TestTheReferenceMatchesTheCode(t *testing.T) {
	reference := read(t, "../../docs/reference.md")
	var flags pflag.FlagSet
	new(Settings).Flags(&flags)
	table := "| Variable | Default | Meaning |\n|---|---|---|\n"
	flags.VisitAll(func(f *pflag.Flag) {
		row := fmt.Sprintf("| `%s` | `%s` | %s |\n", variable(f.Name), f.DefValue, f.Usage)
		table += strings.ReplaceAll(row, " `` ", " ")
	})
	if !strings.Contains(reference, "\n"+table+"\n") {
		t.Errorf("docs/reference.md should have this table:\n%s", table)
	}

	reference += read(t, "../../docs/capture.md")
	known := map[string]bool{}
	namePatterns := map[string]string{
		"../annotation/annotation.go": `= "(.+)"`,
		"../mesh/selector.go":         `dataplaneMode = "(.+)"`,
		"../nodeagent/metrics.go":     `"((?:istio_cni|ztunnel|nodeagent)_\w+)"`,
	}
	for file, pattern := range namePatterns {
		for _, match := range regexp.MustCompile(pattern).FindAllStringSubmatch(read(t, file), -1) {
			name := match[1]
			known[name] = true
			if !strings.Contains(reference, "`"+name+"`") {
				t.Errorf("docs/reference.md and docs/capture.md lack %s", name)
			}
		}
	}
	firstColumn := regexp.MustCompile("(?m)^\\| `([a-z.]*istio\\.io/.+?|istio_cni_.+?)`")
	for _, match := range firstColumn.FindAllStringSubmatch(reference, -1) {
		if !known[match[1]] {
			t.Errorf("the code lacks %s", match[1])
		}
	}
}

func TestVariablesAsPeopleWriteThem(t *testing.T) {
	for name, value := range map[string]string{
		"REPAIR_NODE_NAME":              "node",
		"AMBIENT_ENABLED":               " True\r\n",
		"EXCLUDE_NAMESPACES":            "a, b,\nc,",
		"NATIVE_NFTABLES":               "",
		"KUBECONFIG_MODE":               "416",
		"LOG_OUTPUT_LEVEL":              "default:warn,cni:debug",
		"MONITORING_PORT":               "1",
		"ISTIO_OWNED_CNI_CONF_FILENAME": "01.conflist",
	} {
		t.Setenv(name, value)
	}
	var s Settings
	var flags pflag.FlagSet
	s.Flags(&flags)
	for _, err := range []error{flags.Parse([]string{"--monitoring-port=2"}), FromEnvironment(&flags), s.Validate()} {
		if err != nil {
			t.Fatal(err)
		}
	}
	got := fmt.Sprintln(s.Node, s.Mesh.Ambient, s.Mesh.ExcludeNamespaces, s.Backend.Native,
		s.Install.KubeconfigMode, s.Log.Level == slog.LevelDebug, s.MetricsPort, s.Install.OwnedName)
	if want := "node true [a b c] <nil> -rw-r----- true 2 01.conflist\n"; got != want {
		t.Errorf("got %swant %s", got, want)
	}
}

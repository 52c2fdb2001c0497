package fleet

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"go.yaml.in/yaml/v3"
	utiljson "k8s.io/apimachinery/pkg/util/json"
	"k8s.io/cli-runtime/pkg/printers"

	"istio-cni/pkg/cli"
	"istio-cni/pkg/cli/cluster"
)

// The formats that kubectl's users expect.
const (
	nameFormat     = "name"
	yamlFormat     = "yaml"
	jsonPathFormat = "jsonpath="
)

// outputOf returns nil for a command that has no -o.
func outputOf(cmd *cobra.Command) *cli.Output {
	flag := cmd.Flags().Lookup("output")
	if flag == nil {
		return nil
	}
	output, _ := flag.Value.(*cli.Output)
	return output
}

// offerFormats gives a command those of kubectl's formats that all have.
func offerFormats(cmd *cobra.Command) {
	if output := outputOf(cmd); output != nil {
		output.Offer(cli.Wide, nil)
		output.Offer(yamlFormat, func(string) (cli.Converter, error) { return toYAML, nil })
		output.Offer(jsonPathFormat, parseJSONPath)
	}
}

var errNoNames = errors.New("-o name is for pods in a cluster, and not for connections or manifests")

// offerNames gives -o name to a command whose JSON form is a T. pods returns NAMESPACE/POD of those to print.
func offerNames[T any](cmd *cobra.Command, pods func(T) []string) *cobra.Command {
	convert := func(value any) ([]byte, error) {
		result, ok := value.(T)
		if !ok || cmd.Flags().Changed("filename") {
			return nil, errNoNames
		}
		var page cli.Page
		for _, key := range slices.Compact(slices.Sorted(slices.Values(pods(result)))) {
			_, name := cli.SplitPod(key, "")
			page.Line("pod/%s", name)
		}
		return page.Bytes(), nil
	}
	outputOf(cmd).Offer(nameFormat, func(string) (cli.Converter, error) { return convert, nil })
	return cmd
}

func podsWithFindings(findings []cluster.Folded) (pods []string) {
	for _, finding := range findings {
		pods = append(pods, finding.Pods...)
	}
	return pods
}

func podsWithFaults(report cluster.Report) (pods []string) {
	for _, pod := range report.Pods {
		if pod.HasFault() {
			pods = append(pods, pod.Namespace+"/"+pod.Name)
		}
	}
	return pods
}

func parseJSONPath(template string) (cli.Converter, error) {
	if template == "" {
		return nil, errors.New("give a template, such as jsonpath={.healthy}")
	}
	printer, err := printers.NewJSONPathPrinter(template)
	if err != nil {
		return nil, err
	}
	printer.AllowMissingKeys(true)
	return func(value any) ([]byte, error) {
		// The template's own tabs and line breaks are its layout, so the values are escaped and not the result.
		tree, err := toTree(value, func(text string) any { return cli.EscapeLine(text) })
		if err != nil {
			return nil, err
		}
		// PrintObj takes only objects, and some commands print an array.
		var out bytes.Buffer
		err = printer.Execute(&out, tree)
		return out.Bytes(), err
	}, nil
}

// toYAML returns a document that decodes to the same value as the JSON, and has no control characters.
func toYAML(value any) ([]byte, error) {
	tree, err := toTree(value, func(text string) any {
		if cli.EscapeLine(text) == text {
			return text
		}
		return &yaml.Node{Kind: yaml.ScalarNode, Style: yaml.DoubleQuotedStyle, Value: text}
	})
	if err != nil {
		return nil, err
	}
	var document strings.Builder
	encoder := yaml.NewEncoder(&document)
	encoder.SetIndent(2)
	if err := errors.Join(encoder.Encode(tree), encoder.Close()); err != nil {
		return nil, err
	}
	// The encoder leaves invisible characters as they are. Each is within double quotes, where escapes hold.
	out := []byte("---\n")
	for _, r := range document.String() {
		if char := string(r); r <= '~' || cli.EscapeLine(char) == char {
			out = append(out, char...)
		} else {
			out = fmt.Appendf(out, `\U%08x`, r)
		}
	}
	return out, nil
}

// toTree returns a value's JSON form as maps and slices, with each string replaced.
func toTree(value any, replace func(string) any) (any, error) {
	data, err := json.Marshal(value)
	if err != nil {
		return nil, err
	}
	// This decoder keeps whole numbers whole.
	var tree any
	err = utiljson.Unmarshal(data, &tree)
	return replaceStrings(tree, replace), err
}

func replaceStrings(tree any, replace func(string) any) any {
	switch node := tree.(type) {
	case string:
		return replace(node)
	case []any:
		for i, item := range node {
			node[i] = replaceStrings(item, replace)
		}
	case map[string]any:
		for key, item := range node {
			node[key] = replaceStrings(item, replace)
		}
	}
	return tree
}

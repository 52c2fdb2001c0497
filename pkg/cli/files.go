package cli

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"

	"github.com/spf13/cobra"

	"istio-cni/pkg/cli/manifest"
)

const stdin = "-"

// A file is one manifest's name and text.
type file struct {
	name string
	text []byte
}

func bindFiles(cmd *cobra.Command, names *[]string) {
	cmd.Flags().StringArrayVarP(names, "filename", "f", nil,
		"YAML or JSON manifest, a directory of them, or - for standard input; may be repeated")
}

// readFiles reads the values of -f, in their order.
func readFiles(cmd *cobra.Command, names []string) ([]file, error) {
	var files []file
	for _, name := range names {
		paths, err := manifestsAt(name)
		if err != nil {
			return nil, err
		}
		for _, path := range paths {
			text, err := readFile(cmd.InOrStdin(), path)
			if err != nil {
				return nil, err
			}
			for _, warning := range manifest.Warnings(text) {
				cmd.PrintErrln(EscapeLine("warning: " + title(path) + ": " + warning))
			}
			files = append(files, file{name: title(path), text: text})
		}
	}
	return files, nil
}

func title(path string) string {
	if path == stdin {
		return "standard input"
	}
	return path
}

// manifestsAt returns the path itself or, for a directory, the files in it that kubectl would read.
func manifestsAt(path string) ([]string, error) {
	if path == stdin {
		return []string{path}, nil
	}
	info, err := os.Stat(path)
	if err != nil || !info.IsDir() {
		return []string{path}, err
	}
	entries, err := os.ReadDir(path)
	if err != nil {
		return nil, err
	}
	var paths []string
	for _, entry := range entries {
		if !entry.IsDir() && slices.Contains([]string{".yaml", ".yml", ".json"}, filepath.Ext(entry.Name())) {
			paths = append(paths, filepath.Join(path, entry.Name()))
		}
	}
	if len(paths) == 0 {
		return nil, fmt.Errorf("the directory %s holds no .yaml, .yml or .json file", path)
	}
	return paths, nil
}

func readFile(input io.Reader, path string) ([]byte, error) {
	if path != stdin {
		opened, err := os.Open(path)
		if err != nil {
			return nil, err
		}
		defer func() { _ = opened.Close() }()
		input = opened
	}
	text, err := manifest.Read(input)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", title(path), err)
	}
	return text, nil
}

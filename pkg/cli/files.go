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

// fileFlags are -f and -R.
type fileFlags struct {
	names     []string
	recursive bool
	// warned says that read passed something over.
	warned bool
}

func (f *fileFlags) bind(cmd *cobra.Command) {
	cmd.Flags().StringArrayVarP(&f.names, "filename", "f", nil,
		"YAML or JSON manifest, a directory of them, or - for standard input; may be repeated")
	cmd.Flags().BoolVarP(&f.recursive, "recursive", "R", false, "also read the subdirectories of a directory in -f")
}

// read reads the values of -f, in their order.
func (f *fileFlags) read(cmd *cobra.Command) ([]file, error) {
	var files []file
	for _, name := range f.names {
		paths, err := f.manifestsAt(cmd, name)
		if err != nil {
			return nil, err
		}
		for _, path := range paths {
			text, err := readFile(cmd.InOrStdin(), path)
			if err != nil {
				return nil, err
			}
			for _, warning := range manifest.Warnings(text) {
				f.passOver(cmd, title(path)+": "+warning)
			}
			files = append(files, file{name: title(path), text: text})
		}
	}
	return files, nil
}

func (f *fileFlags) passOver(cmd *cobra.Command, warning string) {
	f.warned = true
	warn(cmd, warning)
}

func warn(cmd *cobra.Command, text string) { cmd.PrintErrln(EscapeLine("warning: " + text)) }

func title(path string) string {
	if path == stdin {
		return "standard input"
	}
	return path
}

// manifestsAt returns the path itself or, for a directory, the files in it that kubectl would read.
func (f *fileFlags) manifestsAt(cmd *cobra.Command, path string) ([]string, error) {
	if path == stdin {
		return []string{path}, nil
	}
	info, err := os.Stat(path)
	if err != nil || !info.IsDir() {
		return []string{path}, err
	}
	paths, err := f.manifestsIn(cmd, path)
	if err == nil && len(paths) == 0 {
		err = fmt.Errorf("the directory %s holds no .yaml, .yml or .json file", path)
	}
	return paths, err
}

func (f *fileFlags) manifestsIn(cmd *cobra.Command, dir string) (paths []string, err error) {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return nil, err
	}
	for _, entry := range entries {
		path := filepath.Join(dir, entry.Name())
		switch info, err := os.Stat(path); {
		case entry.IsDir() && f.recursive:
			below, err := f.manifestsIn(cmd, path)
			if err != nil {
				return nil, err
			}
			paths = append(paths, below...)
		case entry.IsDir():
			f.passOver(cmd, "the subdirectory "+path+" is passed over; add -R to read it")
		case err == nil && info.IsDir():
			// As in kubectl, a link is not followed, since it may lead in a circle.
			f.passOver(cmd, path+" is a link to a directory, and is passed over; name it with -f to read it")
		case slices.Contains([]string{".yaml", ".yml", ".json"}, filepath.Ext(path)):
			paths = append(paths, path)
		}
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

package cli

import (
	"fmt"

	"github.com/spf13/cobra"

	"istio-cni/pkg/cli/manifest"
)

// AnnotateCommand returns the annotate command of the program with this name.
func AnnotateCommand(program string) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "annotate -f FILE",
		Short: "Add istio-cni to the Multus networks of each pod in a manifest",
		Long: "Print a manifest with default/istio-cni added to k8s.v1.cni.cncf.io/networks in each Pod and pod\n" +
			"template. The networks that are there stay, and so does everything else, comments included.",
		Example: "  istioctl kube-inject -f app.yaml | " + program + " annotate -f - | kubectl apply -f -",
		Args:    cobra.NoArgs,
	}
	var output Output
	var input fileFlags
	output.Bind(cmd, "text", JSON)
	input.bind(cmd)
	_ = cmd.MarkFlagRequired("filename")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		files, err := input.read(cmd)
		if err != nil {
			return err
		}
		text, pods, err := annotate(files)
		if err != nil {
			return err
		}
		if pods == 0 {
			cmd.PrintErrln(program + ": warning: the input holds no Pod and no pod template")
		}
		if output.Format == JSON {
			object, err := manifest.Object(text)
			if err != nil {
				return err
			}
			return output.Print(cmd, Result{Value: object, Healthy: true})
		}
		// The text must stay byte for byte, and the YAML parser has refused any control character.
		_, err = cmd.OutOrStdout().Write(text)
		return err
	}
	return cmd
}

// annotate returns the files as one stream, and how many pods and templates that has.
func annotate(files []file) (text []byte, pods int, err error) {
	var streams [][]byte
	for _, f := range files {
		stream, count, err := manifest.Annotate(f.text)
		if err != nil {
			return nil, 0, fmt.Errorf("%s: %w", f.name, err)
		}
		streams = append(streams, stream)
		pods += count
	}
	text, err = manifest.Join(streams)
	return text, pods, err
}

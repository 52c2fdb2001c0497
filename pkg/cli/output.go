// Package cli holds the subcommands of install-cni, and what the kubectl plugin shares with them:
// the reading of manifests, the way that answers are printed, and the exit status.
//
// All that a command prints goes through a Page or through escapedJSON, which spell out control characters.
package cli

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

// ErrUnhealthy means that a command has printed its answer, and that the answer shows a problem.
var ErrUnhealthy = errors.New("something is wrong")

// Execute runs a program and returns its exit status: 1 if it found a problem, and 2 if it could not do its work.
func Execute(root *cobra.Command) int {
	root.SilenceUsage = true
	root.SilenceErrors = true
	err := root.Execute()
	switch {
	case err == nil:
		return 0
	case errors.Is(err, ErrUnhealthy):
		return 1
	}
	root.PrintErrf("%s: %s\n", root.DisplayName(), errorLine(err))
	return 2
}

// JSON is the output format that every command has.
const JSON = "json"

// Wide is a command's usual format, on a Page that is wide.
const Wide = "wide"

// Output is the value of a command's -o flag.
type Output struct {
	Format  string
	formats []string
	flag    *pflag.Flag
	// parsers are those of the offered formats. With a convert, Format is JSON.
	parsers map[string]func(argument string) (Converter, error)
	convert Converter
	wide    bool
}

// A Converter makes another format from a result's JSON form. It escapes its own text.
type Converter func(value any) ([]byte, error)

// Bind defines the flag. The first format is the default.
func (o *Output) Bind(cmd *cobra.Command, formats ...string) {
	o.Format, o.formats = formats[0], formats
	o.parsers = map[string]func(string) (Converter, error){}
	o.flag = cmd.Flags().VarPF(o, "output", "o", "one of "+strings.Join(formats, ", "))
}

// Offer adds a format, so that only the program that has it links its library. If it takes an argument,
// its name ends in "=". Wide needs no parse.
func (o *Output) Offer(format string, parse func(argument string) (Converter, error)) {
	o.formats, o.parsers[format] = append(o.formats, format), parse
	o.flag.Usage += ", " + format
}

// Formats returns the names of all that the command has.
func (o *Output) Formats() []string { return o.formats }

func (o *Output) String() string { return o.Format }

// Type is the flag's type, for its help.
func (o *Output) Type() string { return "string" }

// Set refuses a format that the command lacks.
func (o *Output) Set(text string) (err error) {
	format, argument, hasArgument := strings.Cut(text, "=")
	if hasArgument {
		format += "="
	}
	if !slices.Contains(o.formats, format) {
		return fmt.Errorf("the output format is not one of %s", strings.Join(o.formats, ", "))
	}
	o.Format, o.convert, o.wide = format, nil, format == Wide
	if o.wide {
		o.Format = o.formats[0]
	}
	if parse := o.parsers[format]; parse != nil {
		o.Format = JSON
		o.convert, err = parse(argument)
	}
	return err
}

// A Result is what a command prints, in each of its forms.
type Result struct {
	// Value is the JSON form.
	Value any
	// Write makes the form for people.
	Write func(*Page)
	// Documents write the command's further formats, by name. Each escapes its own text.
	Documents map[string]func(io.Writer) error
	Healthy   bool
}

// Print writes the result in the chosen form, and returns ErrUnhealthy if it shows a problem.
func (o *Output) Print(cmd *cobra.Command, result Result) error {
	text, err := o.render(result)
	if err != nil {
		return err
	}
	if _, err := cmd.OutOrStdout().Write(text); err != nil {
		return err
	}
	if !result.Healthy {
		return ErrUnhealthy
	}
	return nil
}

func (o *Output) render(result Result) ([]byte, error) {
	if o.convert != nil {
		return o.convert(result.Value)
	}
	if o.Format == JSON {
		return escapedJSON(result.Value)
	}
	if write := result.Documents[o.Format]; write != nil {
		var document bytes.Buffer
		err := write(&document)
		return document.Bytes(), err
	}
	page := Page{Wide: o.wide}
	result.Write(&page)
	return page.Bytes(), nil
}

// Printing completes a command, which prints what run returns in the usual format, as JSON, or as one of the named
// documents. Unless the command sets Args, it takes no arguments.
func Printing(cmd *cobra.Command, usualFormat string, run func() (Result, error), documents ...string) *cobra.Command {
	var output Output
	output.Bind(cmd, append([]string{usualFormat, JSON}, documents...)...)
	if cmd.Args == nil {
		cmd.Args = cobra.NoArgs
	}
	cmd.RunE = func(*cobra.Command, []string) error {
		result, err := run()
		if err != nil {
			return err
		}
		return output.Print(cmd, result)
	}
	return cmd
}

// A Page collects text for a terminal. Rows that follow each other make a table.
type Page struct {
	// Wide asks for further columns, and for whole lists.
	Wide bool
	text bytes.Buffer
	// rows are those of the table that is still open.
	rows bytes.Buffer
}

// Row adds a line of cells.
func (p *Page) Row(cells ...any) {
	p.row(spell(cells), EscapeLine)
}

func (p *Page) row(cells []string, format func(string) string) {
	for i, cell := range cells {
		if i > 0 {
			p.rows.WriteByte('\t')
		}
		p.rows.WriteString(format(cell))
	}
	p.rows.WriteByte('\n')
}

// A Table is text that more than one format shows. Its cells are not escaped yet.
type Table struct {
	Head []string
	Rows [][]string
}

func (t *Table) add(cells ...any) { t.Rows = append(t.Rows, spell(cells)) }

func spell(cells []any) []string {
	texts := make([]string, len(cells))
	for i, cell := range cells {
		texts[i] = fmt.Sprint(cell)
	}
	return texts
}

// Table adds a table after an empty line, unless it has no rows.
func (p *Page) Table(t Table) {
	if len(t.Rows) == 0 {
		return
	}
	p.Gap()
	p.row(t.Head, strings.ToUpper)
	for _, cells := range t.Rows {
		p.row(cells, EscapeLine)
	}
}

// Field adds a row for each value that is not empty, under the same label.
func (p *Page) Field(label string, values ...string) {
	for _, value := range values {
		if value != "" {
			p.Row(label+":", value)
		}
	}
}

// List spells some names. Unless the page is wide, it keeps them to a line.
func (p *Page) List(names []string) string {
	if p.Wide {
		return strings.Join(names, ", ")
	}
	return FirstFew(names)
}

// FirstFew keeps a list to a line.
func FirstFew(names []string) string {
	const few = 5
	if len(names) <= few {
		return strings.Join(names, ", ")
	}
	return fmt.Sprintf("%s and %d more", strings.Join(names[:few], ", "), len(names)-few)
}

// Line adds a line that is part of no table.
func (p *Page) Line(format string, args ...any) {
	p.Block(EscapeLine(fmt.Sprintf(format, args...)) + "\n")
}

// Gap adds an empty line, unless the page is empty.
func (p *Page) Gap() {
	if p.text.Len()+p.rows.Len() > 0 {
		p.Block("\n")
	}
}

// Block adds text that has a layout of its own.
func (p *Page) Block(text string) {
	p.closeTable()
	p.text.WriteString(EscapeLines(text))
}

// Bytes returns the finished page.
func (p *Page) Bytes() []byte {
	p.closeTable()
	return p.text.Bytes()
}

func (p *Page) closeTable() {
	var aligned bytes.Buffer
	table := tabwriter.NewWriter(&aligned, 0, 0, 2, ' ', 0)
	// Writing to memory cannot fail.
	_, _ = p.rows.WriteTo(table)
	_ = table.Flush()
	for line := range bytes.Lines(aligned.Bytes()) {
		p.text.Write(bytes.TrimRight(line, " \n"))
		p.text.WriteByte('\n')
	}
}

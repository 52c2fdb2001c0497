package mesh

import (
	"errors"
	"fmt"
	"iter"
	"net/netip"
	"strconv"
	"strings"
)

const maxListItems = 4096

// errNoItem is from a parser that has dealt with an item in another way.
var errNoItem = errors.New("not an item")

// A listReader parses comma-separated annotations, and collects an error for each that is bad.
type listReader struct {
	annotations map[string]string
	errs        []error
}

func (r *listReader) has(key string) bool {
	_, present := r.annotations[key]
	return present
}

func items(value string) iter.Seq[string] {
	return func(yield func(string) bool) {
		for item := range strings.SplitSeq(value, ",") {
			item = strings.TrimSpace(item)
			if item != "" && !yield(item) {
				return
			}
		}
	}
}

// list returns the good items of an annotation, and notes the first bad one.
func list[T any](r *listReader, key string, parse func(string) (T, error)) []T {
	value, count := r.annotations[key], 0
	for range items(value) {
		count++
	}
	if count > maxListItems {
		r.errs = append(r.errs,
			fmt.Errorf("%s=%s: it has %d items, and the limit is %d", key, quoted(value), count, maxListItems))
		return nil
	}
	good := make([]T, 0, count)
	var firstErr error
	for item := range items(value) {
		parsed, err := parse(item)
		if err == nil {
			good = append(good, parsed)
		} else if firstErr == nil && !errors.Is(err, errNoItem) {
			firstErr = err
		}
	}
	if firstErr != nil {
		r.errs = append(r.errs, fmt.Errorf("%s=%s: %w", key, quoted(value), firstErr))
	}
	if len(good) == 0 {
		return nil
	}
	return good
}

// listOrAll is list for an annotation in which * stands for everything, as its absence does.
func listOrAll[T any](r *listReader, key string, parse func(string) (T, error)) (parsed []T, all bool) {
	all = !r.has(key)
	parsed = list(r, key, func(item string) (none T, err error) {
		if item == "*" {
			all = true
			return none, errNoItem
		}
		return parse(item)
	})
	return parsed, all
}

// parsePrefix takes a single address too.
func parsePrefix(item string) (netip.Prefix, error) {
	var p netip.Prefix
	if strings.Contains(item, "/") {
		p, _ = netip.ParsePrefix(item)
	} else if addr, err := netip.ParseAddr(item); err == nil && addr.Zone() == "" {
		p = netip.PrefixFrom(addr, addr.BitLen())
	}
	if !p.IsValid() || p.Addr().Is4In6() {
		return p, fmt.Errorf("%.60q is not an address range such as 10.0.0.0/8 or fd00::/8", item)
	}
	return p.Masked(), nil
}

func (p *Plan) boolean(values map[string]string, key string, otherwise bool) bool {
	text := strings.TrimSpace(values[key])
	if text == "" {
		return otherwise
	}
	value, err := strconv.ParseBool(text)
	if err != nil {
		p.warnf("ignoring %s=%s: it is neither true nor false", key, quoted(text))
		return otherwise
	}
	return value
}

func (p *Plan) warnf(format string, args ...any) {
	p.Warnings = append(p.Warnings, fmt.Sprintf(format, args...))
}

// quoted keeps an error readable when an annotation runs to many kilobytes.
func quoted(value string) string {
	const most = 200
	if len(value) > most {
		return strconv.Quote(value[:most]) + "..."
	}
	return strconv.Quote(value)
}

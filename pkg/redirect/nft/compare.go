package nft

import (
	"bytes"
	"errors"
	"slices"

	"golang.org/x/sys/unix"

	"istio-cni/pkg/redirect/nlsock"
	"istio-cni/pkg/rules"
)

// errDiffers ends a list early.
var errDiffers = errors.New("not as wanted")

// holds reports whether a table has exactly these contents. It compares the kernel's counts before it
// lists anything, and stops at the first difference, so a flood costs nothing.
func (c *Conn) holds(name string, have Table, want *encoded) (bool, error) {
	if have.Dormant() || have.Objects != len(want.chains)+len(want.sets) {
		return false, nil
	}
	var err error
	for i := 0; err == nil && i < len(want.chains); i++ {
		err = c.compareChain(name, want.chains[i])
	}
	for i := 0; err == nil && i < len(want.sets); i++ {
		err = c.compareSet(name, want.sets[i])
	}
	if errors.Is(err, errDiffers) || errors.Is(err, nlsock.ErrTooMany) || errors.Is(err, unix.ENOENT) {
		return false, nil
	}
	return err == nil, err
}

func (c *Conn) compareChain(table string, want encodedChain) error {
	have, err := c.Chain(inet, table, want.name)
	if err != nil {
		return err
	}
	if have != want.want {
		return errDiffers
	}
	rest := want.rules
	err = c.listRules(inet, table, want.name, func(rule nlsock.Attrs) error {
		if len(rest) == 0 || !rest[0].is(rule) {
			return errDiffers
		}
		rest = rest[1:]
		return nil
	})
	if err == nil && len(rest) > 0 {
		return errDiffers
	}
	return err
}

func (c *Conn) compareSet(table string, want encodedSet) error {
	if !want.fixed {
		return nil
	}
	var have checksum
	err := c.listElements(table, want.name, func(key []byte, flags uint32) error {
		have.add(key, flags)
		if have.count > want.elements.count {
			return errDiffers
		}
		return nil
	})
	if err == nil && have != want.elements {
		return errDiffers
	}
	return err
}

// commentOf reads a rule's comment, which nft stores as a type, a length and a C string.
func commentOf(rule nlsock.Attrs) string {
	data := rule.Get(unix.NFTA_RULE_USERDATA)
	if len(data) < 2 || data[0] != 0 {
		return ""
	}
	comment, _, _ := bytes.Cut(data[2:], []byte{0})
	return string(comment)
}

// is compares the expressions too, so that a copied comment hides no edit.
func (r encodedRule) is(rule nlsock.Attrs) bool {
	return rules.DigestOf(commentOf(rule)) == r.digest &&
		slices.EqualFunc(split(r.exprs), split(rule.Get(unix.NFTA_RULE_EXPRESSIONS)), sameExpression)
}

func split(list nlsock.Attrs) (items []nlsock.Attrs) {
	for _, item := range list.All() {
		items = append(items, item)
	}
	return items
}

func sameExpression(sent, found nlsock.Attrs) bool {
	name := sent.String(unix.NFTA_EXPR_NAME)
	sentData, foundData := sent.Get(unix.NFTA_EXPR_DATA), found.Get(unix.NFTA_EXPR_DATA)
	if name == "lookup" && sentData.Number(unix.NFTA_LOOKUP_FLAGS) != foundData.Number(unix.NFTA_LOOKUP_FLAGS) {
		return false
	}
	return name == found.String(unix.NFTA_EXPR_NAME) && includes(foundData, sentData)
}

// includes reports whether all that was sent is found. The kernel adds attributes that it has worked
// out, and leaves out some that are zero.
func includes(found, sent nlsock.Attrs) bool {
	for kind, value := range sent.All() {
		other := found.Get(kind)
		isOmittedZero := other == nil && len(bytes.Trim(value, "\x00")) == 0
		switch {
		case kind&unix.NLA_F_NESTED != 0:
			if other == nil || !includes(other, value) {
				return false
			}
		case !isOmittedZero && !bytes.Equal(value, other):
			return false
		}
	}
	return true
}

func expressionNames(rule nlsock.Attrs) (names []string) {
	for _, x := range rule.Get(unix.NFTA_RULE_EXPRESSIONS).All() {
		names = append(names, x.String(unix.NFTA_EXPR_NAME))
	}
	return names
}

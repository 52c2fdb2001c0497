package nlsock

import (
	"bytes"
	"encoding/binary"
	"iter"
	"slices"

	"golang.org/x/sys/unix"
)

func aligned(length int) int { return (length + 3) &^ 3 }

// Append appends a request with the given parts as its body.
func Append(to []byte, kind, flags uint16, parts ...[]byte) []byte {
	start := len(to)
	to = append(to, make([]byte, unix.NLMSG_HDRLEN)...)
	for _, part := range parts {
		to = append(to, part...)
	}
	binary.NativeEndian.PutUint32(to[start:], uint32(len(to)-start))
	binary.NativeEndian.PutUint16(to[start+4:], kind)
	binary.NativeEndian.PutUint16(to[start+6:], flags|unix.NLM_F_REQUEST)
	return to
}

// Attr encodes an attribute. Its parts must be under 64 KiB together.
func Attr(kind uint16, parts ...[]byte) []byte { return AppendAttr(nil, kind, parts...) }

// AppendAttr is Attr for a caller that has a buffer.
func AppendAttr(to []byte, kind uint16, parts ...[]byte) []byte {
	length := unix.NLA_HDRLEN
	for _, part := range parts {
		length += len(part)
	}
	to = slices.Grow(to, aligned(length))
	to = binary.NativeEndian.AppendUint16(to, uint16(length))
	to = binary.NativeEndian.AppendUint16(to, kind)
	for _, part := range parts {
		to = append(to, part...)
	}
	return append(to, make([]byte, aligned(length)-length)...)
}

// Nested encodes an attribute that holds others.
func Nested(kind uint16, attrs ...[]byte) []byte { return Attr(kind|unix.NLA_F_NESTED, attrs...) }

// String encodes a string.
func String(kind uint16, text string) []byte { return Attr(kind, []byte(text), []byte{0}) }

// Uint32 encodes a number as netfilter does, big-endian.
func Uint32(kind uint16, value uint32) []byte {
	return Attr(kind, binary.BigEndian.AppendUint32(nil, value))
}

// Attrs is a run of encoded attributes.
type Attrs []byte

// All yields each attribute's type, with its flags, and its value.
func (a Attrs) All() iter.Seq2[uint16, Attrs] {
	return func(yield func(uint16, Attrs) bool) {
		for rest := a; len(rest) >= unix.NLA_HDRLEN; {
			length := int(binary.NativeEndian.Uint16(rest))
			if length < unix.NLA_HDRLEN || length > len(rest) {
				return
			}
			if !yield(binary.NativeEndian.Uint16(rest[2:]), rest[unix.NLA_HDRLEN:length]) {
				return
			}
			rest = rest[min(aligned(length), len(rest)):]
		}
	}
}

// Get returns an attribute's value, or nil.
func (a Attrs) Get(kind uint16) Attrs {
	const flags = unix.NLA_F_NESTED | unix.NLA_F_NET_BYTEORDER
	for found, value := range a.All() {
		if found&^flags == kind&^flags {
			return value
		}
	}
	return nil
}

// String returns a string attribute, or "".
func (a Attrs) String(kind uint16) string { return string(bytes.TrimRight(a.Get(kind), "\x00")) }

// Number returns a big-endian attribute of up to four bytes, or 0.
func (a Attrs) Number(kind uint16) (n uint32) {
	for _, b := range a.Get(kind) {
		n = n<<8 | uint32(b)
	}
	return n
}

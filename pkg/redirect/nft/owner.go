package nft

import (
	"errors"
	"fmt"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// The reasons why a table is not protected.
var (
	ErrCannotOwn  = errors.New("the kernel cannot protect a table; that needs Linux 6.9")
	ErrOtherOwner = errors.New("another process owns the table")
)

// kernelCannotOwn spares every later pod a failing batch, which takes the kernel milliseconds.
var kernelCannotOwn atomic.Bool

// An owner holds a table with the flags owner and persist. While its socket is open, nobody else can
// change the table. Afterwards the rules stay. The socket only writes, so no error ever closes it.
type owner struct {
	conn   *Conn
	portID uint32
	// owns and rival say who had the table when it was last read or written.
	owns, rival bool
}

func (o *owner) observe(t Table) {
	owned := t.flags&flagOwner != 0
	o.owns = owned && o.conn != nil && t.owner == o.portID
	o.rival = owned && !o.owns
}

// wantsChange reports whether the table's flags are not as asked for, and could be.
func (o *owner) wantsChange(t Table, protect bool) bool {
	switch {
	case o.rival:
		return false
	case protect:
		return !o.owns && !kernelCannotOwn.Load()
	}
	return t.flags != 0
}

func (o *owner) obstacle() error {
	switch {
	case o.rival:
		return ErrOtherOwner
	case kernelCannotOwn.Load():
		return ErrCannotOwn
	}
	return nil
}

// write calls commit with the connection that may replace the table, and the new table's flags.
func (o *owner) write(plain *Conn, protect bool, commit func(conn *Conn, flags uint32) error) error {
	if o.rival {
		return fmt.Errorf("writing to nftables: %w", ErrOtherOwner)
	}
	if protect && !kernelCannotOwn.Load() {
		return o.writeOwned(plain, commit)
	}
	conn := plain
	if o.owns {
		conn = o.conn
	}
	if err := commit(conn, 0); err != nil {
		return err
	}
	o.close()
	return nil
}

func (o *owner) writeOwned(plain *Conn, commit func(conn *Conn, flags uint32) error) error {
	if o.conn == nil {
		conn := NewConn()
		portID, err := conn.PortID()
		if err != nil {
			conn.Close()
			return fmt.Errorf("connecting to nftables: %w", err)
		}
		o.conn, o.portID = conn, portID
	}
	err := commit(o.conn, flagOwner|flagPersist)
	if err == nil {
		o.owns = true
		return nil
	}
	if o.owns || !errors.Is(err, unix.EOPNOTSUPP) && !errors.Is(err, unix.EINVAL) {
		return err
	}
	// It was the flags that the kernel refused only if the same batch passes without them.
	if err := commit(plain, 0); err != nil {
		return err
	}
	kernelCannotOwn.Store(true)
	o.close()
	return nil
}

// close waits for the kernel, so that the table is free when it returns.
func (o *owner) close() {
	if o.conn != nil {
		o.conn.socket.Close()
	}
	*o = owner{}
}

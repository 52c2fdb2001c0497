package nft

import (
	"errors"
	"net/netip"

	"golang.org/x/sys/unix"

	"istio-cni/pkg/rules"
)

// Members returns the addresses in one of the host's sets. If there is no such set, it fails with
// fs.ErrNotExist.
func (c *Conn) Members(f rules.Family) ([]netip.Addr, error) {
	return c.addresses(rules.OnHost.NftTableName(), rules.NftMemberSet(f))
}

// IstioMembers is Members for the set that Istio's agent keeps in its nftables mode, under the name of its ipset.
func (c *Conn) IstioMembers(f rules.Family) ([]netip.Addr, error) {
	return c.addresses(istioAmbientNAT, rules.IpsetName(f))
}

func (c *Conn) addresses(table, set string) (members []netip.Addr, err error) {
	err = c.listElements(table, set, func(key []byte, _ uint32) error {
		if addr, ok := netip.AddrFromSlice(key); ok {
			members = append(members, addr)
		}
		return nil
	})
	return members, err
}

// EditMembers adds and removes addresses of one family. Those to be removed need not be there.
func (c *Conn) EditMembers(f rules.Family, add, remove []netip.Addr) error {
	if len(add)+len(remove) == 0 {
		return nil
	}
	table, set := rules.OnHost.NftTableName(), rules.NftMemberSet(f)
	var b Batch
	b.editSet(unix.NFT_MSG_NEWSETELEM, table, set, addressElements(add))
	var removals Batch
	removals.editSet(unix.NFT_MSG_DELSETELEM, table, set, addressElements(remove))
	err := c.Commit(b, removals)
	if errors.Is(err, unix.ENOENT) && len(remove) > 0 {
		// Deleting a missing element fails the batch, and adding a present one does not.
		b.editSet(unix.NFT_MSG_NEWSETELEM, table, set, addressElements(remove))
		err = c.Commit(b, removals)
	}
	return err
}

func addressElements(addrs []netip.Addr) []element {
	all := make([]element, len(addrs))
	for i, addr := range addrs {
		all[i].key = addr.AsSlice()
	}
	return all
}

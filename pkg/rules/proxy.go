package rules

import "slices"

// IsProxyPort reports whether rules send traffic to this port of the proxy.
func IsProxyPort(port uint16) bool {
	return port == outboundPort || port == inboundPort || port == DNSProxyPort
}

// IsProxyConnMark reports whether rules give this mark to the proxy's connections from a client's address.
func IsProxyConnMark(mark uint32) bool {
	return slices.Contains([]uint32{ReplyMark, ambientGuestMark, TProxyMark, tproxyGuestMark}, mark&AmbientMask)
}

// RedirectsInbound reports whether the capture's NAT rules redirect inbound connections.
func (c Capture) RedirectsInbound() bool {
	if s := c.Sidecar; s != nil {
		return !s.TProxy && (s.AllInbound || len(s.InboundPorts) > 0)
	}
	return c.Ambient != nil && !c.Ambient.BypassInbound
}

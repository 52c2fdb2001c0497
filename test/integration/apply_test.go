package integration

import (
	"errors"
	"fmt"
	"net/netip"
	"runtime"
	"sync"
	"testing"

	"istio-cni/pkg/redirect"
	"istio-cni/pkg/rules"
	. "istio-cni/test/internal/fixture"
)

// These benchmarks time pkg/redirect alone. make bench times whole processes.

// eachCapture runs a benchmark on each back end, for a usual sidecar and a usual ambient pod.
func eachCapture(b *testing.B, run func(*testing.B, rules.Backend, rules.Capture)) {
	everywhere := []netip.Prefix{rules.IPv4.Everything(), rules.IPv6.Everything()}
	sidecar := &rules.Sidecar{
		UID: 1337, GID: 1337, AllInbound: true, OutboundRanges: everywhere,
		ExcludeOutboundPorts: []rules.PortRange{{First: 15020, Last: 15020}},
	}
	ambient := &rules.Ambient{DNS: true, IPv6: true, Probe: rules.DefaultProbeSource()}
	for _, backend := range []rules.Backend{rules.Nftables, rules.IptablesNft, rules.IptablesLegacy} {
		b.Run(string(backend)+"/sidecar", func(b *testing.B) { run(b, backend, rules.Capture{Sidecar: sidecar}) })
		b.Run(string(backend)+"/ambient", func(b *testing.B) { run(b, backend, rules.Capture{Ambient: ambient}) })
	}
}

func emptyPod(b *testing.B, backend rules.Backend) *redirect.Pod {
	pod := &redirect.Pod{NS: NewNS(b), Backend: backend}
	b.Cleanup(pod.Close)
	return pod
}

func capturedPod(b *testing.B, backend rules.Backend, c rules.Capture) *redirect.Pod {
	pod := emptyPod(b, backend)
	_, err := pod.Apply(b.Context(), c)
	Must(b, err)
	return pod
}

func BenchmarkApplyToANewPod(b *testing.B) {
	eachCapture(b, func(b *testing.B, backend rules.Backend, c rules.Capture) {
		b.ReportAllocs()
		for b.Loop() {
			b.StopTimer()
			pod := emptyPod(b, backend)
			b.StartTimer()
			_, err := pod.Apply(b.Context(), c)
			Must(b, err)
		}
	})
}

func BenchmarkApplyToAPodThatIsRight(b *testing.B) {
	eachCapture(b, func(b *testing.B, backend rules.Backend, c rules.Capture) {
		pod := capturedPod(b, backend, c)
		_, err := pod.Apply(b.Context(), c)
		Must(b, err)
		b.ReportAllocs()
		for b.Loop() {
			_, err := pod.Apply(b.Context(), c)
			Must(b, err)
		}
	})
}

func BenchmarkApplyAfterAFlush(b *testing.B) {
	eachCapture(b, func(b *testing.B, backend rules.Backend, c rules.Capture) {
		pod := capturedPod(b, backend, c)
		for b.Loop() {
			b.StopTimer()
			flush(b, pod.NS)
			b.StartTimer()
			_, err := pod.Apply(b.Context(), c)
			Must(b, err)
		}
	})
}

func BenchmarkHandBackOf110Pods(b *testing.B) {
	const workers = 16
	eachCapture(b, func(b *testing.B, backend rules.Backend, c rules.Capture) {
		for b.Loop() {
			b.StopTimer()
			pods := make(chan *redirect.Pod, 110)
			for range cap(pods) {
				pod := capturedPod(b, backend, c)
				if backend == rules.Nftables {
					pod.Backend = rules.IptablesNft
				}
				pods <- pod
			}
			close(pods)
			b.StartTimer()

			var running sync.WaitGroup
			var failures [workers]error
			for i := range workers {
				running.Go(func() {
					for pod := range pods {
						failures[i] = errors.Join(failures[i], pod.HandBack(b.Context(), inBothFamilies(pod.Backend), c))
					}
				})
			}
			running.Wait()
			Must(b, errors.Join(failures[:]...))
		}
	})
}

// fullLists returns a capture whose lists of ports and ranges are as long as they may be.
func fullLists(variant int) rules.Capture {
	s := &rules.Sidecar{UID: 1337, GID: 1337, AllInbound: true}
	for i := range 4096 {
		port := rules.PortRange{First: uint16(2*i + variant + 1), Last: uint16(2*i + variant + 1)}
		s.ExcludeInboundPorts = append(s.ExcludeInboundPorts, port)
		s.ExcludeOutboundPorts = append(s.ExcludeOutboundPorts, port)
		s.OutboundPorts = append(s.OutboundPorts, port)
		host := fmt.Sprintf("%d.%d.%d/32", variant, i/128, i%128*2)
		s.OutboundRanges = append(s.OutboundRanges, netip.MustParsePrefix("10."+host))
		s.ExcludeOutboundRanges = append(s.ExcludeOutboundRanges, netip.MustParsePrefix("100."+host))
	}
	return rules.Capture{Sidecar: s}
}

func liveHeap() float64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return float64(stats.HeapAlloc)
}

// It also reports what each pod keeps in memory, its Capture included.
func BenchmarkApplyWithFullLists(b *testing.B) {
	for name, backend := range kernelBackends {
		b.Run(name, func(b *testing.B) {
			b.ReportAllocs()
			before, count := liveHeap(), 0
			for b.Loop() {
				b.StopTimer()
				pod, capture := emptyPod(b, backend), fullLists(count%256)
				b.StartTimer()
				_, err := pod.Apply(b.Context(), capture)
				Must(b, err)
				count++
			}
			b.ReportMetric((liveHeap()-before)/float64(count), "B-kept/op")
		})
	}
}

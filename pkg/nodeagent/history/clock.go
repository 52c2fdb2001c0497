package history

// This file keeps a step of the wall clock from changing any length of time. Each time since the node's boot has a
// monotonic reading, also if an earlier agent recorded it, and is given out as today's wall clock has it.

import (
	"os"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"istio-cni/pkg/agentapi"
)

// clockStep is the least difference between the two clocks that counts as a step of the wall clock.
const clockStep = time.Second

// thisBoot returns when the monotonic clock began, and the kernel's ID for this boot. Each is zero if it is not known.
func thisBoot() (booted time.Time, id string) {
	var uptime unix.Timespec
	if unix.ClockGettime(unix.CLOCK_MONOTONIC, &uptime) != nil {
		return time.Time{}, ""
	}
	booted = time.Now().Add(-time.Duration(uptime.Nano()))
	text, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return booted, strings.TrimSpace(string(text))
}

// followClock moves all of this process's times along with a step of the wall clock.
func (l *Log) followClock(now time.Time) {
	if step := now.Round(0).Sub(l.clock.Round(0)) - now.Sub(l.clock); step.Abs() > clockStep {
		l.clock, l.unsaved = now, true
		signal(l.incident)
	}
}

// wall returns a time as today's wall clock has it.
func (l *Log) wall(t time.Time) time.Time {
	// Only a time from this boot has a monotonic reading, which Round strips.
	if t != t.Round(0) {
		return l.clock.Add(t.Sub(l.clock)).Round(0)
	}
	return t
}

// monotonic is the inverse of wall.
func (l *Log) monotonic(t time.Time) time.Time { return l.clock.Add(t.Sub(l.clock)) }

// monotonicOf returns a function that gives a time from a file its monotonic reading. A time from before the boot
// stays as it is, since another clock gave it.
func (l *Log) monotonicOf(stored *file) func(time.Time) time.Time {
	booted := l.wall(l.booted)
	// The two agents disagree on the time of the boot if the clock was stepped between them.
	step := booted.Sub(stored.Booted)
	if stored.BootID == "" || stored.BootID != l.bootID || step.Abs() <= clockStep {
		step = 0
	}
	return func(t time.Time) time.Time {
		if t.IsZero() || t.Add(step+clockStep).Before(booted) {
			return t
		}
		return l.monotonic(t.Add(step))
	}
}

// convertTimes converts each time that the node's clock gave, but for those that are derived from intervals. It first
// copies the slices that copyPast leaves shared.
func convertTimes(h *agentapi.History, convert func(time.Time) time.Time) {
	each := func(times ...*time.Time) {
		for _, t := range times {
			*t = convert(*t)
		}
	}
	each(&h.Since, &h.Until, &h.RulesOnlyUntil, &h.CountsSince, &h.Dropped.From, &h.Dropped.Until)
	h.Absences, h.Restarts = slices.Clone(h.Absences), slices.Clone(h.Restarts)
	for _, spans := range [][]agentapi.Span{h.Absences, h.Outages} {
		for i := range spans {
			each(&spans[i].From, &spans[i].Until)
		}
	}
	for i := range h.Restarts {
		each(&h.Restarts[i])
	}
	for i := range h.Counts {
		each(&h.Counts[i].From, &h.Counts[i].Until)
	}
	for i := range h.Pods {
		pod := &h.Pods[i]
		pod.Intervals = slices.Clone(pod.Intervals)
		for j := range pod.Intervals {
			each(&pod.Intervals[j].Earliest, &pod.Intervals[j].From, &pod.Intervals[j].Until)
		}
		each(&pod.Left)
	}
}

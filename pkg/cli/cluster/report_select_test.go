package cluster

import (
	"testing"
	"time"
)

func TestASelectorKeepsTheGapsOfEndedPods(t *testing.T) {
	var running, ended PodRecord
	running.Name, running.Gaps = "running", []Gap{{}}
	ended.Name, ended.Gaps, ended.Left = "ended", []Gap{{}}, time.Now()
	report := Report{Pods: []PodRecord{running, ended}, MeshPods: 9}.Select("app=web", nil)
	if report.Clean || report.MeshPods != 1 || report.Pods[0].Name != "ended" {
		t.Errorf("got %+v", report)
	}
}

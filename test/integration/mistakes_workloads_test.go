package integration

import (
	"errors"
	"testing"

	. "istio-cni/test/internal/fixture"
)

func TestMistakeOfAnAnnotationOnAWorkload(t *testing.T) {
	m := newTeam(t)
	m.node.Label(m.namespace, true)
	pod := m.deploy(nil)
	m.isClean(pod, "ambient")

	m.node.API(t, "PATCH", "/apis/apps/v1/namespaces/"+m.namespace+"/deployments/web",
		Object{"metadata": Object{"annotations": Object{"ambient.istio.io/dns-capture": "false"}}})
	const cause = "not on its pod template"
	Must(t, errors.Join(
		says(m.run("explain %s", pod), 0, "Warning:", cause),
		says(m.survey("status", m.namespace), 0, cause),
		says(m.survey("doctor", m.namespace), 1, "workload-annotation", cause),
	))
	Must(t, contains(m.applyFix(pod), "kubectl patch deployment/web"))
	m.isClean(pod, "ambient")

	template := Object{"spec": Spec{Fields: Object{"restartPolicy": "Never"}}.Manifest()["spec"]}
	job := Object{"metadata": Object{"labels": Object{AmbientLabel: "none"}}, "spec": Object{"template": template}}
	m.node.API(t, "POST", "/apis/batch/v1/namespaces/"+m.namespace+"/cronjobs",
		Object{"metadata": Object{"name": "sum"}, "spec": Object{"schedule": "@daily", "jobTemplate": job}})
	Must(t, says(m.survey("doctor", m.namespace), 1, "workload-label", "kubectl patch cronjob/sum"))
}

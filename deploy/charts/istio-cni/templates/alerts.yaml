{{- $v := include "istio-cni.values" . | fromYaml }}
{{- if and $v.namespaced $v.metrics.alerts (not $v.uninstaller.enabled) }}
{{- $spec := .Files.Get "files/alerts.yaml" | fromYaml }}
{{- range $spec.groups }}
  {{- range .rules }}
    {{- if and $v.docsURL (dig "annotations" "runbook_url" "" .) }}
      {{- $page := trimPrefix "docs" .annotations.runbook_url }}
      {{- $_ := set .annotations "runbook_url" (print (trimSuffix "/" $v.docsURL) $page) }}
    {{- end }}
  {{- end }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: istio-cni
  namespace: {{ .Release.Namespace }}
  labels: {{- merge $v.metrics.alertLabels (include "istio-cni.labels" . | fromYaml) | toYaml | nindent 4 }}
spec: {{- toYaml $spec | nindent 2 }}
{{- end }}

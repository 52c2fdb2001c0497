{{- $v := include "istio-cni.values" . | fromYaml }}
{{- if $v.metrics.alerts }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: istio-cni
  namespace: {{ .Release.Namespace }}
  labels: {{- merge $v.metrics.alertLabels (include "istio-cni.labels" . | fromYaml) | toYaml | nindent 4 }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}

{{- $v := include "istio-cni.values" . | fromYaml }}
{{- if $v.namespaced }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: istio-cni-config
  namespace: {{ .Release.Namespace }}
  labels: {{- include "istio-cni.labels" . | nindent 4 }}
data: {{- include "istio-cni.env" . | fromYaml | toYaml | nindent 2 }}
{{- end }}

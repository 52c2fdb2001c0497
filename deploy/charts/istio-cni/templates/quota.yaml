{{- $v := include "istio-cni.values" . | fromYaml }}
{{- if and $v.namespaced $v.resourceQuotas.enabled }}
# GKE admits system-node-critical pods outside kube-system only under a quota.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: istio-cni-resource-quota
  namespace: {{ .Release.Namespace }}
  labels: {{- include "istio-cni.labels" . | nindent 4 }}
spec:
  hard:
    pods: {{ int $v.resourceQuotas.pods | quote }}
  scopeSelector:
    matchExpressions:
      - {operator: In, scopeName: PriorityClass, values: [system-node-critical]}
{{- end }}

{{- $env := include "istio-cni.env" . | fromYaml }}
{{- $v := include "istio-cni.values" . | fromYaml }}
{{- if and $v.namespaced $v.global.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: istio-cni
  namespace: {{ .Release.Namespace }}
  labels: {{- include "istio-cni.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      k8s-app: istio-cni-node
  policyTypes: [Ingress, Egress]
  ingress:
    - ports:
        - port: {{ $env.HEALTH_PORT | default 8000 }}
        {{- if ne $env.MONITORING_PORT "0" }}
        - port: {{ $env.MONITORING_PORT }}
        {{- end }}
  # The API server's address and port differ from cluster to cluster.
  egress:
    - {}
{{- end }}

{{- $v := include "istio-cni.values" . | fromYaml }}
{{- if and $v.namespaced $v.metrics.podMonitor }}
{{- if not (include "istio-cni.scrapable" (include "istio-cni.env" . | fromYaml)) }}
  {{- fail "metrics.podMonitor needs an empty metrics.host, and a metrics.port other than 0" }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: istio-cni
  namespace: {{ .Release.Namespace }}
  labels: {{- merge $v.metrics.podMonitorLabels (include "istio-cni.labels" . | fromYaml) | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels:
      k8s-app: istio-cni-node
  podMetricsEndpoints:
    - port: metrics
      path: /metrics
      relabelings:
        # As a target's label it is on `up` too, so that an alert can name the node of an agent that is down.
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
{{- end }}

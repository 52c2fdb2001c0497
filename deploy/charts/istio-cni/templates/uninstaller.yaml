{{- $v := include "istio-cni.values" . | fromYaml }}
{{- if and $v.namespaced $v.uninstaller.enabled }}
{{- include "istio-cni.refuseBadSettings" . }}
{{- /* The node may have run in ambient mode, whatever the values say. */}}
{{- $needs := dict "v" $v "env" (include "istio-cni.env" . | fromYaml) "proc" true "ztunnel" true }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  # Under the agent's name or label, a stopping agent would take this for its successor, and istiod would untaint nodes.
  name: istio-cni-uninstall
  namespace: {{ .Release.Namespace }}
  labels: {{- merge (dict) $v.daemonSetLabels (include "istio-cni.labels" . | fromYaml) | toYaml | nindent 4 }}
  {{- with include "istio-cni.daemonSetAnnotations" . | fromYaml }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  selector:
    matchLabels:
      k8s-app: istio-cni-uninstall
  template:
    metadata:
      labels: {{- include "istio-cni.podLabels" (list . "istio-cni-uninstall") | nindent 8 }}
      annotations:
        checksum/config: {{ include "istio-cni.env" . | sha256sum | quote }}
        tolerate-missing-nri-plugins.noderesource.dev: "true"
    spec:
      {{- include "istio-cni.placement" . | nindent 6 }}
      automountServiceAccountToken: false
      # A dead agent's plugin lets no other kind of pod start.
      hostNetwork: true
      containers:
        - name: install-cni
          {{- include "istio-cni.container" . | nindent 10 }}
          command: [install-cni, uninstall, --wait]
          envFrom:
            - configMapRef:
                name: istio-cni-config
          env:
            {{- include "istio-cni.podEnv" . | nindent 12 }}
            - {name: HEALTH_PORT, value: {{ int $v.uninstaller.healthPort | quote }}}
          # Ready means that the node is clean.
          readinessProbe:
            httpGet: {path: /readyz, port: {{ int $v.uninstaller.healthPort }}}
            periodSeconds: 2
          securityContext: {{- include "istio-cni.securityContext" $needs | nindent 12 }}
          volumeMounts: {{- include "istio-cni.volumeMounts" $needs | nindent 12 }}
      volumes: {{- include "istio-cni.volumes" $needs | nindent 8 }}
{{- end }}

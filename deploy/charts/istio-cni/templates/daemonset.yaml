{{- $v := include "istio-cni.values" . | fromYaml }}
{{- $env := include "istio-cni.env" . | fromYaml }}
{{- if and $v.namespaced (not $v.uninstaller.enabled) }}
{{- include "istio-cni.refuseBadSettings" . }}
{{- $ambient := eq $env.AMBIENT_ENABLED "true" }}
{{- $nri := ne (toString $env.NRI_ENABLED) "false" }}
{{- $repairs := and (ne $env.REPAIR_ENABLED "false") (ne $env.REPAIR_REPAIR_PODS "false") }}
{{- /*
The gate opens a new sandbox by its path, through mount propagation or the node's /proc. A runtime refuses to start a
container with propagation from a mount that is not shared, so a gate that is on by default takes /proc.
*/}}
{{- $proc := or $ambient $repairs (and $nri (ne (toString $env.NRI_ENABLED) "true")) }}
{{- $shared := or $ambient (and $nri (not $proc)) }}
{{- $needs := dict "v" $v "env" $env "proc" $proc "ztunnel" $ambient "nri" $nri "shared" $shared }}
{{- $health := $env.HEALTH_PORT | default 8000 | int }}
{{- $scrapable := include "istio-cni.scrapable" $env }}
{{- $labels := merge (dict "k8s-app" "istio-cni-node") $v.daemonSetLabels (include "istio-cni.labels" . | fromYaml) }}
{{- $ownAnnotations := include "istio-cni.daemonSetAnnotations" . | fromYaml }}
{{- if (include "istio-cni.taint" . | fromYaml).apiVersion }}
  {{- /* The policy in taint.yaml acts only while the DaemonSet runs this image. */}}
  {{- $_ := set $ownAnnotations "istio-cni/startup-taint-image" (include "istio-cni.container" . | fromYaml).image }}
{{- end }}

{{- /* istioctl analyze warns of any annotation under istio.io that Istio does not know. */}}
{{- $annotations := dict "checksum/config" (include "istio-cni.env" . | sha256sum) }}
{{- if $scrapable }}
  {{- $_ := set $annotations "prometheus.io/scrape" "true" }}
  {{- $_ := set $annotations "prometheus.io/port" $env.MONITORING_PORT }}
  {{- $_ := set $annotations "prometheus.io/path" "/metrics" }}
{{- end }}
{{- if $nri }}
  {{- $_ := set $annotations "tolerate-missing-nri-plugins.noderesource.dev" "true" }}
{{- end }}
{{- if eq $v.updateStrategy.type "OnDelete" }}
  {{- $_ := unset $v.updateStrategy "rollingUpdate" }}
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  # The plugin, the agent and istiod know the DaemonSet by this name and this label.
  name: istio-cni-node
  namespace: {{ .Release.Namespace }}
  labels: {{- toYaml $labels | nindent 4 }}
  {{- with $ownAnnotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  selector:
    matchLabels:
      k8s-app: istio-cni-node
  updateStrategy: {{- toYaml $v.updateStrategy | nindent 4 }}
  template:
    metadata:
      labels: {{- include "istio-cni.podLabels" (list . "istio-cni-node") | nindent 8 }}
      annotations: {{- mergeOverwrite $annotations $v.podAnnotations | toYaml | nindent 8 }}
    spec:
      {{- include "istio-cni.placement" . | nindent 6 }}
      terminationGracePeriodSeconds: {{ int $v.terminationGracePeriodSeconds }}
      {{- if $v.hostNetwork }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      containers:
        - name: install-cni
          {{- include "istio-cni.container" . | nindent 10 }}
          command: [install-cni]
          envFrom:
            - configMapRef:
                name: istio-cni-config
          env:
            {{- include "istio-cni.podEnv" . | nindent 12 }}
            {{- /* kubectl istio-cni reads the port here, since in a rollout the ConfigMap is ahead of some pods. */}}
            - {name: INSPECT_PORT, value: {{ $env.INSPECT_PORT | default "15016" | quote }}}
          {{- if $scrapable }}
          ports:
            - {name: metrics, containerPort: {{ $env.MONITORING_PORT }}, protocol: TCP}
          {{- end }}
          readinessProbe:
            httpGet: {path: /readyz, port: {{ $health }}}
            periodSeconds: 2
          # A restart makes new ambient pods wait, so a busy node gets a minute's grace.
          livenessProbe:
            httpGet: {path: /healthz, port: {{ $health }}}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          securityContext: {{- include "istio-cni.securityContext" $needs | nindent 12 }}
          volumeMounts: {{- include "istio-cni.volumeMounts" $needs | nindent 12 }}
        {{- with $v.extraContainers }}{{ toYaml . | nindent 8 }}{{ end }}
      volumes:
        {{- include "istio-cni.volumes" $needs | nindent 8 }}
        {{- with $v.extraVolumes }}{{ toYaml . | nindent 8 }}{{ end }}
{{- end }}

{{/* What the agent's pod and the uninstaller's have in common. */}}

{{/* The fields of the pod's spec that say where and as whom it runs. */}}
{{- define "istio-cni.placement" -}}
serviceAccountName: istio-cni
enableServiceLinks: false
priorityClassName: system-node-critical
{{- include "istio-cni.pullSecretsAndNodes" . }}
{{- with include "istio-cni.tolerations" . | fromYamlArray }}
tolerations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* Those of the fields that the pruner's pod has too. */}}
{{- define "istio-cni.pullSecretsAndNodes" -}}
{{- $v := include "istio-cni.values" . | fromYaml }}
{{- with $v.global.imagePullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ kindIs "string" . | ternary (dict "name" .) . | dig "name" "" | quote }}
  {{- end }}
{{- end }}
{{- range $key, $value := pick $v "nodeSelector" "affinity" }}
{{- with $value }}
{{ $key }}: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
{{- end }}

{{/* The pod's labels. Takes the chart's context and the name of the DaemonSet. */}}
{{- define "istio-cni.podLabels" -}}
{{- $v := include "istio-cni.values" (first .) | fromYaml }}
{{- $fixed := dict "k8s-app" (last .) "sidecar.istio.io/inject" "false" "istio.io/dataplane-mode" "none" }}
{{- merge $fixed $v.podLabels (include "istio-cni.labels" (first .) | fromYaml) | toYaml }}
{{- end }}

{{/* The annotations that the values give a DaemonSet, as YAML. The API server takes only text, even for a number. */}}
{{- define "istio-cni.daemonSetAnnotations" -}}
{{- range $key, $value := (include "istio-cni.values" . | fromYaml).daemonSetAnnotations }}
{{- if not (kindIs "invalid" $value) }}
{{ quote $key }}: {{ include "istio-cni.text" $value | quote }}
{{- end }}
{{- end }}
{{- end }}

{{/*
The container's image and resources. global.hub and global.tag are shared with Istio's charts, and usually name
Istio's images. So they do not count in a chart that knows where its own image is.
*/}}
{{- define "istio-cni.container" -}}
{{- $v := include "istio-cni.values" . | fromYaml }}
{{- $fallback := $v.global }}
{{- with index .Chart.Annotations "istio-cni/hub" }}
  {{- $fallback = dict "hub" . }}
{{- end }}
{{- $tag := include "istio-cni.text" ($v.tag | default $fallback.tag | default .Chart.AppVersion) }}
{{- $image := printf "%s/%s:%s" ($v.hub | default $fallback.hub) $v.image $tag -}}
image: {{ contains "/" $v.image | ternary $v.image $image | quote }}
{{- with $v.pullPolicy | default $v.global.imagePullPolicy }}
imagePullPolicy: {{ quote . }}
{{- end }}
resources: {{- toYaml $v.resources | nindent 2 }}
{{- end }}

{{/* Is not empty if the image is in one of Istio's own registries. */}}
{{- define "istio-cni.runsIstiosImage" -}}
{{- $image := (include "istio-cni.container" . | fromYaml).image }}
{{- if regexMatch `^((docker\.io/)?istio/|gcr\.io/istio-|registry\.istio\.io/)` $image }}true{{ end }}
{{- end }}

{{/* The variables that the ConfigMap cannot hold: those that name the pod, and those of env with a valueFrom. */}}
{{- define "istio-cni.podEnv" -}}
- name: NODE_NAME
  valueFrom: {fieldRef: {apiVersion: v1, fieldPath: spec.nodeName}}
- name: POD_NAME
  valueFrom: {fieldRef: {apiVersion: v1, fieldPath: metadata.name}}
- name: POD_NAMESPACE
  valueFrom: {fieldRef: {apiVersion: v1, fieldPath: metadata.namespace}}
{{- $references := include "istio-cni.envReferences" . | fromYaml }}
{{- range $name, $source := omit $references "NODE_NAME" "POD_NAME" "POD_NAMESPACE" }}
- name: {{ quote $name }}
  valueFrom: {{ toJson $source }}
{{- end }}
{{- end }}

{{/*
The next three take a dict of the values (v), the variables (env), and what the container needs of the node:
its processes (proc), ztunnel's directory (ztunnel), the NRI socket (nri), and namespaces made after it started (shared).
docs/security.md gives the reason for each privilege.
*/}}
{{- define "istio-cni.securityContext" -}}
runAsUser: 0
runAsGroup: 0
runAsNonRoot: false
privileged: false
readOnlyRootFilesystem: true
appArmorProfile: {type: Unconfined}
capabilities:
  drop: [ALL]
  add: [NET_ADMIN, NET_RAW, SYS_ADMIN, DAC_OVERRIDE{{ if .proc }}, SYS_PTRACE{{ end }}]
{{- range $key, $value := pick .v "seccompProfile" "seLinuxOptions" }}
{{- with $value }}
{{ $key }}: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
{{- end }}

{{- define "istio-cni.volumeMounts" -}}
- {name: cni-bin-dir, mountPath: /host/opt/cni/bin}
- {name: cni-net-dir, mountPath: /host/etc/cni/net.d}
- {name: cni-socket-dir, mountPath: {{ .env.CNI_AGENT_RUN_DIR | default "/var/run/istio-cni" | quote }}}
- {name: cni-netns-dir, mountPath: /host/var/run/netns{{ if .shared }}, mountPropagation: HostToContainer{{ end }}}
{{- if .proc }}
- {name: cni-host-procfs, mountPath: /host/proc, readOnly: true}
{{- end }}
{{- if .ztunnel }}
- {name: cni-ztunnel-sock-dir, mountPath: /var/run/ztunnel}
{{- end }}
{{- if .nri }}
- {name: nri-socket-dir, mountPath: /var/run/nri}
{{- end }}
{{- end }}

{{- define "istio-cni.volumes" -}}
- {name: cni-bin-dir, hostPath: {path: {{ quote .v.cniBinDir }}}}
- {name: cni-net-dir, hostPath: {path: {{ quote .v.cniConfDir }}}}
- name: cni-socket-dir
  hostPath: {path: {{ .env.CNI_AGENT_RUN_DIR | default "/var/run/istio-cni" | quote }}, type: DirectoryOrCreate}
- {name: cni-netns-dir, hostPath: {path: {{ quote .v.cniNetnsDir }}, type: DirectoryOrCreate}}
{{- if .proc }}
- {name: cni-host-procfs, hostPath: {path: /proc, type: Directory}}
{{- end }}
{{- if .ztunnel }}
- {name: cni-ztunnel-sock-dir, hostPath: {path: /var/run/ztunnel, type: DirectoryOrCreate}}
{{- end }}
{{- if .nri }}
- {name: nri-socket-dir, hostPath: {path: {{ quote .v.nri.socketDir }}, type: DirectoryOrCreate}}
{{- end }}
{{- end }}

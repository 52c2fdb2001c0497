{{- define "istio-cni.labels" -}}
{{- $v := include "istio-cni.values" . | fromYaml -}}
app.kubernetes.io/name: istio-cni
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/part-of: istio
istio.io/rev: {{ $v.revision | default "default" | quote }}
{{- end }}

{{/* The agent's variables, as YAML, but for those with a valueFrom. */}}
{{- define "istio-cni.env" -}}
{{- $v := include "istio-cni.values" . | fromYaml }}
{{- $env := dict
  "AMBIENT_ENABLED" $v.ambient.enabled
  "AMBIENT_DNS_CAPTURE" $v.ambient.dnsCapture
  "AMBIENT_IPV6" $v.ambient.ipv6
  "AMBIENT_POD_EXCLUSIONS" $v.ambient.podExclusions
  "RELEASE_PODS_ON_UNINSTALL" $v.ambient.releasePodsOnUninstall
  "NATIVE_NFTABLES" $v.global.nativeNftables
  "PROTECT_RULES" $v.protectRules
  "CHAINED_CNI_PLUGIN" $v.chained
  "CNI_CONF_NAME" $v.cniConfFileName
  "CNI_DROP_IN" $v.dropIn
  "EXCLUDE_NAMESPACES" (join "," $v.excludeNamespaces)
  "ISTIO_OWNED_CNI_CONFIG" $v.istioOwnedCNIConfig
  "ISTIO_OWNED_CNI_CONFIG_FILENAME" $v.istioOwnedCNIConfigFileName
  "WRITE_KUBECONFIG" $v.writeKubeconfig
  "UNTAINT_NODE" $v.untaintNode
  "UNTAINT_KEY" $v.untaintKey
  "NRI_ENABLED" $v.nri.enabled
  "HISTORY_ENABLED" $v.history.enabled
  "HISTORY_RETENTION_DAYS" $v.history.retentionDays
  "MONITORING_HOST" $v.metrics.host
  "MONITORING_PORT" $v.metrics.port
  "INSPECT_PORT" $v.inspect.port
  "LOG_OUTPUT_LEVEL" ($v.logging.level | default $v.global.logging.level)
  "LOG_AS_JSON" $v.global.logAsJson
  "REPAIR_ENABLED" $v.repair.enabled
  "REPAIR_REPAIR_PODS" $v.repair.repairPods
  "REPAIR_DELETE_PODS" $v.repair.deletePods
  "REPAIR_LABEL_PODS" $v.repair.labelPods
  "REPAIR_INIT_CONTAINER_NAME" $v.repair.initContainerName
  "REPAIR_BROKEN_POD_LABEL_KEY" $v.repair.brokenPodLabelKey
  "REPAIR_BROKEN_POD_LABEL_VALUE" $v.repair.brokenPodLabelValue }}
{{- if kindIs "slice" $v.ambient.enablementSelectors }}
  {{- $_ := set $env "AMBIENT_ENABLEMENT_SELECTOR" (toYaml $v.ambient.enablementSelectors) }}
{{- end }}
{{- with $v.ambient.hostProbeUIDs }}
  {{- $uids := list }}
  {{- range . }}
    {{- $uids = append $uids (include "istio-cni.text" .) }}
  {{- end }}
  {{- $_ := set $env "HOST_PROBE_UIDS" (join "," $uids) }}
{{- end }}
{{- $unsetSwitches := list "NATIVE_NFTABLES" "NRI_ENABLED" "CNI_DROP_IN" "PROTECT_RULES" "UNTAINT_NODE" }}
{{- $references := include "istio-cni.envReferences" . | fromYaml }}
{{- range $name, $value := $v.env }}
  {{- if hasKey $references $name }}
    {{- $_ := unset $env $name }}
    {{- continue }}
  {{- end }}
  {{- /* The templates compare a switch as text, so each of the agent's spellings becomes the usual one. */}}
  {{- $text := toString $value | trim }}
  {{- $isSwitch := or (kindIs "bool" (get $env $name)) (has $name $unsetSwitches) }}
  {{- if and $isSwitch (not (kindIs "invalid" $value)) $text }}
    {{- if not (regexMatch "^(1|t|T|true|True|TRUE|0|f|F|false|False|FALSE)$" $text) }}
      {{- fail (printf "env.%s: %q is neither true nor false" $name $text) }}
    {{- end }}
    {{- $value = regexMatch "^[1tT]" $text }}
  {{- end }}
  {{- $_ := set $env $name $value }}
{{- end }}
{{- /* Nothing lists a standalone config among an ambient pod's networks, so only the gate captures it in time. */}}
{{- if and (eq (toString $env.AMBIENT_ENABLED) "true") (eq (toString $env.CHAINED_CNI_PLUGIN) "false") }}
  {{- include "istio-cni.fill" (list $env (dict "NRI_ENABLED" true)) }}
{{- end }}
{{- range $name, $value := $env }}
{{- if not (kindIs "invalid" $value) }}
{{ quote $name }}: {{ include "istio-cni.text" $value | quote }}
{{- end }}
{{- end }}
{{- end }}

{{/*
The entries of env that have a valueFrom, as YAML. Only the kubelet learns their values, so a variable that the
templates go by cannot be one of them.
*/}}
{{- define "istio-cni.envReferences" -}}
{{- $readByChart := list
  "AMBIENT_ENABLED" "CHAINED_CNI_PLUGIN" "CNI_AGENT_RUN_DIR" "HEALTH_PORT" "HISTORY_ENABLED" "HISTORY_RETENTION_DAYS"
  "INSPECT_PORT" "MONITORING_PORT" "NRI_ENABLED" "REPAIR_DELETE_PODS" "REPAIR_ENABLED" "REPAIR_LABEL_PODS"
  "REPAIR_REPAIR_PODS" "UNTAINT_KEY" "UNTAINT_NODE" }}
{{- range $name, $value := (include "istio-cni.values" . | fromYaml).env }}
{{- if kindIs "map" $value }}
  {{- if not (and (eq (len $value) 1) (kindIs "map" $value.valueFrom) $value.valueFrom) }}
    {{- fail (printf "env.%s: give a plain value, or a valueFrom with its source and nothing beside it" $name) }}
  {{- else if has $name $readByChart }}
    {{- fail (printf "env.%s cannot have a valueFrom, since the chart depends on it: give a plain value" $name) }}
  {{- end }}
{{ quote $name }}: {{ toJson $value.valueFrom }}
{{- end }}
{{- end }}
{{- end }}

{{/* A value as text. Printing a large number would give it an exponent. */}}
{{- define "istio-cni.text" -}}
{{ kindIs "string" . | ternary . (toJson .) }}
{{- end }}

{{/* Takes the agent's variables, and is not empty if Prometheus can reach /metrics at the pod's address. */}}
{{- define "istio-cni.scrapable" -}}
{{ if and (not .MONITORING_HOST) (ne (.MONITORING_PORT | default "0") "0") }}true{{ end }}
{{- end }}

{{/* Is not empty if the agents store their history in the API server. */}}
{{- define "istio-cni.storesHistory" -}}
{{ if ne (toString (include "istio-cni.env" . | fromYaml).HISTORY_ENABLED) "false" }}true{{ end }}
{{- end }}

{{/* Gives each null in the first dict, at any depth, its value in the second. Merging would lose a false. */}}
{{- define "istio-cni.fill" -}}
{{- $into := first . }}
{{- range $key, $value := last . }}
{{- if kindIs "invalid" (index $into $key) }}{{ $_ := set $into $key $value }}
{{- else if and (kindIs "map" $value) (kindIs "map" (index $into $key)) }}{{ include "istio-cni.fill" (list (index $into $key) $value) }}
{{- end }}
{{- end }}
{{- end }}

{{/* The values with the cni. prefix folded in and the nulls filled, as YAML. */}}
{{- define "istio-cni.values" -}}
{{- $table := .Files.Get "files/platforms.yaml" | fromYaml }}
{{- $v := deepCopy (.Values.cni | default dict) }}
{{- include "istio-cni.fill" (list $v (deepCopy (omit .Values "cni"))) }}
{{- include "istio-cni.fill" (list $v $table.essential) }}
{{- $profile := $v.profile | default $v.global.profile | default "" }}
{{- $platform := $v.global.platform | default $v.platform | default "" }}
{{- if and (not $platform) (hasPrefix "openshift" $profile) }}{{ $platform = "openshift" }}{{ end }}
{{- if and (not $platform) (contains "-gke" .Capabilities.KubeVersion.Version) }}{{ $platform = "gke" }}{{ end }}
{{- $_ := set $v "platform" $platform }}

{{- $defaults := mergeOverwrite $table.any (get $table $platform | default dict) }}
{{- $multus := eq ($v.provider | default $defaults.provider) "multus" }}
{{- if kindIs "invalid" $v.chained }}{{ $_ := set $v "chained" (not $multus) }}{{ end }}
{{- if and $multus (not $v.chained) }}
{{- $_ := mergeOverwrite $defaults (dict "cniConfDir" "/etc/cni/multus/net.d" "cniConfFileName" "istio-cni.conf") }}
{{- end }}
{{- range $key, $default := $defaults }}{{ $_ := set $v $key (get $v $key | default $default) }}{{ end }}
{{- if and (kindIs "invalid" $v.seLinuxOptions) (or $multus (eq $platform "openshift")) }}
{{- $_ := set $v "seLinuxOptions" (dict "type" "spc_t") }}
{{- end }}
{{- if kindIs "invalid" $v.ambient.enabled }}{{ $_ := set $v.ambient "enabled" (hasSuffix "ambient" $profile) }}{{ end }}
{{- if kindIs "invalid" $v.resourceQuotas.enabled }}
{{- $_ := set $v.resourceQuotas "enabled" (and (eq $platform "gke") (ne .Release.Namespace "kube-system")) }}
{{- end }}
{{- toYaml $v }}
{{- end }}

{{- define "istio-cni.labels" -}}
{{- $v := include "istio-cni.values" . | fromYaml -}}
app.kubernetes.io/name: istio-cni
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/part-of: istio
istio.io/rev: {{ $v.revision | default "default" | quote }}
{{- end }}

{{/* The agent's variables, as YAML. */}}
{{- define "istio-cni.env" -}}
{{- $v := include "istio-cni.values" . | fromYaml }}
{{- $env := dict
  "AMBIENT_ENABLED" $v.ambient.enabled
  "AMBIENT_DNS_CAPTURE" $v.ambient.dnsCapture
  "AMBIENT_IPV6" $v.ambient.ipv6
  "RELEASE_PODS_ON_UNINSTALL" $v.ambient.releasePodsOnUninstall
  "NATIVE_NFTABLES" $v.global.nativeNftables
  "CHAINED_CNI_PLUGIN" $v.chained
  "CNI_CONF_NAME" $v.cniConfFileName
  "CNI_DROP_IN" $v.dropIn
  "EXCLUDE_NAMESPACES" (join "," $v.excludeNamespaces)
  "ISTIO_OWNED_CNI_CONFIG" $v.istioOwnedCNIConfig
  "ISTIO_OWNED_CNI_CONFIG_FILENAME" $v.istioOwnedCNIConfigFileName
  "WRITE_KUBECONFIG" $v.writeKubeconfig
  "UNTAINT_NODE" $v.untaintNode
  "NRI_ENABLED" $v.nri.enabled
  "MONITORING_HOST" $v.metrics.host
  "MONITORING_PORT" $v.metrics.port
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
{{- range $name, $value := $v.env }}{{ $_ := set $env $name $value }}{{ end }}
{{- range $name, $value := $env }}
{{- if not (kindIs "invalid" $value) }}
{{ $name | quote }}: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}
{{- end }}
{{- end }}
{{- end }}

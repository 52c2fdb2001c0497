{{/* Fails on settings with which the agent would exit on every node. */}}
{{- define "istio-cni.refuseBadSettings" -}}
{{- $v := include "istio-cni.values" . | fromYaml }}
{{- $env := include "istio-cni.env" . | fromYaml }}
{{- $key := "global.logging.level" }}
{{- if hasKey ($v.env | default dict) "LOG_OUTPUT_LEVEL" }}
  {{- $key = "env.LOG_OUTPUT_LEVEL" }}
{{- else if $v.logging.level }}
  {{- $key = "logging.level" }}
{{- end }}
{{- with include "istio-cni.badLevel" (list $key $env.LOG_OUTPUT_LEVEL) }}
  {{- fail . }}
{{- end }}
{{- if and (eq ($env.CNI_DROP_IN | default "") "true") (or (eq $env.ISTIO_OWNED_CNI_CONFIG "true") (eq $env.CHAINED_CNI_PLUGIN "false")) }}
  {{- fail "dropIn=true needs chained=true and istioOwnedCNIConfig=false" }}
{{- end }}
{{- $days := $env.HISTORY_RETENTION_DAYS | default "" | trim }}
{{- if and $days (or (not (regexMatch `^[1-9][0-9]{0,4}$` $days)) (gt (int $days) 65535)) }}
  {{- fail (printf "env.HISTORY_RETENTION_DAYS: %q is not a number of days from 1 to 65535" $days) }}
{{- end }}
{{- $taintKey := $env.UNTAINT_KEY | default "" | trim }}
{{- $dnsLabel := `[a-z0-9]([-a-z0-9]*[a-z0-9])?` }}
{{- $qualifiedName := printf `^(%s(\.%s)*/)?[[:alnum:]]([-\w.]{0,61}[[:alnum:]])?$` $dnsLabel $dnsLabel }}
{{- if and $taintKey (not (regexMatch $qualifiedName $taintKey)) }}
  {{- fail (printf "untaintKey or env.UNTAINT_KEY: %q is not the key of a taint, such as example.com/mesh" $taintKey) }}
{{- end }}
{{- end }}

{{/* Takes a key and its log level, and says what is wrong with that, if anything. */}}
{{- define "istio-cni.badLevel" -}}
{{- $key := first . }}
{{- range regexFindAll `[^,\s]+` (last . | default "" | toString) -1 }}
  {{- if not (regexMatch `(?i)(^|:)(trace|debug|info|warn|warning|error|fatal|none)$` .) }}
    {{- printf "%s: %q is no log level; use debug, info, warn, error or none. " $key . }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Takes files/keys.yaml, a prefix to print, a block's path and the block. Gives a line for each key that is not known. */}}
{{- define "istio-cni.unknownKeys" -}}
{{- $keys := index . 0 }}
{{- $prefix := index . 1 }}
{{- $block := index . 2 }}
{{- $known := concat (get $keys.used $block) (get $keys.unused $block | default list) }}
{{- range $key, $value := index . 3 }}
  {{- $path := print $block "." $key | trimPrefix "." }}
  {{- if not (has $key $known) }}
- {{ $prefix }}{{ $path }} is not a value of this chart, and has no effect. Is it misspelt?
  {{- else if and (hasKey $keys.used $path) (kindIs "map" $value) }}
    {{- include "istio-cni.unknownKeys" (list $keys $prefix $path $value) }}
  {{- end }}
{{- end }}
{{- end }}

{{/* A line for each value that may not do what its writer meant. Refusing these would stop installs that work. */}}
{{- define "istio-cni.warnings" -}}
{{- $v := include "istio-cni.values" . | fromYaml }}
{{- $keys := .Files.Get "files/keys.yaml" | fromYaml }}
{{- $prefixed := .Values.cni | default dict }}
{{- $block := "_internal_defaults_do_not_set" }}
{{- $copied := get .Values $block | default dict }}
{{- include "istio-cni.unknownKeys" (list $keys "" "" (omit .Values "cni" $block)) }}
{{- include "istio-cni.unknownKeys" (list $keys "cni." "" $prefixed) }}
{{- include "istio-cni.unknownKeys" (list $keys (print $block ".") "" (omit $copied "cni")) }}
{{- with include "istio-cni.badLevel" (list "global.logging.level" $v.global.logging.level) }}
- {{ trim . }}
{{- end }}
{{- if and $v.compatibilityVersion (not (regexMatch `1\.\d\d` (toString $v.compatibilityVersion))) }}
- compatibilityVersion={{ $v.compatibilityVersion }} has no effect. Give a version of Istio in quotes, such as "1.30".
{{- end }}
{{- $image := (include "istio-cni.container" . | fromYaml).image }}
{{- $knowsItsImage := index .Chart.Annotations "istio-cni/hub" }}
{{- if include "istio-cni.runsIstiosImage" . }}
- {{ $image }} is Istio's image, so Istio's agent will run. Set cni.image to run this chart's agent.
{{- else if and $knowsItsImage (or $v.global.tag (ne $v.global.hub "localhost")) }}
- global.hub and global.tag do not choose this chart's image, which is {{ $image }}. Set hub and tag to change it.
{{- end }}
{{- if and $copied (not $knowsItsImage) }}
- {{ $block }} counts as in Istio's chart, its hub and tag too. Check that this is the image that you mean:
  {{ $image }}
{{- end }}
{{- $platform := include "istio-cni.platform" (list . $v.platform) | fromYaml }}
{{- range $key, $preset := pick $platform "cniBinDir" "cniConfDir" "cniNetnsDir" "cniConfFileName" }}
  {{- $value := get $.Values $key | default $preset }}
  {{- if and (ne (trimSuffix "/" $value) $preset) (not (get $prefixed $key)) }}
- {{ $key }}={{ $value }} beats {{ $v.platform }}'s {{ $preset }}, unlike in Istio's chart. If you mean it, set cni.{{ $key }}.
  {{- end }}
{{- end }}
{{- if and (not $v.chained) (ne $v.platform "openshift") }}
  {{- if not (has false (list .Values.chained $prefixed.chained $copied.chained)) }}
- provider=multus writes a standalone config here, where Istio's chart joins the primary. Set chained to say which.
  {{- end }}
{{- end }}
{{- with (include "istio-cni.taint" . | fromYaml).blockers }}
- New nodes get no start-up taint, since it would keep these DaemonSets off them: {{ join ", " . }}.
  Give them the toleration {operator: Exists, effect: NoSchedule}, and upgrade again. If a node and the agent
  can start without them, set untaintNode=true.
{{- end }}
{{- if and $v.hostNetwork (not $v.ambient.enabled) }}
- ambient.shareHostNetworkNamespace puts the agent on the node's network, although ambient mode is off.
{{- end }}
{{- end }}

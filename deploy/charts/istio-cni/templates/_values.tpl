{{/*
The values that count, as YAML. The first of these that is not null decides a key:

  1. the value under cni.
  2. the value at the top level
  3. the platform, then compatibilityVersion, then the profile
  4. a copy of Istio's _internal_defaults_do_not_set block
  5. the defaults

Istio's chart puts its platforms and profiles ahead of 2, so we refuse values where that would matter. A path
contradicts no platform, since one platform has several layouts. It counts, and the notes say so.
*/}}
{{- define "istio-cni.values" -}}
{{- $presets := .Files.Get "files/presets.yaml" | fromYaml }}
{{- $prefixed := .Values.cni | default dict }}
{{- $top := omit .Values "cni" "_internal_defaults_do_not_set" }}
{{- $copied := .Values._internal_defaults_do_not_set | default dict }}
{{- $edited := deepCopy $top }}
{{- include "istio-cni.subtract" (list $edited $presets.shipped) }}
{{- $v := dict }}
{{- include "istio-cni.fill" (list $v $prefixed $edited (dict "global" dict "ambient" dict)) }}
{{- $own := deepCopy $v }}

{{- $chosen := include "istio-cni.choose" (list $v .Capabilities.KubeVersion.Version) | fromYaml }}
{{- $_ := set $v "platform" $chosen.platform }}
{{- $platform := include "istio-cni.platform" (list . $chosen.platform) | fromYaml }}
{{- $profile := get $presets.profiles $chosen.profile | default dict }}
{{- if and (eq $chosen.platform "gke") (eq .Release.Namespace "kube-system") }}
  {{- $platform = omit $platform "resourceQuotas" }}
{{- end }}
{{- if $chosen.platformSetBy }}
  {{- $switches := pick $platform "chained" "provider" "resourceQuotas" }}
  {{- include "istio-cni.refuseContradiction" (list $chosen.platformSetBy "" $switches $edited $prefixed) }}
{{- end }}
{{- if $chosen.profileSetBy }}
  {{- include "istio-cni.refuseContradiction" (list $chosen.profileSetBy "" $profile $edited $prefixed) }}
{{- end }}

{{- if and (eq $chosen.platform "openshift") (or $v.chained (eq ($v.provider | default "") "default")) }}
  {{- if and $chosen.platformSetBy (kindIs "invalid" $v.chained) }}
    {{- fail "cni.provider=default on OpenShift leaves open whether to join the primary config: set cni.chained" }}
  {{- end }}
  {{- /* Multus's directory holds no primary config to join. */}}
  {{- $platform = omit $platform "cniConfDir" "cniConfFileName" "chained" }}
{{- end }}
{{- include "istio-cni.fill" (list $v $platform) }}
{{- range $version, $ambient := $presets.before }}
  {{- if and $chosen.compatibility (lt $chosen.compatibility $version) }}
    {{- include "istio-cni.fill" (list $v.ambient $ambient) }}
  {{- end }}
{{- end }}
{{- include "istio-cni.fill" (list $v $profile ($copied.cni | default dict) $copied $top $presets.defaults) }}

{{- /* The rest depends on other values. */}}
{{- $node := merge (pick $platform "cniBinDir" "cniConfDir" "cniNetnsDir" "provider") $presets.node }}
{{- $multus := eq ($v.provider | default $node.provider) "multus" }}
{{- include "istio-cni.fill" (list $v (dict "chained" (not $multus))) }}
{{- if and $multus (not $v.chained) }}
  {{- /* Multus's directory beats the platform's. */}}
  {{- $node = merge $presets.standaloneUnderMultus $node }}
  {{- if not (or $own.cniConfDir $copied.cniConfDir) }}
    {{- $_ := unset $v "cniConfDir" }}
  {{- end }}
{{- end }}
{{- range $key, $default := $node }}
  {{- $_ := set $v $key (get $v $key | default $default) }}
{{- end }}
{{- $_ := set $v.nri "socketDir" ($v.nri.socketDir | default $presets.defaults.nri.socketDir) }}
{{- if or $v.seLinuxOptions (eq $v.platform "openshift") (and $multus (kindIs "invalid" $v.seLinuxOptions)) }}
  {{- $_ := set $v "seLinuxOptions" (merge ($v.seLinuxOptions | default dict) (dict "type" "spc_t")) }}
{{- end }}
{{- $hostNetwork := and $v.ambient.enabled $v.ambient.shareHostNetworkNamespace }}
{{- $_ := set $v "hostNetwork" (or $hostNetwork $own.ambient.shareHostNetworkNamespace) }}
{{- $_ := set $v "resources" (include "istio-cni.resources" ($v.resources | default $v.global.defaultResources) | fromYaml) }}
{{- $scope := $v.global.resourceScope | default "all" }}
{{- $_ := set $v "clusterScoped" (ne $scope "namespace") }}
{{- $_ := set $v "namespaced" (ne $scope "cluster") }}
{{- toYaml $v }}
{{- end }}

{{/*
Takes the user's values and the cluster's version, and names the presets, as YAML. A "SetBy" quotes the
value that chose one. It is empty where Istio's chart would not have chosen it, so that nothing can contradict it.
*/}}
{{- define "istio-cni.choose" -}}
{{- $v := first . }}
{{- if and $v.platform $v.global.platform (ne $v.platform $v.global.platform) }}
  {{- fail (printf "platform=%s contradicts global.platform=%s: remove one" $v.platform $v.global.platform) }}
{{- end }}
{{- $profile := $v.profile | default $v.global.profile | default "" }}
{{- $platform := $v.platform | default $v.global.platform | default "" }}
{{- $setBy := "" }}
{{- if and $platform (hasPrefix "platform-" $profile) (ne $profile (print "platform-" $platform)) }}
  {{- fail (printf "profile=%s contradicts platform=%s: remove one" $profile $platform) }}
{{- else if $platform }}
  {{- $setBy = print "platform=" $platform }}
{{- else if hasPrefix "platform-" $profile }}
  {{- $platform = trimPrefix "platform-" $profile }}
  {{- $setBy = print "profile=" $profile }}
{{- else if hasPrefix "openshift" $profile }}
  {{- $platform = "openshift" }}
{{- else if regexMatch `-gke\.\d{7}` (last .) }}
  {{- /* Google Distributed Cloud has a shorter build number, and the usual directories. */}}
  {{- $platform = "gke" }}
{{- end }}
platform: {{ quote $platform }}
platformSetBy: {{ quote $setBy }}
{{- if eq $profile "openshift-ambient" }}
profile: ambient
{{- else }}
profile: {{ quote $profile }}
profileSetBy: {{ print "profile=" $profile | quote }}
{{- end }}
compatibility: {{ $v.compatibilityVersion | default $profile | toString | regexFind `1\.\d\d` | quote }}
{{- end }}

{{/* Takes the chart's context and a platform's name, and gives its values for the cluster's version, as YAML. */}}
{{- define "istio-cni.platform" -}}
{{- $presets := (first .).Files.Get "files/presets.yaml" | fromYaml }}
{{- $values := get $presets.platforms (last .) | default dict }}
{{- $older := get $presets.olderPlatforms (last .) }}
{{- if and $older (semverCompare $older.versions (first .).Capabilities.KubeVersion.Version) }}
  {{- $values = merge $older.values $values }}
{{- end }}
{{- toYaml $values }}
{{- end }}

{{/* Fails if a top-level value differs from a preset's, and no value under cni. settles it. */}}
{{- define "istio-cni.refuseContradiction" -}}
{{- $setBy := index . 0 }}
{{- $prefix := index . 1 }}
{{- $top := index . 3 }}
{{- $prefixed := index . 4 }}
{{- range $key, $preset := index . 2 }}
  {{- $path := print $prefix $key }}
  {{- $value := index $top $key }}
  {{- $settled := index $prefixed $key }}
  {{- if kindIs "map" $value }}
    {{- include "istio-cni.refuseContradiction" (list $setBy (print $path ".") $preset $value ($settled | default dict)) }}
  {{- else if and (kindIs "invalid" $settled) (not (kindIs "invalid" $value)) }}
    {{- if not (has $value (list "" $preset)) }}
      {{- $problem := printf "%s=%v contradicts %s, under which Istio's chart takes %v" $path $value $setBy $preset }}
      {{- fail (printf "%s: remove %s, or set cni.%s to the one that you mean" $problem $path $path) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Gives each null in the first dict, at any depth, its value in the next that has one. Merging would lose a false. */}}
{{- define "istio-cni.fill" -}}
{{- $into := first . }}
{{- range $from := rest . }}
  {{- range $key, $value := $from }}
    {{- $present := index $into $key }}
    {{- if kindIs "invalid" $value }}
    {{- else if kindIs "invalid" $present }}
      {{- $_ := set $into $key (deepCopy $value) }}
    {{- else if and (kindIs "map" $value) (kindIs "map" $present) }}
      {{- include "istio-cni.fill" (list $present $value) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Removes from the first dict, at any depth, each value that the second has too. */}}
{{- define "istio-cni.subtract" -}}
{{- $from := first . }}
{{- range $key, $value := last . }}
  {{- $present := index $from $key }}
  {{- if deepEqual $present $value }}
    {{- $_ := unset $from $key }}
  {{- else if and (kindIs "map" $value) (kindIs "map" $present) }}
    {{- include "istio-cni.subtract" (list $present $value) }}
  {{- end }}
{{- end }}
{{- end }}

{{/* A container's resources without the empty quantities, as YAML. The API server refuses "", and reads null as 0. */}}
{{- define "istio-cni.resources" -}}
{{- $resources := omit . "requests" "limits" }}
{{- range $kind, $quantities := pick . "requests" "limits" }}
  {{- range $name, $quantity := $quantities | default dict }}
    {{- if not (has $quantity (list nil "")) }}
      {{- include "istio-cni.fill" (list $resources (dict $kind (dict $name $quantity))) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- toYaml $resources }}
{{- end }}

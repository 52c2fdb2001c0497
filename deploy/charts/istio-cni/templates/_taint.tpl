{{/*
How the chart deals with the start-up taint, as YAML:

  removes     the agent may remove it
  keys        the keys that the agent may remove, which pkg/settings/taint.go lists too
  key         the key that the policy adds, and karpenterKey the one for Karpenter's nodes
  apiVersion  that of the policy that adds it, or empty if there is to be none
  blockers    the DaemonSets for whose sake there is none
*/}}
{{- define "istio-cni.taint" -}}
{{- $v := include "istio-cni.values" . | fromYaml }}
{{- $env := include "istio-cni.env" . | fromYaml }}
{{- $usual := "startup-taint.cluster-autoscaler.kubernetes.io/istio-cni" }}
{{- $karpenter := "readiness.k8s.io/istio-cni" }}
{{- $own := $env.UNTAINT_KEY | default "" | trim }}
{{- $removes := ne (toString $env.UNTAINT_NODE) "false" }}
{{- $taint := dict "removes" $removes "key" ($own | default $usual) "karpenterKey" ($own | default $karpenter) }}
{{- $_ := set $taint "keys" (list $usual $karpenter "cni.istio.io/not-ready" $own | compact | uniq) }}

{{- /* Values that were written for Istio's chart may still name Istio's image, whose agent removes no taint. */}}
{{- $isIstios := include "istio-cni.runsIstiosImage" . }}
{{- if and $removes (eq $env.AMBIENT_ENABLED "true") (not $v.uninstaller.enabled) (not $isIstios) }}
  {{- range list "admissionregistration.k8s.io/v1beta1" "admissionregistration.k8s.io/v1" }}
    {{- if $.Capabilities.APIVersions.Has (print . "/MutatingAdmissionPolicy") }}
      {{- $_ := set $taint "apiVersion" . }}
    {{- end }}
  {{- end }}
{{- end }}
{{- if and $taint.apiVersion $v.clusterScoped (ne (toString $env.UNTAINT_NODE) "true") }}
  {{- with include "istio-cni.taintBlockers" (list $taint.key $taint.karpenterKey) | trim }}
    {{- $_ := set $taint "blockers" (splitList " " .) }}
    {{- $_ := unset $taint "apiVersion" }}
  {{- end }}
{{- end }}
{{- toYaml $taint }}
{{- end }}

{{/*
Takes keys, and names the cluster's DaemonSets that a new node needs before the agent can start, and that a taint with
one of these keys would keep off it. Those are kube-proxy, and whatever is made to run on the host's network of a node
that is not ready, as a primary CNI is. Without a cluster, as in `helm template`, it names none.
*/}}
{{- define "istio-cni.taintBlockers" -}}
{{- $keys := . }}
{{- range (lookup "apps/v1" "DaemonSet" "" "").items }}
  {{- $pod := .spec.template.spec }}
  {{- $early := include "istio-cni.tolerates" (list $pod.tolerations "node.kubernetes.io/not-ready" "") }}
  {{- $needed := and $pod.hostNetwork (or $early (eq .metadata.name "kube-proxy")) }}
  {{- $forWindows := eq (dig "nodeSelector" "kubernetes.io/os" "" $pod) "windows" }}
  {{- $blocked := false }}
  {{- range $keys }}
    {{- $blocked = or $blocked (not (include "istio-cni.tolerates" (list $pod.tolerations . "awaiting-istio-cni"))) }}
  {{- end }}
  {{- if and $needed $blocked (not $forWindows) (not (hasPrefix "istio-cni-" .metadata.name)) }}
    {{- printf "%s/%s " .metadata.namespace .metadata.name }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Takes tolerations, a key, and a value or "*" for any. It is not empty if they tolerate that NoSchedule taint. */}}
{{- define "istio-cni.tolerates" -}}
{{- $key := index . 1 }}
{{- $value := last . }}
{{- range first . | default list }}
  {{- $hasKey := has (.key | default "") (list "" $key) }}
  {{- $hasEffect := has (.effect | default "") (list "" "NoSchedule") }}
  {{- $hasValue := or (eq (toString .operator) "Exists") (eq (.value | default "" | toString) $value) }}
  {{- if and $hasKey $hasEffect $hasValue }}true{{ end }}
{{- end }}
{{- end }}

{{/* The values' tolerations, and one for each start-up taint that they lack, as YAML. */}}
{{- define "istio-cni.tolerations" -}}
{{- $tolerations := (include "istio-cni.values" . | fromYaml).tolerations | default list }}
{{- $taint := include "istio-cni.taint" . | fromYaml }}
{{- range $taint.keys }}
  {{- if and $taint.removes (not (include "istio-cni.tolerates" (list $tolerations . "*"))) }}
    {{- $tolerations = append $tolerations (dict "key" . "operator" "Exists") }}
  {{- end }}
{{- end }}
{{- toYaml $tolerations }}
{{- end }}

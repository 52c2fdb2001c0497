{{- $v := include "istio-cni.values" . | fromYaml }}
{{- $env := include "istio-cni.env" . | fromYaml }}
{{- $repair := and (eq $env.REPAIR_ENABLED "true") (ne $env.REPAIR_REPAIR_PODS "true") }}
{{- $untaints := (include "istio-cni.taint" . | fromYaml).removes }}
{{- if $v.namespaced }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: istio-cni
  namespace: {{ .Release.Namespace }}
  labels: {{- include "istio-cni.labels" . | nindent 4 }}
{{- end }}
{{- if $v.clusterScoped }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: istio-cni
  labels: {{- include "istio-cni.labels" . | nindent 4 }}
# docs/security.md gives the reason for each rule.
rules:
  - {apiGroups: [""], resources: [pods, namespaces], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [nodes], verbs: [get{{ if $untaints }}, patch{{ end }}]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [cilium-config], verbs: [get]}
  - {apiGroups: [crd.projectcalico.org], resources: [felixconfigurations], resourceNames: [default], verbs: [get]}
  - {apiGroups: [node.k8s.io], resources: [runtimeclasses], verbs: [get]}
  - {apiGroups: [apps], resources: [daemonsets], resourceNames: [istio-cni-node], verbs: [get]}
  {{- if include "istio-cni.storesHistory" . }}
  - {apiGroups: [cni.istio.io], resources: [nodehistories], verbs: [get, create, update]}
  {{- end }}
  {{- if or (eq $env.AMBIENT_ENABLED "true") (and $repair (eq $env.REPAIR_LABEL_PODS "true")) }}
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
  {{- end }}
  {{- if and $repair (eq $env.REPAIR_DELETE_PODS "true") }}
  - {apiGroups: [""], resources: [pods], verbs: [delete]}
  {{- end }}
  {{- if or (eq $v.platform "openshift") (eq $v.provider "multus") }}
  - apiGroups: [security.openshift.io]
    resources: [securitycontextconstraints]
    resourceNames: [privileged]
    verbs: [use]
  {{- end }}
  {{- with $v.extraClusterRoleRules }}{{ toYaml . | nindent 2 }}{{ end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: istio-cni
  labels: {{- include "istio-cni.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: istio-cni}
subjects:
  - {kind: ServiceAccount, name: istio-cni, namespace: {{ .Release.Namespace }}}
{{- end }}

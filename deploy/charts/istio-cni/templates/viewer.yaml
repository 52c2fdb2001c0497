{{- /* What `kubectl istio-cni` needs. It can change no object, and read no Secret. */}}
{{- $v := include "istio-cni.values" . | fromYaml }}
{{- $labels := include "istio-cni.labels" . }}
{{- if and $v.viewer.enabled $v.clusterScoped }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: istio-cni-viewer
  labels: {{- $labels | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [pods, namespaces, nodes, services], verbs: [get, list]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list]}
  - {apiGroups: [apps], resources: [daemonsets], resourceNames: [istio-cni-node], verbs: [list]}
  - {apiGroups: [admissionregistration.k8s.io], resources: [mutatingwebhookconfigurations], verbs: [list]}
{{- with $v.viewer.subjects }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: istio-cni-viewer
  labels: {{- $labels | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: istio-cni-viewer}
subjects: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
{{- if and $v.viewer.enabled $v.namespaced }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: istio-cni-viewer
  namespace: {{ .Release.Namespace }}
  labels: {{- $labels | nindent 4 }}
rules:
  # A WebSocket is a get, and SPDY a create.
  - {apiGroups: [""], resources: [pods/portforward], verbs: [get, create]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [istio-cni-config], verbs: [get]}
{{- with $v.viewer.subjects }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: istio-cni-viewer
  namespace: {{ $.Release.Namespace }}
  labels: {{- $labels | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: istio-cni-viewer}
subjects: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{- $v := include "istio-cni.values" . | fromYaml }}
{{- if and $v.namespaced (eq $v.provider "multus") }}
# With no spec, Multus takes the config of this name from its directory on the node.
apiVersion: k8s.cni.cncf.io/v1
kind: NetworkAttachmentDefinition
metadata:
  name: istio-cni
  namespace: default
  labels: {{- include "istio-cni.labels" . | nindent 4 }}
{{- end }}

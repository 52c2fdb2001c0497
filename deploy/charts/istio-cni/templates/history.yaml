{{- /*
Where the agents store their history. docs/history.md describes it.

The definition is a template, since `helm upgrade` skips crds/, and a switch from Istio's release is an upgrade.
*/}}
{{- $v := include "istio-cni.values" . | fromYaml }}
{{- $labels := include "istio-cni.labels" . }}
{{- if and $v.clusterScoped (include "istio-cni.storesHistory" .) }}
{{- $definition := .Files.Get "files/nodehistory.yaml" | fromYaml }}
{{- $_ := set $definition.metadata "labels" (fromYaml $labels) }}
{{- $accounts := printf "system:serviceaccount:%s:" .Release.Namespace }}
{{- /* Helm would refuse to install beside the definition that a release of another name or namespace has left. */}}
{{- $present := lookup $definition.apiVersion $definition.kind "" $definition.metadata.name }}
{{- $owner := dig "metadata" "annotations" dict $present }}
{{- $isOurs := and (eq (get $owner "meta.helm.sh/release-name") .Release.Name) (eq (get $owner "meta.helm.sh/release-namespace") .Release.Namespace) }}
{{- if or (not $present) $isOurs }}
{{- toYaml $definition }}
{{- end }}
---
# RBAC cannot give each pod of a DaemonSet an object of its own.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: istio-cni-history
  labels: {{- $labels | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [cni.istio.io], apiVersions: ["*"], operations: [CREATE, UPDATE], resources: [nodehistories]}
  matchConditions:
    - name: is-the-agent-or-the-pruner
      expression: request.userInfo.username in ['{{ $accounts }}istio-cni', '{{ $accounts }}istio-cni-pruner']
  variables:
    - name: isAgent
      expression: request.userInfo.username == '{{ $accounts }}istio-cni'
  validations:
    # A token that names no node may write nothing. Its agent still works, and keeps its history on the node.
    - expression: >-
        !variables.isAgent
        || object.metadata.name in request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([])
      reason: Forbidden
      message: the istio-cni agent may write only the history of the node that its token names
    # The pruner annotates the object of a node that has outlived its agent.
    - expression: >-
        variables.isAgent || object.metadata.name == 'pruned.cni.istio.io'
        || oldObject != null && object.data == oldObject.data && object.until == oldObject.until
        && object.format == oldObject.format && object.gaps == oldObject.gaps && object.?writer == oldObject.?writer
      reason: Forbidden
      message: the istio-cni pruner may write no node's history
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: istio-cni-history
  labels: {{- $labels | nindent 4 }}
spec:
  policyName: istio-cni-history
  validationActions: [Deny]
{{- end }}

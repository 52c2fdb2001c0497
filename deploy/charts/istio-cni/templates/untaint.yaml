{{- /* RBAC lets the agent patch anything on any node. This leaves it the removal of its own start-up taints. */}}
{{- $v := include "istio-cni.values" . | fromYaml }}
{{- $taint := include "istio-cni.taint" . | fromYaml }}
{{- if and $v.clusterScoped $taint.removes }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: istio-cni-untaint
  labels: {{- include "istio-cni.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes]}
  matchConditions:
    - name: is-the-agent
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:istio-cni'
  variables:
    # As maps, the two can be compared field by field, which covers the fields of later versions too.
    - name: before
      expression: dyn(oldObject)
    - name: after
      expression: dyn(object)
    - name: taintsBefore
      expression: variables.before.spec.?taints.orValue([])
    - name: taintsAfter
      expression: variables.after.spec.?taints.orValue([])
  validations:
    # Kubernetes 1.30 and 1.31 can be set to leave the node out of a pod's token. The agent must still work there.
    - expression: >-
        request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([]).all(node,
          node == object.metadata.name)
      reason: Forbidden
      message: the istio-cni agent may change only its own node
    # Another's mutating webhook may annotate each update. To refuse that would leave the node tainted.
    - expression: >-
        ['metadata', 'spec'].all(part, [variables.before, variables.after].all(node, node[part].all(field,
          field in ['taints', 'managedFields']
          || field == 'annotations' && size(variables.taintsAfter) < size(variables.taintsBefore)
          || variables.before[part][?field] == variables.after[part][?field])))
      reason: Forbidden
      message: the istio-cni agent may change nothing of a node but its taints
    - expression: >-
        variables.taintsAfter.all(t, t in variables.taintsBefore)
        && variables.taintsBefore.all(t, t in variables.taintsAfter || t.key in {{ toJson $taint.keys }})
      reason: Forbidden
      message: the istio-cni agent may only remove start-up taints
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: istio-cni-untaint
  labels: {{- include "istio-cni.labels" . | nindent 4 }}
spec:
  policyName: istio-cni-untaint
  validationActions: [Deny]
{{- end }}

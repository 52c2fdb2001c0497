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
  - {apiGroups: [apps], resources: [daemonsets, deployments, statefulsets], verbs: [list]}
  - {apiGroups: [apps], resources: [deployments, statefulsets, daemonsets, replicasets], verbs: [get]}
  - {apiGroups: [batch], resources: [jobs, cronjobs], verbs: [get, list]}
  - {apiGroups: [admissionregistration.k8s.io], resources: [mutatingwebhookconfigurations], verbs: [list]}
  - {apiGroups: [cni.istio.io], resources: [nodehistories], verbs: [get, list]}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [list]}
  - {apiGroups: [security.istio.io], resources: [authorizationpolicies, peerauthentications], verbs: [list]}
---
# RBAC cannot narrow a port-forward to the pods of one DaemonSet.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: istio-cni-viewer
  labels: {{- $labels | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: {{ quote .Release.Namespace }}}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CONNECT], resources: [pods/portforward]}
  matchConditions:
    - name: is-a-viewer
      expression: >-
        authorizer.group('cni.istio.io').resource('agents').namespace(request.namespace).check('view').allowed()
    # Asked for as a resource with no subresource, pods/portforward matches a rule that names it, and "*".
    # It does not match the viewer's "*/portforward", so only another role can allow it.
    - name: has-no-other-role
      expression: >-
        !['create', 'get'].exists(verb, authorizer.group('').resource('pods/portforward')
          .namespace(request.namespace).name(request.name).check(verb).allowed())
  validations:
    - expression: >-
        request.name.startsWith('istio-cni-node-') && !request.name.startsWith('istio-cni-node-history-pruner-')
      reason: Forbidden
      message: the role istio-cni-viewer allows a port-forward only to the pods of istio-cni-node
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: istio-cni-viewer
  labels: {{- $labels | nindent 4 }}
spec:
  policyName: istio-cni-viewer
  validationActions: [Deny]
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
  # A WebSocket is a get, and SPDY a create. Only pods have this subresource; the policy above needs this spelling.
  - {apiGroups: [""], resources: ["*/portforward"], verbs: [get, create]}
  # This allows no request. The policy knows a viewer by it.
  - {apiGroups: [cni.istio.io], resources: [agents], verbs: [view]}
  # The second is Istio's mesh config, which names the namespace of mesh-wide policies.
  - {apiGroups: [""], resources: [configmaps], resourceNames: [istio-cni-config, istio], verbs: [get]}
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

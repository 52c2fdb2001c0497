{{- /*
Keeps pods off a new node until its agent is ready. docs/install.md describes it, under "New nodes".

Helm keeps both objects when the release drops them, and they then add no taint. Once the last policy with a DaemonSet
for its parameter is deleted, kube-apiserver 1.34 stops watching DaemonSets until it restarts. The policy of a later
install would go by the DaemonSet as it was at that moment.
*/}}
{{- $v := include "istio-cni.values" . | fromYaml }}
{{- $taint := include "istio-cni.taint" . | fromYaml }}
{{- if and $v.clusterScoped $taint.apiVersion }}
apiVersion: {{ $taint.apiVersion }}
kind: MutatingAdmissionPolicy
metadata:
  name: istio-cni-startup-taint
  labels: {{- include "istio-cni.labels" . | nindent 4 }}
  annotations: {helm.sh/resource-policy: keep}
spec:
  # No fault of this policy may keep a node from registering.
  failurePolicy: Ignore
  reinvocationPolicy: Never
  paramKind: {apiVersion: apps/v1, kind: DaemonSet}
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [nodes]}
  matchConditions:
    - name: new-or-still-tainted
      expression: >-
        request.operation == 'CREATE'
        || object.spec.?taints.orValue([]).exists(t, t.?value.orValue('') == 'awaiting-istio-cni')
  variables:
    - name: labels
      expression: object.metadata.?labels.orValue({})
    - name: taints
      expression: object.spec.?taints.orValue([])
    - name: pod
      expression: params.spec.template.spec
    # Each autoscaler knows a start-up taint by its prefix, and waits for it in place of adding more nodes.
    - name: key
      expression: >-
        'karpenter.sh/nodepool' in variables.labels || variables.taints.exists(t, t.key == 'karpenter.sh/unregistered')
        ? {{ quote $taint.karpenterKey }} : {{ quote $taint.key }}
    # The annotation names the image that the chart installed, so a rollback by any means ends the match.
    - name: isOurs
      expression: >-
        !has(params.metadata.deletionTimestamp) && variables.pod.containers.exists(c,
          c.image == params.metadata.?annotations[?'istio-cni/startup-taint-image'].orValue(''))
    - name: runsDaemonSets
      expression: >-
        variables.labels[?'kubernetes.io/os'].orValue('linux') == 'linux'
        && variables.labels[?'eks.amazonaws.com/compute-type'].orValue('') != 'fargate'
        && !(variables.labels[?'type'].orValue('') in ['virtual-kubelet', 'kwok'])
        && variables.labels[?'liqo.io/type'].orValue('') != 'virtual-node'
        && !variables.taints.exists(t, t.key == 'virtual-kubelet.io/provider')
    - name: matchesSelector
      expression: >-
        !has(variables.pod.nodeSelector) || variables.pod.nodeSelector.all(key,
          key in variables.labels && variables.labels[key] == variables.pod.nodeSelector[key])
    - name: affinityTerms
      expression: >-
        variables.pod.?affinity.?nodeAffinity.?requiredDuringSchedulingIgnoredDuringExecution.?nodeSelectorTerms
        .orValue([])
    - name: matchesAffinity
      expression: >-
        size(variables.affinityTerms) == 0 || variables.affinityTerms.exists(term,
          (has(term.matchExpressions) || has(term.matchFields))
          && term.?matchFields.orValue([]).all(r, (object.metadata.name in r.values) == (r.operator == 'In'))
          && term.?matchExpressions.orValue([]).all(r,
            !(r.key in variables.labels) ? r.operator in ['NotIn', 'DoesNotExist']
            : r.operator == 'In' ? variables.labels[r.key] in r.values
            : r.operator == 'NotIn' ? !(variables.labels[r.key] in r.values)
            : r.operator == 'Gt' ? int(variables.labels[r.key]) > int(r.values[0])
            : r.operator == 'Lt' ? int(variables.labels[r.key]) < int(r.values[0])
            : r.operator == 'Exists'))
    # The taints that the control plane gives every new node pass without the help of any pod that ours would hold.
    - name: lastingTaints
      expression: >-
        variables.taints.filter(t, t.effect != 'PreferNoSchedule' && !t.key.startsWith('node.kubernetes.io/')
          && !(t.key in ['node.cloudprovider.kubernetes.io/uninitialized', 'karpenter.sh/unregistered']))
    - name: isTolerated
      expression: >-
        variables.lastingTaints.all(taint, variables.pod.?tolerations.orValue([]).exists(t,
          t.?key.orValue('') in ['', string(taint.key)] && t.?effect.orValue('') in ['', string(taint.effect)]
          && (t.?operator.orValue('') == 'Exists' || t.?value.orValue('') == taint.?value.orValue(''))))
    - name: getsAgent
      expression: >-
        variables.isOurs && variables.runsDaemonSets
        && variables.matchesSelector && variables.matchesAffinity && variables.isTolerated
    # With no ready agent the cluster may be new, or the image broken, and the taint would hold everything.
    - name: needsTaint
      expression: >-
        request.operation == 'CREATE' && variables.getsAgent && params.?status.?numberReady.orValue(0) > 0
        && !variables.taints.exists(t, t.key == variables.key)
  mutations:
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          !variables.needsTaint ? [] :
          (has(object.spec.taints) ? [] : [JSONPatch{op: 'add', path: '/spec/taints', value: []}]) + [JSONPatch{
            op: 'add', path: '/spec/taints/-',
            value: {'key': variables.key, 'value': 'awaiting-istio-cni', 'effect': 'NoSchedule'}
          }]
    # A label or a taint that comes after registration can keep the agent away, and nothing else would free the node.
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          request.operation == 'CREATE' || variables.getsAgent ? [] : [JSONPatch{
            op: 'remove',
            path: '/spec/taints/' + string(variables.taints.map(t, t.?value.orValue('')).indexOf('awaiting-istio-cni'))
          }]
---
apiVersion: {{ $taint.apiVersion }}
kind: MutatingAdmissionPolicyBinding
metadata:
  name: istio-cni-startup-taint
  labels: {{- include "istio-cni.labels" . | nindent 4 }}
  annotations: {helm.sh/resource-policy: keep}
spec:
  policyName: istio-cni-startup-taint
  paramRef: {name: istio-cni-node, namespace: {{ .Release.Namespace }}, parameterNotFoundAction: Allow}
{{- end }}

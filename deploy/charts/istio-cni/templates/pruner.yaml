{{- /* Deletes old histories. It has a role of its own, so that no agent can delete one. */}}
{{- $v := include "istio-cni.values" . | fromYaml }}
{{- $env := include "istio-cni.env" . | fromYaml }}
{{- $labels := include "istio-cni.labels" . }}
{{- $prunes := and (include "istio-cni.storesHistory" .) (not $v.uninstaller.enabled) }}
{{- if and $prunes $v.clusterScoped }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: istio-cni-pruner
  labels: {{- $labels | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list]}
  # The policy in history.yaml narrows create and update to the record of what was pruned, and to a history's metadata.
  - {apiGroups: [cni.istio.io], resources: [nodehistories], verbs: [list, create, update, delete]}
  {{- if eq $v.platform "openshift" }}
  - {apiGroups: [security.openshift.io], resources: [securitycontextconstraints], resourceNames: [nonroot-v2], verbs: [use]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: istio-cni-pruner
  labels: {{- $labels | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: istio-cni-pruner}
subjects:
  - {kind: ServiceAccount, name: istio-cni-pruner, namespace: {{ .Release.Namespace }}}
{{- end }}
{{- if and $prunes $v.namespaced }}
{{- /* The release's own labels stay off the pod, since people and precheck select the agents by them. */}}
{{- $podLabels := dict "k8s-app" "istio-cni-pruner" "sidecar.istio.io/inject" "false" "istio.io/dataplane-mode" "none" }}
{{- /* A toleration of every taint would draw the pod to a dead node, which is the emptiest. */}}
{{- $tolerations := list }}
{{- range $v.tolerations }}
  {{- if .key }}{{ $tolerations = append $tolerations . }}{{ end }}
{{- end }}
{{- $container := include "istio-cni.container" . | fromYaml }}
{{- $_ := set $container "resources" (include "istio-cni.resources" $v.history.prunerResources | fromYaml) }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: istio-cni-pruner
  namespace: {{ .Release.Namespace }}
  labels: {{- $labels | nindent 4 }}
---
apiVersion: batch/v1
kind: CronJob
metadata:
  # The plugin and the gate never capture or hold a pod of this namespace whose name begins with istio-cni-node-,
  # whatever the selectors say. An agent is known by its label, which this pod lacks.
  name: istio-cni-node-history-pruner
  namespace: {{ .Release.Namespace }}
  labels: {{- $labels | nindent 4 }}
spec:
  schedule: "43 * * * *"
  concurrencyPolicy: Forbid
  # A completed pod would fail the scripts that wait for all of the namespace's pods to be ready.
  successfulJobsHistoryLimit: 0
  failedJobsHistoryLimit: 1
  jobTemplate:
    spec:
      activeDeadlineSeconds: 1800
      backoffLimit: 2
      template:
        metadata:
          labels: {{- merge $podLabels $v.podLabels | toYaml | nindent 12 }}
          {{- if ne (toString $env.NRI_ENABLED) "false" }}
          annotations:
            tolerate-missing-nri-plugins.noderesource.dev: "true"
          {{- end }}
        spec:
          serviceAccountName: istio-cni-pruner
          restartPolicy: Never
          enableServiceLinks: false
          {{- include "istio-cni.pullSecretsAndNodes" . | trim | nindent 10 }}
          {{- with $tolerations }}
          tolerations: {{- toYaml . | nindent 12 }}
          {{- end }}
          containers:
            - name: prune-history
              {{- toYaml $container | nindent 14 }}
              command:
                - install-cni
                - prune-history
                - {{ print "--history-retention-days=" ($env.HISTORY_RETENTION_DAYS | default "30" | trim) | quote }}
                - --history-max-total-mib={{ int $v.history.maxTotalMiB }}
              securityContext:
                runAsUser: 65532
                runAsGroup: 65532
                runAsNonRoot: true
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities: {drop: [ALL]}
                seccompProfile: {type: RuntimeDefault}
{{- if $v.global.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: istio-cni-pruner
  namespace: {{ .Release.Namespace }}
  labels: {{- $labels | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      k8s-app: istio-cni-pruner
  policyTypes: [Ingress, Egress]
  # The API server's address and port differ from cluster to cluster.
  egress:
    - {}
{{- end }}
{{- end }}

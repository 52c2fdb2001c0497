{{- $v := include "istio-cni.values" . | fromYaml }}
{{- $env := include "istio-cni.env" . | fromYaml }}
{{- $ambient := eq $env.AMBIENT_ENABLED "true" }}
{{- $nri := eq $env.NRI_ENABLED "true" }}
{{- $searches := or $ambient (and (eq $env.REPAIR_ENABLED "true") (eq $env.REPAIR_REPAIR_PODS "true")) }}
{{- $health := $env.HEALTH_PORT | default 8000 | int }}
{{- $labels := include "istio-cni.labels" . | fromYaml }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  # The plugin, the agent and istiod know the DaemonSet by this name and this label.
  name: istio-cni-node
  namespace: {{ .Release.Namespace }}
  labels: {{- merge (dict "k8s-app" "istio-cni-node") $v.daemonSetLabels $labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels:
      k8s-app: istio-cni-node
  updateStrategy:
    {{- ternary (omit $v.updateStrategy "rollingUpdate") $v.updateStrategy (eq $v.updateStrategy.type "OnDelete") | toYaml | nindent 4 }}
  template:
    metadata:
      labels:
        {{- merge (dict "k8s-app" "istio-cni-node" "sidecar.istio.io/inject" "false" "istio.io/dataplane-mode" "none") $v.podLabels $labels | toYaml | nindent 8 }}
      annotations:
        {{- $annotations := dict "checksum/config" (include "istio-cni.env" . | sha256sum) }}
        {{- if and (not $env.MONITORING_HOST) (ne $env.MONITORING_PORT "0") }}
        {{- $_ := merge $annotations (dict "prometheus.io/scrape" "true" "prometheus.io/port" $env.MONITORING_PORT "prometheus.io/path" "/metrics") }}
        {{- end }}
        {{- if $nri }}{{ $_ := set $annotations "tolerate-missing-nri-plugins.noderesource.dev" "true" }}{{ end }}
        {{- mergeOverwrite $annotations $v.podAnnotations | toYaml | nindent 8 }}
    spec:
      serviceAccountName: istio-cni
      enableServiceLinks: false
      priorityClassName: system-node-critical
      terminationGracePeriodSeconds: {{ int $v.terminationGracePeriodSeconds }}
      {{- if $v.ambient.shareHostNetworkNamespace }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      {{- with $v.global.imagePullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ kindIs "string" . | ternary (dict "name" .) . | dig "name" "" | quote }}
        {{- end }}
      {{- end }}
      {{- range $key := list "nodeSelector" "affinity" "tolerations" }}
      {{- with get $v $key }}
      {{ $key }}: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
      containers:
        - name: install-cni
          {{- $tag := $v.tag | default $v.global.tag | default .Chart.AppVersion }}
          {{- $image := printf "%s/%s:%s" ($v.hub | default $v.global.hub) $v.image (kindIs "string" $tag | ternary $tag (toJson $tag)) }}
          image: {{ contains "/" $v.image | ternary $v.image $image | quote }}
          {{- with $v.pullPolicy | default $v.global.imagePullPolicy }}
          imagePullPolicy: {{ . }}
          {{- end }}
          command: [install-cni]
          envFrom:
            - configMapRef:
                name: istio-cni-config
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {apiVersion: v1, fieldPath: spec.nodeName}}
            - name: POD_NAMESPACE
              valueFrom: {fieldRef: {apiVersion: v1, fieldPath: metadata.namespace}}
          {{- if hasKey $annotations "prometheus.io/port" }}
          ports:
            - {name: metrics, containerPort: {{ $env.MONITORING_PORT }}, protocol: TCP}
          {{- end }}
          readinessProbe:
            httpGet: {path: /readyz, port: {{ $health }}}
            periodSeconds: 2
          resources: {{- toYaml $v.resources | nindent 12 }}
          # docs/security.md gives the reason for each privilege.
          securityContext:
            runAsUser: 0
            runAsGroup: 0
            runAsNonRoot: false
            privileged: false
            readOnlyRootFilesystem: true
            appArmorProfile: {type: Unconfined}
            capabilities:
              drop: [ALL]
              add: [NET_ADMIN, NET_RAW, SYS_ADMIN, DAC_OVERRIDE{{ if $searches }}, SYS_PTRACE{{ end }}]
            {{- range $key := list "seccompProfile" "seLinuxOptions" }}
            {{- with get $v $key }}
            {{ $key }}: {{- toYaml . | nindent 14 }}
            {{- end }}
            {{- end }}
          volumeMounts:
            - {name: cni-bin-dir, mountPath: /host/opt/cni/bin}
            - {name: cni-net-dir, mountPath: /host/etc/cni/net.d}
            - {name: cni-socket-dir, mountPath: {{ $env.CNI_AGENT_RUN_DIR | default "/var/run/istio-cni" | quote }}}
            - {name: cni-netns-dir, mountPath: /host/var/run/netns, mountPropagation: HostToContainer}
            {{- if $searches }}
            - {name: cni-host-procfs, mountPath: /host/proc, readOnly: true}
            {{- end }}
            {{- if $ambient }}
            - {name: cni-ztunnel-sock-dir, mountPath: /var/run/ztunnel}
            {{- end }}
            {{- if $nri }}
            - {name: nri-socket-dir, mountPath: /var/run/nri}
            {{- end }}
        {{- with $v.extraContainers }}{{ toYaml . | nindent 8 }}{{ end }}
      volumes:
        - {name: cni-bin-dir, hostPath: {path: {{ quote $v.cniBinDir }}}}
        - {name: cni-net-dir, hostPath: {path: {{ quote $v.cniConfDir }}}}
        - {name: cni-socket-dir, hostPath: {path: {{ $env.CNI_AGENT_RUN_DIR | default "/var/run/istio-cni" | quote }}, type: DirectoryOrCreate}}
        - {name: cni-netns-dir, hostPath: {path: {{ quote $v.cniNetnsDir }}, type: DirectoryOrCreate}}
        {{- if $searches }}
        - {name: cni-host-procfs, hostPath: {path: /proc, type: Directory}}
        {{- end }}
        {{- if $ambient }}
        - {name: cni-ztunnel-sock-dir, hostPath: {path: /var/run/ztunnel, type: DirectoryOrCreate}}
        {{- end }}
        {{- if $nri }}
        - {name: nri-socket-dir, hostPath: {path: {{ quote $v.nri.socketDir }}, type: DirectoryOrCreate}}
        {{- end }}
        {{- with $v.extraVolumes }}{{ toYaml . | nindent 8 }}{{ end }}

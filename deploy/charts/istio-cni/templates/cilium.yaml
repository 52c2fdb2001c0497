{{- $env := include "istio-cni.env" . | fromYaml }}
{{- $v := include "istio-cni.values" . | fromYaml }}
{{- if and $v.clusterScoped $v.cilium.probePolicy }}
apiVersion: cilium.io/v2
kind: CiliumClusterwideNetworkPolicy
metadata:
  name: istio-cni-probes
  labels: {{- include "istio-cni.labels" . | nindent 4 }}
spec:
  description: Admits the kubelet's health probes of ambient pods
  endpointSelector: {}
  # Without this, a policy that selects every pod would deny them all other traffic.
  enableDefaultDeny: {ingress: false, egress: false}
  ingress:
    - fromCIDR:
        - "{{ $env.HOST_PROBE_SNAT_IP | default "169.254.7.127" }}/32"
        - "{{ $env.HOST_PROBE_SNAT_IPV6 | default "fd16:9254:7127:1337:ffff:ffff:ffff:ffff" }}/128"
{{- end }}

# The parts that matter of a pod that Istio has injected.
apiVersion: v1
kind: Pod
metadata:
  name: cart
  namespace: default
  annotations:
    sidecar.istio.io/status: '{"initContainers":["istio-validation"],"containers":["istio-proxy"]}'
    traffic.sidecar.istio.io/excludeOutboundPorts: "3306,5432"
spec:
  initContainers:
    - name: istio-validation
      image: proxyv2
  containers:
    - name: app
      image: app
    - name: istio-proxy
      image: proxyv2
      args: [proxy, sidecar]
      securityContext:
        runAsUser: 1337
        runAsGroup: 1337

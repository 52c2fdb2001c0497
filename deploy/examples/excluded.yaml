# The label would put it into the ambient mesh, but its namespace is excluded.
apiVersion: v1
kind: Pod
metadata:
  name: dns
  namespace: kube-system
  labels:
    istio.io/dataplane-mode: ambient
spec:
  containers:
    - name: app
      image: app
